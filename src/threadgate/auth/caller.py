"""Who is asking, as a verified token says."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from threadgate.errors import MissingPermission


class Permission(StrEnum):
    READ = "thread:read"
    RUN = "thread:run"
    RESUME = "thread:resume"
    APPROVE = "thread:approve"
    DELETE = "thread:delete"
    ADMIN = "tenant:admin"


THREAD_PERMISSIONS = frozenset(Permission) - {Permission.ADMIN}
# What a user has to do in person. No graph, route or cron gets these from them.
PERSONAL_PERMISSIONS = frozenset({Permission.APPROVE, Permission.ADMIN})
_STORED = ("tenant_id", "user_id", "session_id", "permissions", "roles", "expires_at")


@dataclass(frozen=True, slots=True)
class SignIn:
    """How a project's `authenticate` function has let a request in."""

    # What it returned, if that is an object of the project's own class.
    user: Any
    # Asks it again about the same request.
    repeat: Callable[[], Awaitable[Caller]]


def _private() -> Any:
    return field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Caller:
    tenant_id: str
    user_id: str
    session_id: str
    # The scopes that the user holds, ours or not, and what policy adds for their roles.
    permissions: frozenset[str]
    roles: frozenset[str]
    expires_at: float
    # For this user's graphs alone: the chosen claims or the fields of an `auth` user, and the chosen headers.
    fields: Mapping[str, Any] = _private()
    headers: Mapping[str, str] = _private()
    # The rest hold for one request. These three are from `@auth.on` handlers: filters by resource, which
    # auth/filters.py applies, metadata for a thread that a request with no body creates, and the keys of a run's values
    # that a handler has set.
    filters: Mapping[str, tuple[dict[str, Any], ...]] = _private()
    labels: Mapping[str, Any] = _private()
    handler_keys: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    sign_in: SignIn | None = field(default=None, repr=False, compare=False)

    def require(self, *any_of: Permission) -> None:
        if self.permissions.isdisjoint(any_of):
            raise MissingPermission(f"This operation needs the permission {' or '.join(any_of)}.")

    def given_permissions(self) -> list[str]:
        """For the project's own code: the permissions that it gave, without those that we add by default."""
        given = self.fields.get("permissions")
        return sorted(self.permissions) if given is None else list(given)

    def key(self) -> dict[str, Any]:
        """The pair that is an identity, as statement parameters."""
        return {"tenant_id": self.tenant_id, "user_id": self.user_id}

    def unfiltered(self) -> Self:
        return replace(self, filters={}) if self.filters else self

    def to_json(self, *, with_private: bool = False) -> dict[str, Any]:
        """What is stored of a caller. Empty parts are left out, so that release 0.1 can read it."""
        stored = {name: getattr(self, name) for name in _STORED}
        if with_private:
            stored |= {name: part for name in ("fields", "headers") if (part := getattr(self, name))}
        return stored

    def bare(self) -> Self:
        """The caller as a run's row holds them: with no credential, and no filter."""
        return self.from_json(self.to_json()) if self.fields or self.headers or self.filters else self

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        sets: dict[str, Any] = {name: frozenset(fields[name]) for name in ("permissions", "roles")}
        return cls(**fields | sets)
