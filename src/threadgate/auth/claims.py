"""Reads identity out of claims, in the shapes that real providers use."""

from typing import Any

from threadgate.errors import InvalidToken

MAX_ID_LENGTH = 256


def find_claim(claims: dict[str, Any], name: str) -> Any:
    """Claim names contain dots too, so the literal name wins over the dotted path at every level."""
    if name in claims:
        return claims[name]
    for position, character in enumerate(name):
        inner = claims.get(name[:position]) if character == "." else None
        if isinstance(inner, dict) and (found := find_claim(inner, name[position + 1 :])) is not None:
            return found
    return None


def identifier(claims: dict[str, Any], name: str) -> str:
    value = find_claim(claims, name)
    # Keycloak's organisations: aliases, or an object for each alias. {"id": "acme"} must not be read as "id".
    if isinstance(value, dict) and all(isinstance(details, dict) for details in value.values()):
        value = list(value)
    if isinstance(value, list) and value:
        if len(value) > 1:
            raise InvalidToken(f"The token's {name} claim names several values; it must name one.")
        (value,) = value
    if type(value) is int:
        value = str(value)
    if not value:
        raise InvalidToken(f"The token has no {name} claim.")
    if not is_identifier(value):
        raise InvalidToken(f"The token's {name} claim must be printable text of at most {MAX_ID_LENGTH} characters.")
    return str(value)


def is_identifier(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_ID_LENGTH and value.isprintable() and bool(value.strip())


def words(claims: dict[str, Any], names: list[str]) -> frozenset[str]:
    """The entries of claims that are lists, or strings with spaces between."""
    found: list[Any] = []
    for name in names:
        value = find_claim(claims, name)
        found += value.split() if isinstance(value, str) else value if isinstance(value, list) else []
    return frozenset(filter(is_identifier, found))


def satisfies(actual: Any, expected: Any) -> bool:
    """Whether a claim matches what is required: a value, a list of allowed values, or "*" for any value."""
    if expected == "*":
        return actual not in (None, "")
    return any(
        type(actual) is type(one) and actual == one for one in (expected if type(expected) is list else [expected])
    )
