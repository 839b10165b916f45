"""Turns a bearer token into a Caller, or refuses it. A project with `auth` has project_auth.py instead."""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jwt

from threadgate.auth import claims as read
from threadgate.auth.caller import Caller
from threadgate.auth.issuers import check_issuer, tenants_of, variable
from threadgate.auth.keys import KeySet, secret_key
from threadgate.auth.oauth import read_scopes, refuse_unless_for_access
from threadgate.errors import InvalidToken, StartupError
from threadgate.settings import PREFIX, IssuerSettings, Settings

Words = frozenset[str]
DEV_ISSUER = "threadgate-dev"
_REMEMBERED_TOKENS = 10_000
_TENANT_PLACEHOLDER = "{tenantid}"  # Microsoft Entra ID has an issuer per tenant, and writes it so
_SESSION_LABEL = re.compile(r"[\w.:@|+=/-]{1,128}", re.ASCII)
_REASONS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "The token has expired.",
    jwt.ImmatureSignatureError: "The token is not valid yet.",
    jwt.InvalidAudienceError: "The token is meant for another audience.",
    jwt.InvalidAlgorithmError: "The token is signed with an algorithm that is not allowed.",
    jwt.InvalidSignatureError: "The token's signature is wrong.",
}


def session_label(header: str | None) -> str | None:
    """The X-Session-Id header, if it is fit for a log line."""
    return header if header and _SESSION_LABEL.fullmatch(header) else None


class Issuer:
    def __init__(self, settings: IssuerSettings, name_of: Callable[[str], str] = variable) -> None:
        check_issuer(settings, name_of)
        self.settings, self.tenants = settings, tenants_of(settings)
        self._secret = settings.jwt_secret.get_secret_value() if settings.jwt_secret else ""
        source = name_of("jwks_url") if settings.jwks_url else f"OIDC discovery at {name_of('jwt_issuer')}"
        self.keys = None if self._secret else KeySet(settings.jwks_url, settings.jwt_issuer, source)
        self._algorithms = settings.jwt_algorithms or (["HS256"] if self._secret else ["RS256", "ES256"])
        self._pattern = re.compile(
            "|".join(re.escape(one).replace(re.escape(_TENANT_PLACEHOLDER), "[^/]+") for one in settings.jwt_issuer)
        )

    def is_named(self, issuer: Any) -> bool:
        return isinstance(issuer, str) and bool(self._pattern.fullmatch(issuer))

    async def verify(self, token: str) -> tuple[str, dict[str, Any]]:
        """The token's tenant and claims."""
        settings = self.settings
        header = jwt.get_unverified_header(token)
        if header.get("alg") not in self._algorithms:
            raise jwt.InvalidAlgorithmError
        if self.keys:
            key, entry = await self.keys.find(header.get("kid"))
            if "alg" not in entry and entry["kty"] == "RSA" and header["alg"].startswith(("RS", "PS")):
                key = jwt.PyJWK(entry, header["alg"])  # the provider left the choice among RSA algorithms open
        else:
            key, entry = secret_key(self._secret, header["alg"]), {}
        claims = jwt.decode(
            token,
            key,
            self._algorithms,
            audience=settings.jwt_audience or None,
            leeway=settings.jwt_leeway_seconds,
            options={"require": ["exp", "iss"], "verify_aud": bool(settings.jwt_audience), "verify_sub": False},
        )
        if not self.is_named(claims["iss"]):
            raise InvalidToken("The token comes from an issuer that is not trusted.")
        tenant = settings.fixed_tenant or read.identifier(claims, settings.claim_tenant)
        if claims["iss"] not in [one.replace(_TENANT_PLACEHOLDER, tenant) for one in settings.jwt_issuer]:
            raise InvalidToken("The token's issuer does not match its tenant.")
        # Entra ID says whom each key signs for, by its own directory id and whatever we call that tenant.
        if "issuer" in entry and claims["iss"] != entry["issuer"].replace(_TENANT_PLACEHOLDER, str(claims.get("tid"))):
            raise InvalidToken("The token's issuer does not match its key.")
        for name, expected in settings.jwt_required_claims.items():
            if not read.satisfies(read.find_claim(claims, name), expected):
                raise InvalidToken(f"The token's {name} claim does not have the required value.")
        refuse_unless_for_access(claims)
        return tenant, claims


