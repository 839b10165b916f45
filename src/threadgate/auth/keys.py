"""An identity provider's signing keys, kept through rotation and outages."""

import asyncio
import time
from typing import Any

import httpx
import jwt

from threadgate.errors import InvalidToken, StartupError, Unavailable
from threadgate.logs import log
from threadgate.waiting import detached

REFRESH_SECONDS = 300
# Bounds what tokens with made-up key ids, or an outage, can cost the provider.
RETRY_SECONDS = 2
MAX_AGE_SECONDS = 24 * 3600


class KeySet:
    def __init__(self, jwks_url: str | None, issuers: list[str]) -> None:
        self._url, self._issuers = jwks_url, issuers
        self._keys: dict[str | None, tuple[jwt.PyJWK, dict[str, Any]]] = {}
        self._fetched_at = self._tried_at = float("-inf")
        self._refresh: asyncio.Task[None] | None = None

    async def load(self) -> None:
        """A wrong address stops start-up. A provider that is down does not: it may be back in a moment."""
        try:
            await self._fetch()
        except _FETCH_ERRORS as error:
            down = isinstance(error, httpx.TransportError) and not isinstance(error, httpx.UnsupportedProtocol)
            if not (down or (isinstance(error, httpx.HTTPStatusError) and error.response.is_server_error)):
                source = "THREADGATE_JWKS_URL" if self._url else "OIDC discovery at THREADGATE_JWT_ISSUER"
                raise StartupError(f"{source} gave no signing keys: {error}") from None
            log.error("signing_keys_unavailable", error=repr(error))

    async def usable(self) -> bool:
        if time.monotonic() - self._fetched_at > MAX_AGE_SECONDS and (refresh := self._start_refresh()):
            await asyncio.shield(refresh)
        return time.monotonic() - self._fetched_at <= MAX_AGE_SECONDS

    async def find(self, key_id: str | None) -> tuple[jwt.PyJWK, dict[str, Any]]:
        """The key, and its entry in the provider's document."""
        if not await self.usable():
            raise Unavailable("The identity provider's signing keys cannot be fetched. Try again shortly.")
        if key_id not in self._keys:
            if refresh := self._start_refresh():
                await asyncio.shield(refresh)
        elif time.monotonic() - self._fetched_at > REFRESH_SECONDS:
            self._start_refresh()  # known keys keep working meanwhile
        if key_id not in self._keys:
            raise InvalidToken("The token is signed with a key that its issuer does not publish.")
        return self._keys[key_id]

    def _start_refresh(self) -> asyncio.Task[None] | None:
        if self._refresh is None and time.monotonic() - self._tried_at > RETRY_SECONDS:
            self._refresh = detached(self._refresh_quietly())
        return self._refresh

    async def _refresh_quietly(self) -> None:
        try:
            await self._fetch()
        except _FETCH_ERRORS as error:
            log.warning("signing_keys_unavailable", error=repr(error))
        finally:
            self._refresh, self._tried_at = None, time.monotonic()

    async def _fetch(self) -> None:
        async with httpx.AsyncClient(timeout=5) as http:
            url = self._url or await self._discover(http)
            entries = (await http.get(url)).raise_for_status().json()["keys"]
        keys = {}
        for entry in entries:
            if entry.get("use", "sig") == "sig" and entry.get("kty") != "oct":
                try:
                    keys[entry.get("kid")] = jwt.PyJWK(entry), entry
                except jwt.PyJWTError:
                    continue  # an encryption key, or a kind that nothing here is signed with
        if not keys:
            raise ValueError("the key set has no public signing key")
        if len(keys) == 1:
            keys[None] = next(iter(keys.values()))  # a token need not name the only key
        self._keys, self._fetched_at = keys, time.monotonic()

    async def _discover(self, http: httpx.AsyncClient) -> str:
        address = self._issuers[0].rstrip("/") + "/.well-known/openid-configuration"
        document = (await http.get(address)).raise_for_status().json()
        if document["issuer"] not in self._issuers:
            raise ValueError(f"the provider calls itself {document['issuer']!r}, and issuers must match exactly")
        url: str = document["jwks_uri"]
        if address.startswith("https:") and not url.startswith("https:"):
            raise ValueError("its jwks_uri is not https")
        return url


_FETCH_ERRORS = (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError, AttributeError)
