"""Refuses an issuer's settings that would accept the wrong tokens, or none."""

import re
from collections.abc import Callable

import jwt

from threadgate.errors import StartupError
from threadgate.settings import PREFIX, IssuerSettings

_SECRET_BYTES = {"HS256": 32, "HS384": 48, "HS512": 64}
_PUBLIC_KEY_ALGORITHMS = {"RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def tenants_of(settings: IssuerSettings) -> set[str]:
    """Returns the tenants that an issuer may speak for. An empty set means any that no other issuer has."""
    return {settings.fixed_tenant} if settings.fixed_tenant else set(settings.allowed_tenants)


def check_issuer(settings: IssuerSettings, name_of: Callable[[str], str] = variable) -> None:
    _check_claims(settings, name_of)
    _check_key_source(settings, name_of)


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
            jwt.get_algorithm_by_name("HS256").prepare_key(settings.jwt_secret.get_secret_value())
        except jwt.InvalidKeyError:
            raise StartupError(
                f"{name_of('jwt_secret')} holds a key, not a shared secret. For public keys, set {name_of('jwks_url')}."
            ) from None
    elif not settings.jwks_url and not re.fullmatch(r"https?://[^{}]+", settings.jwt_issuer[0]):
        raise StartupError(
            f"Set {name_of('jwt_secret')} or {name_of('jwks_url')}: {name_of('jwt_issuer')} is not a URL,"
            " so its keys cannot be discovered."
        )
