"""Turns a bearer token into a Caller, or refuses it. There is no other way to become one."""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import jwt

from threadgate.auth import claims as read
from threadgate.auth.caller import Caller
from threadgate.auth.keys import KeySet
from threadgate.errors import InvalidToken, StartupError
from threadgate.settings import PREFIX, IssuerSettings, Settings

_SECRET_BYTES = {"HS256": 32, "HS384": 48, "HS512": 64}
_PUBLIC_KEY_ALGORITHMS = {"RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"}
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


def _variable(name: str) -> str:
    return PREFIX + name.upper()


class Issuer:
    def __init__(self, settings: IssuerSettings, name_of: Callable[[str], str] = _variable) -> None:
        _check_claims(settings, name_of)
        _check_key_source(settings, name_of)
        self.settings = settings
        self.tenants = {settings.fixed_tenant} if settings.fixed_tenant else set(settings.allowed_tenants)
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
        key: jwt.Key | jwt.PyJWK
        if self.keys:
            key, entry = await self.keys.find(header.get("kid"))
            if "alg" not in entry and entry["kty"] == "RSA" and header["alg"].startswith(("RS", "PS")):
                key = jwt.Key.load(key.key, header["alg"])  # the provider left the choice among RSA algorithms open
        else:
            key, entry = jwt.Key.from_secret(self._secret, header["alg"]), {}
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
        return tenant, claims


class Authenticator:
    def __init__(
        self, settings: Settings, permissions_of: Callable[[frozenset[str], frozenset[str]], frozenset[str]]
    ) -> None:
        self._permissions_of = permissions_of
        self._verified: OrderedDict[bytes, tuple[Caller, KeySet | None, float | None]] = OrderedDict()
        self._issuers = [Issuer(settings)]
        # A tenant belongs to one issuer, so that (tenant, user) stays one person.
        self._owners = dict.fromkeys(self._issuers[0].tenants, self._issuers[0])
        for extra in settings.extra_issuers:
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
        keys = self._issuers[0].keys
        return keys is None or await keys.usable()

    async def authenticate(self, token: str, session_header: str | None) -> Caller:
        """A token is verified once, and again when its issuer's keys have been fetched anew or it is past `exp`."""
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
            labelled = session_header and _SESSION_LABEL.fullmatch(session_header)
            # The signature is left out: it has several spellings, which would each be a new session.
            session = session_header if labelled else hashlib.sha256(token.rpartition(".")[0].encode()).hexdigest()[:24]
        roles = read.words(claims, settings.claim_roles)
        permissions = self._permissions_of(read.words(claims, settings.claim_scope), roles)
        user = read.identifier(claims, settings.claim_user)
        return Caller(tenant, user, session, permissions, roles, expires_at), issuer.keys

    def _issuer_of(self, token: str) -> Issuer:
        if len(self._issuers) == 1:
            return self._issuers[0]
        named = jwt.decode(token, options={"verify_signature": False}).get("iss")
        return next((issuer for issuer in self._issuers if issuer.is_named(named)), self._issuers[0])


def _check_claims(settings: IssuerSettings, name_of: Callable[[str], str]) -> None:
    if not settings.jwt_issuer:
        raise StartupError(f"Set {name_of('jwt_issuer')} to the `iss` of your tokens.")
    if settings.jwt_without_audience:
        if settings.jwt_audience or not settings.jwt_required_claims:
            raise StartupError(
                f"{name_of('jwt_without_audience')} replaces {name_of('jwt_audience')}, and needs"
                f' {name_of("jwt_required_claims")} to name your application, such as {{"client_id": "..."}}.'
            )
    elif not settings.jwt_audience:
        raise StartupError(f"Set {name_of('jwt_audience')} to the `aud` of your tokens.")
    if settings.fixed_tenant and settings.allowed_tenants:
        raise StartupError(f"Set either {name_of('fixed_tenant')} or {name_of('allowed_tenants')}, not both.")
    for name in ("claim_user", "claim_tenant", "claim_scope", "claim_roles"):
        if "user_metadata." in str(getattr(settings, name)):
            raise StartupError(f"{name_of(name)} reads user_metadata, which users can edit. Use app_metadata.")


def _check_key_source(settings: IssuerSettings, name_of: Callable[[str], str]) -> None:
    if settings.jwt_secret and settings.jwks_url:
        raise StartupError(f"Set either {name_of('jwt_secret')} or {name_of('jwks_url')}, not both.")
    allowed = _SECRET_BYTES.keys() if settings.jwt_secret else _PUBLIC_KEY_ALGORITHMS
    if set(settings.jwt_algorithms) - allowed:
        raise StartupError(f"With this key source, {name_of('jwt_algorithms')} takes {', '.join(sorted(allowed))}.")
    if settings.jwt_secret:
        needed = max(_SECRET_BYTES[name] for name in settings.jwt_algorithms or ["HS256"])
        if len(settings.jwt_secret.get_secret_value().encode()) < needed:
            raise StartupError(f"{name_of('jwt_secret')} must be at least {needed} bytes long.")
        try:
            jwt.Key.load(settings.jwt_secret.get_secret_value(), "HS256")
        except jwt.InvalidKeyError:
            raise StartupError(
                f"{name_of('jwt_secret')} holds a key, not a shared secret. For public keys, set {name_of('jwks_url')}."
            ) from None
    elif not settings.jwks_url and not re.fullmatch(r"https?://[^{}]+", settings.jwt_issuer[0]):
        raise StartupError(
            f"Set {name_of('jwt_secret')} or {name_of('jwks_url')}: {name_of('jwt_issuer')} is not a URL,"
            " so its keys cannot be discovered."
        )


def sign(
    settings: IssuerSettings,
    *,
    user: str,
    tenant: str,
    scopes: Iterable[str],
    roles: Iterable[str] = (),
    session: str | None = None,
    lifetime: float = 3600,
) -> str:
    """A token that a gateway with these settings accepts. Only possible with a shared secret."""
    if not settings.jwt_secret:
        raise StartupError(f"Set {PREFIX}JWT_SECRET, or run this in the folder where `threadgate dev` has run.")
    if (tenants := Issuer(settings).tenants) and tenant not in tenants:
        raise StartupError(f"These settings allow only the tenants: {', '.join(sorted(tenants))}.")
    claims = {name: value[0] if type(value) is list else value for name, value in settings.jwt_required_claims.items()}
    own = {
        "iss": settings.jwt_issuer[0],
        "aud": next(iter(settings.jwt_audience), None),
        "exp": int(time.time() + lifetime),
        settings.claim_user: user,
        settings.claim_tenant: tenant,
        settings.claim_session: session,
        settings.claim_scope[0]: " ".join(sorted(scopes)),
        settings.claim_roles[0]: sorted(roles),
    }
    claims |= {name: value for name, value in own.items() if value is not None}
    algorithm = next(iter(settings.jwt_algorithms), "HS256")
    return jwt.encode(claims, jwt.Key.load(settings.jwt_secret.get_secret_value(), algorithm))
