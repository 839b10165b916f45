"""Routes that cannot exist without a permission, and the order that every request is checked in.

A route's signature is plain FastAPI, which documents it. Its arguments are bound here, because FastAPI reads the body
before any dependency, and nobody without a token and the permission should make the server buffer one.
"""

import hashlib
import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, Header, Path, Request, Response, params
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.types import Receive, Scope, Send

from threadgate.api.bodies import parse_body, read_body
from threadgate.api.shapes import Error
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.claims import is_identifier
from threadgate.db.idempotency import IdempotencyKey
from threadgate.errors import InvalidRequest, InvalidToken
from threadgate.fields import canonical_uuid, describe, require_uuid
from threadgate.gateway import Gateway
from threadgate.logs import current_ids
from threadgate.threads.access import ThreadAccess

_BEARER = HTTPBearer(bearerFormat="JWT", auto_error=False)


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.scope["threadgate.gateway"]
    return gateway


async def authenticate(request: Request) -> Caller:
    if caller := request.scope.get("threadgate.caller"):
        return typing.cast(Caller, caller)
    gateway, headers = gateway_of(request), request.headers
    # The Python SDK fills X-Api-Key from LangSmith's variables unasked, so Authorization has to win.
    scheme, _, token = (headers.get("authorization") or f"bearer {headers.get('x-api-key', '')}").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise InvalidToken
    caller = await gateway.authenticator.authenticate(token.strip(), headers.get("x-session-id"))
    ids = current_ids()
    ids.tenant_id, ids.user_id, ids.session_id = caller.tenant_id, caller.user_id, caller.session_id
    await gateway.blocks.check(caller)
    request.scope["threadgate.caller"] = caller
    return caller


class Guard:
    """A dependency that gives the verified Caller, if the token has one of these permissions."""

    def __init__(self, *any_of: Permission) -> None:
        self.any_of = any_of

    async def __call__(self, request: Request, _bearer: Annotated[Any, Depends(_BEARER)] = None) -> Any:
        caller = await authenticate(request)
        if self.any_of:
            caller.require(*self.any_of)
        return caller


class ThreadGuard(Guard):
    """A dependency that gives a ThreadAccess for the `thread_id` of the path."""

    async def __call__(  # type: ignore[override]
        self, request: Request, thread_id: Annotated[str, Path()], _bearer: Annotated[Any, Depends(_BEARER)] = None
    ) -> ThreadAccess:
        caller = await authenticate(request)
        run_id = canonical_uuid(request.path_params.get("run_id", ""))
        return await gateway_of(request).access.open(caller, thread_id, *self.any_of, run_id=run_id)


def requires(*any_of: Permission) -> Any:
    return Depends(ThreadGuard(*any_of))


def caller_with(*any_of: Permission) -> Any:
    return Depends(Guard(*any_of))


def public() -> None:
    """Declares that a route needs no token. It must show no tenant's data."""


def _idempotency_key(idempotency_key: Annotated[str | None, Header()] = None) -> None:
    """Documents the header. `GuardedRoute` builds the key."""


Services = Annotated[Gateway, Depends(gateway_of)]
Key = Annotated[IdempotencyKey | None, Depends(_idempotency_key)]


@dataclass(slots=True)
class _Call:
    request: Request
    caller: Caller | None = None
    body: Any = None


_Binder = Callable[[_Call], Awaitable[Any]]


