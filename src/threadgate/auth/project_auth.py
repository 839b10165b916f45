"""Makes a Caller of what a project's `@auth.authenticate` function returns."""

import asyncio
import contextlib
import functools
import hashlib
import inspect
import math
import types
import uuid
from annotationlib import Format
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.types import Scope

from threadgate.auth import claims
from threadgate.auth.caller import Caller, SignIn
from threadgate.auth.handlers import as_json, refusals
from threadgate.auth.tokens import Words, session_label
from threadgate.encoding import json_with_secrets
from threadgate.errors import InvalidToken, StartupError
from threadgate.logs import current_ids, working_for
from threadgate.settings import Settings

DEFAULT_TENANT = "default"
_NO_EXPIRY = 1e12  # JSON has no infinity
_REFUSED = "The project's authenticate function refuses this credential."
# The parameters that the function may have.
_ARGUMENTS: dict[str, Callable[[Request], Any]] = {
    "request": lambda request: request,
    "scope": lambda request: request.scope,
    "path": lambda request: request.scope["path"],
    "method": lambda request: request.method,
    "path_params": lambda request: request.path_params,
    "query_params": lambda request: request.query_params,
    "headers": lambda request: dict(request.scope["headers"]),
    "authorization": lambda request: request.headers.get("authorization"),
    "user": lambda request: None,
    "scopes": lambda request: [],
}
# What is read from a user object wherever it comes from, and must not fail.
_KNOWN_FIELDS = ("identity", "is_authenticated", "display_name", "tenant_id", "roles", "session_id", "expires_at")
_FIELD_KINDS = property, functools.cached_property, types.MemberDescriptorType, str, int, float


class ProjectAuthenticator:
    def __init__(
        self, function: Callable[..., Any], settings: Settings, permissions_of: Callable[[Words, Words], Words]
    ) -> None:
        self._function, self._settings, self._permissions_of = function, settings, permissions_of
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        self._wanted = parameters.keys() & _ARGUMENTS.keys()
        for name, one in parameters.items():
            if name not in _ARGUMENTS and one.default is one.empty and one.kind is not one.VAR_KEYWORD:
                raise StartupError(
                    f"auth.path: the authenticate function takes `{name}`. It can be given: {', '.join(_ARGUMENTS)}."
                )

    async def authenticate(self, scope: Scope) -> Caller:
        """Asks the project's function. Nothing is remembered, since only it knows what its answer depends on."""
        request = Request(scope)
        answer = await self._call(request)
        permissions, user = answer if isinstance(answer, tuple) else (_permissions_in(answer), answer)
        fields = _fields_of(user)
        identity = fields.pop("identity", None)
        if not fields.pop("is_authenticated", True) or not identity:
            raise InvalidToken(_REFUSED)
        given = {"identity": identity, "permissions": as_json(permissions or []), **_ours_of(fields)}
        scopes, roles = claims.words(given, ["permissions"]), claims.words(given, ["roles"])
        session = given["session_id"] if claims.is_identifier(given["session_id"]) else _session_of(request, identity)
        expires_at = given["expires_at"]
        return Caller(
            self._tenant_of(given),
            claims.identifier(given, "identity"),
            session,
            self._permissions_of(scopes, roles),
            roles,
            expires_at if isinstance(expires_at, int | float) and math.isfinite(expires_at) else _NO_EXPIRY,
            fields=fields | {"permissions": given["permissions"]},
            sign_in=SignIn(None if isinstance(user, str | Mapping) else user, lambda: self.authenticate(scope)),
        )

    async def _call(self, request: Request) -> Any:
        arguments = {name: _ARGUMENTS[name](request) for name in self._wanted}
        try:
            with refusals(InvalidToken, _REFUSED), working_for(None, None):  # also when it is asked again
                if inspect.iscoroutinefunction(self._function):
                    return await self._function(**arguments)
                answer = await asyncio.to_thread(self._function, **arguments)
                return await answer if inspect.isawaitable(answer) else answer
        except Exception:
            # Its text may quote a credential, and any header or parameter may be one.
            sent = [*request.headers.values(), *request.cookies.values(), *request.query_params.values()]
            current_ids().keep_private({"sent": [*sent, *(word for value in sent for word in value.split())]})
            raise

    def _tenant_of(self, given: dict[str, Any]) -> str:
        settings = self._settings
        named = DEFAULT_TENANT if given["tenant_id"] is None else None
        tenant = settings.fixed_tenant or named or claims.identifier(given, "tenant_id")
        if settings.allowed_tenants and tenant not in settings.allowed_tenants:
            raise InvalidToken("The user's tenant is not served here.")
        return tenant


def _permissions_in(user: Any) -> Any:
    return user.get("permissions") if isinstance(user, Mapping) else getattr(user, "permissions", None)


def _fields_of(user: Any) -> dict[str, Any]:
    """The user as JSON, so that a graph gets the same whether or not its run has been stored in between."""
    if user is None or isinstance(user, str | uuid.UUID):
        fields = {"identity": user}
    elif isinstance(user, Mapping):
        fields = dict(user)
    else:
        fields = {}
        for name in (*_declared_by(type(user)), *getattr(user, "__dict__", ())):
            if not name.startswith("_"):
                with contextlib.suppress(Exception):  # a property that does not apply to this user, or has no JSON
                    fields[name] = json_with_secrets(getattr(user, name))
        fields |= getattr(user, "model_extra", None) or {}
        fields |= {name: getattr(user, name) for name in _KNOWN_FIELDS if hasattr(user, name)}
    if isinstance(expiry := fields.get("expires_at"), datetime):
        fields["expires_at"] = expiry.timestamp()
    return dict(json_with_secrets(fields))


def _declared_by(kind: type) -> list[str]:
    """The properties, slots and defaults of a user's class. A graph reads them as it does any other field."""
    return [
        name
        for base in kind.__mro__
        if base not in BaseModel.__mro__
        for name, one in vars(base).items()
        if isinstance(one, _FIELD_KINDS) and not name.isupper()  # a constant may be the project's secret
    ]


def _ours_of(fields: dict[str, Any]) -> dict[str, Any]:
    """Reads the fields that mean something to the gateway, and takes out those that `User` has of its own."""
    taken = {name: fields.pop(name, None) for name in ("tenant_id", "roles")}
    return taken | {name: fields.get(name) for name in ("session_id", "expires_at")}


def _session_of(request: Request, identity: Any) -> str:
    headers = request.headers
    credential = headers.get("authorization") or headers.get("x-api-key") or headers.get("cookie")
    # The id is logged, and a password could be found from its digest.
    if credential and credential.lower().startswith("basic "):
        credential = None
    return (
        session_label(headers.get("x-session-id"))
        or (hashlib.sha256(f"{identity}\n{credential}".encode()).hexdigest()[:24])
    )
