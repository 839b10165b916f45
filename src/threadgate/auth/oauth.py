"""Tells what a token says of its user from what it says of the application that asked for it."""

import re
from typing import Any

from threadgate.auth.claims import words
from threadgate.errors import InvalidToken
from threadgate.settings import IssuerSettings

# Where providers name the application that an access token was issued to.
_CLIENT_CLAIMS = frozenset({"azp", "client_id", "cid", "appid"})
_ENTRA_ISSUER = re.compile(r"microsoftonline\.|sts\.windows\.net/|sts\.chinacloudapi\.cn/|\.ciamlogin\.com/")


def read_scopes(claims: dict[str, Any], settings: IssuerSettings) -> tuple[frozenset[str], frozenset[str]]:
    """The scopes that the user holds, and those that a client application asked for in the user's name.

    A provider gives a client the scopes that it has consent for, whoever signs in, so they prove no right.
    """
    of_client: set[str] = set()
    if not settings.trust_client_scopes:
        of_client = {"scp"} if _CLIENT_CLAIMS.isdisjoint(claims) else {"scp", "scope"}
    held = words(claims, [name for name in settings.claim_scope if name not in of_client])
    return held, words(claims, [name for name in settings.claim_scope if name in of_client])


def refuse_unless_for_access(claims: dict[str, Any]) -> None:
    """Refuses tokens that have the issuer, keys and audience of an access token, and are not meant as one."""
    entra_id_token = _ENTRA_ISSUER.search(claims["iss"]) and "scp" not in claims and _CLIENT_CLAIMS.isdisjoint(claims)
    if entra_id_token or claims.get("typ") == "ID":  # the second is Keycloak's
        raise InvalidToken("The token is an ID token. Send an access token.")
    if claims.get("typ") in ("Logout", "Refresh", "Offline"):  # Keycloak's too
        raise InvalidToken("The token is for ending or renewing a session. Send an access token.")
    if claims.get("sts") == "pending":  # Clerk's user has yet to do a required step, such as setting up MFA
        raise InvalidToken("The token's session is pending: its user has not finished signing in.")
