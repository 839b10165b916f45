"""The user as a project's graphs and `@auth.on` handlers see them."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, field, replace
from typing import Any

from threadgate.auth.caller import Caller
from threadgate.encoding import with_secrets

_VERIFIED = ("identity", "tenant_id", "permissions", "roles", "display_name", "is_authenticated")
_Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class User:
    """`langgraph_auth_user`, in the shape of the SDK's BaseUser. Each value is both an item and an attribute."""

    identity: str
    tenant_id: str
    permissions: list[str]
    roles: list[str]
    display_name: str
    is_authenticated: bool = True
    # `Caller.fields`, which may hold credentials. The underscore keeps them out of the user's JSON.
    _fields: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def own_fields(self) -> Mapping[str, Any]:
        return self._fields

    def private_fields(self) -> _Json:
        return private_fields(self._fields)

    def with_fields(self, fields: Mapping[str, Any]) -> User:
        return replace(self, _fields={**self._fields, **fields})

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key) if key in _VERIFIED else self._field(key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"The user has no field {name}.")
        return self._field(name)

    def _field(self, name: str) -> Any:
        return _copied(with_secrets({name: self._fields[name]})[name])

    def __contains__(self, key: str) -> bool:
        return key in _VERIFIED or key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*_VERIFIED, *self._fields)))

    def __len__(self) -> int:
        return len({*_VERIFIED, *self._fields})

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def model_dump(self) -> _Json:
        return {key: self[key] for key in self}

    def keys(self) -> KeysView[str]:
        return self.model_dump().keys()

    def values(self) -> ValuesView[Any]:
        return self.model_dump().values()

    def items(self) -> ItemsView[str, Any]:
        return self.model_dump().items()

    def dict(self) -> _Json:
        return self.model_dump()


class _Nested(dict[str, Any]):
    """Lets `user.org.name` be written for `user["org"]["name"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _copied(value: Any) -> Any:
    """All requests with one token share its claims, so a graph must not be able to change them."""
    if isinstance(value, dict):
        return _Nested({key: _copied(item) for key, item in value.items()})
    return [_copied(item) for item in value] if isinstance(value, list) else value


def private_fields(fields: Mapping[str, Any]) -> _Json:
    """Returns the user's fields to keep out of logs: all but `permissions`, which our own messages name too."""
    return {name: value for name, value in fields.items() if name != "permissions"} if fields else {}


def user_of(caller: Caller) -> User:
    permissions, roles = sorted(caller.permissions), sorted(caller.roles)
    name = caller.fields.get("display_name") or caller.user_id
    return User(caller.user_id, caller.tenant_id, permissions, roles, name, True, caller.fields)