class GuardedRoute(APIRoute):
    guard: Guard | None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.app = self._respond  # without FastAPI's wrappers, which are for dependencies that it calls

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._answer(Request(scope, receive)))(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        calls = [dependency.call for dependency in self.dependant.dependencies]
        self.guard = guard = next((call for call in calls if isinstance(call, Guard)), None)
        if not (guard and guard.any_of) and public not in calls:
            raise TypeError(f"The route {self.path} declares no permission.")
        hints = typing.get_type_hints(self.endpoint, include_extras=True)
        parameters = inspect.signature(self.endpoint).parameters
        steps = sorted(((*self._binder(name, hints[name]), name) for name in parameters), key=lambda step: step[0])
        endpoint = self.endpoint

        async def handle(request: Request) -> Response:
            ids, path = current_ids(), request.path_params
            if is_identifier(path.get("thread_id")):
                ids.thread_id = canonical_uuid(path["thread_id"]) or path["thread_id"]
            ids.run_id = canonical_uuid(path.get("run_id", ""))
            call = _Call(request, await Guard.__call__(guard, request) if guard else None)
            response: Response = await endpoint(**{name: await bind(call) for _, bind, name in steps})
            return response

        self._answer = handle
        return handle

    def _binder(self, name: str, hint: Any) -> tuple[int, _Binder]:
        """The stage at which an argument is bound, and how: access first, so a stranger learns nothing from a 422."""
        kind, *markers = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
        dependency = next((marker.dependency for marker in markers if isinstance(marker, params.Depends)), None)
        if isinstance(dependency, ThreadGuard):
            return 0, lambda call: dependency(call.request, call.request.path_params["thread_id"])
        if isinstance(dependency, Guard):
            return 0, _plainly(lambda call: call.caller)
        if dependency is gateway_of:
            return 0, _plainly(lambda call: gateway_of(call.request))
        if kind is Request:
            return 0, _plainly(lambda call: call.request)
        if dependency is _idempotency_key:
            return 3, _plainly(_key_of)
        if name in self.param_convertors:
            return 1, _path_binder(name, hint)
        if any(isinstance(marker, params.Query) for marker in markers):
            return 1, _query_binder(kind)
        return 2, _body_binder(TypeAdapter(hint))


def _plainly(get: Callable[[_Call], Any]) -> _Binder:
    async def bind(call: _Call) -> Any:
        return get(call)

    return bind


def _path_binder(name: str, hint: Any) -> _Binder:
    if name in ("run_id", "approval_id", "cron_id"):
        return _plainly(lambda call: require_uuid(name, call.request.path_params[name]))
    adapter = TypeAdapter(hint)
    return _plainly(lambda call: _validated(call, adapter, call.request.path_params[name], f"{name}: "))


def _query_binder(model: type[BaseModel]) -> _Binder:
    adapter = TypeAdapter(model)
    lists = {name for name, field in model.model_fields.items() if "list[" in str(field.annotation)}

    def bind(call: _Call) -> Any:
        query = call.request.query_params
        # The Python SDK sends an empty value for "not given".
        given = {name: query.getlist(name) if name in lists else query[name] for name in query if query[name]}
        return _validated(call, adapter, given)

    return _plainly(bind)


def _body_binder(adapter: TypeAdapter[Any]) -> _Binder:
    async def bind(call: _Call) -> Any:
        settings = gateway_of(call.request).settings
        call.body = await parse_body(await read_body(call.request, settings.max_body_bytes), settings.max_json_depth)
        return _validated(call, adapter, call.body)

    return bind


def _validated(call: _Call, adapter: TypeAdapter[Any], given: Any, prefix: str = "") -> Any:
    try:
        value = adapter.validate_python(given)
    except ValidationError as error:
        raise InvalidRequest(f"{prefix}{describe(error.errors())}.") from None
    if isinstance(value, BaseModel) and "limit" in vars(value):
        most = gateway_of(call.request).settings.max_page_size
        if "limit" in value.model_fields_set and vars(value)["limit"] > most:
            raise InvalidRequest(f"limit: a page holds at most {most} entries.")
        vars(value)["limit"] = min(vars(value)["limit"], most)
    return value


def _key_of(call: _Call) -> IdempotencyKey | None:
    key = call.request.headers.get("idempotency-key")
    if not key or call.caller is None:
        return None
    if not is_identifier(key):
        raise InvalidRequest("Idempotency-Key must be printable text of at most 256 characters.")
    digest = hashlib.sha256(orjson.dumps([call.request.scope["path"], call.body], option=orjson.OPT_SORT_KEYS))
    return IdempotencyKey(call.caller.tenant_id, call.caller.user_id, key, digest.hexdigest())


def guarded_router(tag: str) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": Error}, "5XX": {"model": Error}}
    return APIRouter(
        route_class=GuardedRoute, tags=[tag], responses=errors, generate_unique_id_function=lambda route: route.name
    )
