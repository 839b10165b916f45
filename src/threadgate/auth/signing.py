"""Tokens for development and tests."""

import time
from collections.abc import Iterable

import jwt

from threadgate.auth.issuers import check_issuer, tenants_of
from threadgate.auth.keys import secret_key
from threadgate.errors import StartupError
from threadgate.settings import PREFIX, IssuerSettings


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
    check_issuer(settings)
    if (tenants := tenants_of(settings)) and tenant not in tenants:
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
    return jwt.encode(claims, secret_key(settings.jwt_secret.get_secret_value(), algorithm), algorithm)