class Authenticator:
    def __init__(
        self, settings: Settings, permissions_of: Callable[[Words, Words, Words], Words], *, replaced: bool = False
    ) -> None:
        """If it is `replaced` by a project's `auth`, it trusts only the tokens of `threadgate dev`, under `dev`."""
        self._permissions_of = permissions_of
        self._verified: OrderedDict[bytes, tuple[Caller, KeySet | None, float | None]] = OrderedDict()
        self._issuers = [] if replaced and settings.jwt_issuer != [DEV_ISSUER] else [Issuer(settings)]
        # A tenant belongs to one issuer, so that (tenant, user) stays one person.
        self._owners = {tenant: issuer for issuer in self._issuers for tenant in issuer.tenants}
        for extra in () if replaced else settings.extra_issuers:
            self._add(Issuer(extra, lambda name: f"{name} in {PREFIX}EXTRA_ISSUERS"))

    def _add(self, issuer: Issuer) -> None:
        name = issuer.settings.jwt_issuer[0]
        if not issuer.tenants:
            raise StartupError(f"{PREFIX}EXTRA_ISSUERS: give {name} a fixed_tenant or its allowed_tenants.")
        if shared := issuer.tenants & self._owners.keys():
            raise StartupError(f"{PREFIX}EXTRA_ISSUERS: the tenant {min(shared)} belongs to two issuers.")
        if any(other.is_named(one) for other in self._issuers for one in issuer.settings.jwt_issuer):
            raise StartupError(f"{PREFIX}EXTRA_ISSUERS: the issuer {name} is listed twice.")
        self._issuers.append(issuer)
        self._owners |= dict.fromkeys(issuer.tenants, issuer)

    async def load_keys(self) -> None:
        for issuer in self._issuers:
            if issuer.keys:
                await issuer.keys.load()

    async def ready(self) -> bool:
        keys = self._issuers[0].keys if self._issuers else None
        return keys is None or await keys.usable()

    def is_issuer_of(self, token: str) -> bool:
        """Whether the token claims to be from a trusted issuer. Nothing is verified."""
        if not self._issuers:
            return False
        try:
            named = jwt.decode(token, options={"verify_signature": False}).get("iss")
        except jwt.PyJWTError, ValueError:
            return False
        return any(issuer.is_named(named) for issuer in self._issuers)

    async def authenticate(self, token: str, session_header: str | None) -> Caller:
        """Return the token's caller, who is cached until the token expires or its issuer's keys are fetched anew."""
        digest = hashlib.sha256(f"{token}\n{session_header or ''}".encode()).digest()
        if known := self._verified.get(digest):
            caller, keys, keys_fetched_at = known
            if time.time() < caller.expires_at and (
                keys is None or (await keys.usable() and keys.fetched_at == keys_fetched_at)
            ):
                return caller
        caller, keys = await self._verify(token, session_header)
        if len(self._verified) >= _REMEMBERED_TOKENS:
            self._verified.popitem(last=False)
        self._verified[digest] = caller, keys, keys.fetched_at if keys else None
        return caller

    async def _verify(self, token: str, session_header: str | None) -> tuple[Caller, KeySet | None]:
        try:
            issuer = self._issuer_of(token)
            tenant, claims = await issuer.verify(token)
            expires_at = float(claims["exp"])
        except jwt.MissingRequiredClaimError as error:
            raise InvalidToken(f"The token has no {error.claim} claim.") from None
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError) as error:
            raise InvalidToken(_REASONS.get(type(error), "The token is not a well-formed JWT.")) from None
        if self._owners.get(tenant, None if issuer.tenants else issuer) is not issuer:
            raise InvalidToken("The token's issuer may not speak for its tenant.")
        settings = issuer.settings
        session = read.find_claim(claims, settings.claim_session)
        if not read.is_identifier(session):
            # The signature is left out: it has several spellings, which would each be a new session.
            session = (
                session_label(session_header) or hashlib.sha256(token.rpartition(".")[0].encode()).hexdigest()[:24]
            )
        roles = read.words(claims, settings.claim_roles)
        permissions = self._permissions_of(*read_scopes(claims, settings), roles)
        user = read.identifier(claims, settings.claim_user)
        chosen = {name: value for name in settings.user_claims if (value := read.find_claim(claims, name)) is not None}
        return Caller(tenant, user, session, permissions, roles, expires_at, chosen), issuer.keys

    def _issuer_of(self, token: str) -> Issuer:
        if len(self._issuers) == 1:
            return self._issuers[0]
        named = jwt.decode(token, options={"verify_signature": False}).get("iss")
        return next((issuer for issuer in self._issuers if issuer.is_named(named)), self._issuers[0])
