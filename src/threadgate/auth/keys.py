"""An identity provider's signing keys, kept through rotation and outages."""

import asyncio
import base64
import functools
import time
from typing import Any

import httpx
import jwt
from cryptography import x509

from threadgate.errors import InvalidToken, StartupError, Unavailable
from threadgate.logs.faults import Fault, report_fault
from threadgate.waiting import detached

REFRESH_SECONDS = 300
# Bounds what tokens with made-up key ids, or an outage, can cost the provider.
RETRY_SECONDS = 2
MAX_AGE_SECONDS = 24 * 3600
FETCH_ERRORS = (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError, AttributeError)
_tls_context = functools.cache(httpx.create_ssl_context)  # reading the root certificates blocks the loop

Keys = dict[str | None, tuple[jwt.PyJWK, dict[str, Any]]]


def secret_key(secret: str, algorithm: str) -> jwt.PyJWK:
    """A shared secret as a key for one algorithm, in the form that every supported PyJWT takes."""
    return jwt.PyJWK({"kty": "oct", "k": base64.urlsafe_b64encode(secret.encode()).decode().rstrip("=")}, algorithm)


class KeySet:
    def __init__(self, jwks_url: str | None, issuers: list[str], setting: str) -> None:
        self._url, self._issuers, self._setting = jwks_url, issuers, setting
        self._keys: Keys = {}
        self.fetched_at = self._tried_at = float("-inf")
        self._failing = False
        self._refresh: asyncio.Task[None] | None = None

    async def load(self) -> None:
        """Fetch the keys at start-up. A wrong address raises StartupError, and a provider that is down does not."""
        try:
            await self._fetch()
        except FETCH_ERRORS as error:
            down = isinstance(error, httpx.TransportError) and not isinstance(error, httpx.UnsupportedProtocol)
            if isinstance(error, httpx.HTTPStatusError):
                down = error.response.is_server_error or error.response.status_code == 429
            if not down:
                raise StartupError(f"{self._setting} gave no signing keys: {str(error).splitlines()[0]}") from None
            report_fault(Fault.SIGNING_KEYS_UNAVAILABLE, error=repr(error))

    async def usable(self) -> bool:
        age = time.monotonic() - self.fetched_at
        refresh = self._start_refresh() if age > REFRESH_SECONDS else None
        # Known keys keep working meanwhile, unless a quiet spell has left them stale: one may have been withdrawn.
        if refresh and age > (MAX_AGE_SECONDS if self._failing else 2 * REFRESH_SECONDS):
            await asyncio.shield(refresh)
        return time.monotonic() - self.fetched_at <= MAX_AGE_SECONDS

    async def find(self, key_id: str | None) -> tuple[jwt.PyJWK, dict[str, Any]]:
        """The key, and its entry in the provider's document."""
        usable = await self.usable()
        if key_id not in self._keys and (refresh := self._start_refresh()):
            await asyncio.shield(refresh)
        if usable and key_id in self._keys:
            return self._keys[key_id]
        if self._failing or not usable:
            raise Unavailable("The identity provider's signing keys cannot be fetched. Try again shortly.")
        raise InvalidToken("The token is signed with a key that its issuer does not publish.")

    def _start_refresh(self) -> asyncio.Task[None] | None:
        if self._refresh is None and time.monotonic() - self._tried_at > RETRY_SECONDS:
            self._refresh = detached(self._refresh_quietly())
        return self._refresh

    async def _refresh_quietly(self) -> None:
        try:
            await self._fetch()
        except FETCH_ERRORS as error:
            self._failing = True
            report_fault(Fault.SIGNING_KEYS_UNAVAILABLE, level="warning", error=repr(error))
        finally:
            self._refresh, self._tried_at = None, time.monotonic()

    async def _fetch(self) -> None:
        async with httpx.AsyncClient(timeout=5, verify=_tls_context()) as http:
            url = self._url or (await discover(http, self._issuers, "jwks_uri"))[0]
            keys = _signing_keys(await _get_object(http, url))
        self._keys, self.fetched_at, self._failing = keys, time.monotonic(), False


async def discover(http: httpx.AsyncClient, issuers: list[str], *names: str) -> list[str]:
    """The URLs that have these names in the provider's OpenID configuration."""
    address = issuers[0].rstrip("/") + "/.well-known/openid-configuration"
    document = await _get_object(http, address)
    if (named := document.get("issuer")) not in issuers:
        raise ValueError(f"the provider calls itself {named!r}, and issuers must match exactly")
    for name in names:
        if address.startswith("https:") and not document.get(name, "").startswith("https:"):
            raise ValueError(f"its {name} is not https")
    return [document.get(name, "") for name in names]


async def _get_object(http: httpx.AsyncClient, url: str) -> dict[str, Any]:
    response = (await http.get(url)).raise_for_status()
    try:
        return {**response.json()}
    except ValueError, TypeError:
        raise ValueError(f"{url} is not a JSON object") from None


def _signing_keys(document: dict[str, Any]) -> Keys:
    keys: Keys = {}
    for entry in document["keys"] if "keys" in document else map(_certificate_entry, document.items()):
        if entry.get("use", "sig") == "sig" and entry.get("kty") != "oct":
            try:
                keys[entry.get("kid")] = jwt.PyJWK(entry), entry
            except jwt.PyJWTError, ValueError:
                continue  # an encryption key, or a kind that nothing here is signed with
    if not keys:
        raise ValueError("the key set has no public signing key")
    if len(keys) == 1:
        keys[None] = next(iter(keys.values()))  # a token need not name the only key
    return keys


def _certificate_entry(item: tuple[str, Any]) -> dict[str, Any]:
    """Firebase publishes X.509 certificates by key id."""
    key_id, pem = item
    try:
        public_key = x509.load_pem_x509_certificate(str(pem).encode()).public_key()
        return jwt.get_algorithm_by_name("RS256").to_jwk(public_key, as_dict=True) | {"kid": key_id}
    except ValueError, jwt.PyJWTError:
        raise ValueError("the document is not a key set") from None
