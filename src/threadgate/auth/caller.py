"""Who is asking, as a verified token says."""

from dataclasses import dataclass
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


@dataclass(frozen=True, slots=True)
class Caller:
    tenant_id: str
    user_id: str
    session_id: str
    # The scopes that the user holds, ours or not, and what policy adds for their roles.
    permissions: frozenset[str]
    roles: frozenset[str]
    expires_at: float

    def require(self, *any_of: Permission) -> None:
        if self.permissions.isdisjoint(any_of):
            raise MissingPermission(f"This operation needs the permission {' or '.join(any_of)}.")

    def key(self) -> dict[str, Any]:
        """The pair that is an identity, as statement parameters."""
        return {"tenant_id": self.tenant_id, "user_id": self.user_id}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        sets: dict[str, Any] = {name: frozenset(fields[name]) for name in ("permissions", "roles")}
        return cls(**fields | sets)
