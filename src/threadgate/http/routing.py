"""Routes that cannot exist without a permission, and the token that every other path needs."""

from collections.abc import Callable, Coroutine
from fnmatch import fnmatchcase
from typing import Any, get_args, get_origin

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute, iter_route_contexts
from starlette._utils import get_route_path
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Receive, Scope, Send

from threadgate.auth.caller import Permission
from threadgate.auth.claims import is_identifier
from threadgate.auth.handlers import Handlers
from threadgate.auth.inner_call import inner_call
from threadgate.errors import InvalidRequest
from threadgate.fields import canonical_uuid
from threadgate.http.guards import Guard, authenticate, public
from threadgate.http.inner_client import client_for_factories, client_for_route
from threadgate.http.operations import authorize
from threadgate.http.parts import part_of
from threadgate.http.places import current_place, needs_place
from threadgate.http.requests import JsonRequest, invalid_request
from threadgate.http.responses import Error
from threadgate.logs import current_ids


class GuardedRoute(APIRoute):
    """A FastAPI route that checks access first, and reads its body only then.

    FastAPI alone reads a body before it runs any dependency, so anyone could make the server buffer one.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        calls = [dependency.call for dependency in self.dependant.dependencies]
        self._guards = [call for call in calls if isinstance(call, Guard)]
        if not any(guard.any_of for guard in self._guards) and public not in calls:
            raise TypeError(f"The route {self.path} declares no permission.")
        self._strict = self._is_strict()
        # `@auth.on` has no resource for what only administrators do.
        self.asks_handlers = any(set(guard.any_of) != {Permission.ADMIN} for guard in self._guards)
        self._single_valued = [
            name
            for query in self.dependant.query_params
            for name, field in getattr(query.field_info.annotation, "model_fields", {}).items()
            if not any(get_origin(kind) is list for kind in (field.annotation, *get_args(field.annotation)))
        ]
        fastapi_handler = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await fastapi_handler(await self.check_and_read(request.scope, request.receive))
            except RequestValidationError as error:
                raise invalid_request(error.errors()) from None

        return handler

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        with client_for_factories(scope):  # around the response too, since a stream may read the state
            await super().handle(scope, receive, send)

    async def check_and_read(self, scope: Scope, receive: Receive) -> JsonRequest:
        """Runs the route's guards, then reads its body. A stranger is refused here, and learns nothing from a 422."""
        request = JsonRequest(scope, receive)
        ids, path = current_ids(), request.path_params
        if is_identifier(path.get("thread_id")):
            ids.thread_id = canonical_uuid(path["thread_id"]) or path["thread_id"]
        ids.run_id = canonical_uuid(path.get("run_id", ""))
        if self._guards:
            await self._wait_for_place(request)
        for guard in self._guards:
            await guard.check(request)
        if self.body_field:
            await request.load_body()
        if self._strict:
            await self._refuse_unread_parts(request)
        handlers = part_of(request, Handlers)
        if handlers.active and self.asks_handlers:
            await authorize(handlers, self.name, request, self._valid_body(request))
        return request

    async def _wait_for_place(self, request: JsonRequest) -> None:
        caller, place = await authenticate(request), current_place()
        if (call := inner_call.get()) and call.from_factory:
            return  # the request that waits for the factory may hold the user's last place
        place.open((caller.tenant_id, caller.user_id), self.endpoint)
        if needs_place(self.endpoint, request.scope) and await place.take():
            del request.scope["threadgate.caller"]  # the token may have expired meanwhile, or its user been blocked

    def _valid_body(self, request: JsonRequest) -> Any:
        """Validate the body for the project's handlers. The route validates it again, with their changes."""
        if not self.body_field:
            return None
        body, errors = self.body_field.validate(request.parsed_body, loc=("body",))
        if errors:
            raise invalid_request(errors)
        return body

    def _is_strict(self) -> bool:
        """Whether the route filters, destroys or administers, so that no part of a request may be passed over."""
        models = [one.field_info.annotation for one in (*self.dependant.query_params, *self.dependant.body_params)]
        return (
            "DELETE" in (self.methods or ())
            or "admin" in self.tags
            or any(getattr(model, "model_config", {}).get("extra") == "forbid" for model in models)
        )

    async def _refuse_unread_parts(self, request: JsonRequest) -> None:
        """A model refuses unknown keys in its own part. This refuses a query or a body that has no model."""
        if request.query_params and not self.dependant.query_params:
            raise InvalidRequest(f"{min(request.query_params)[:80]}: unknown key. This route takes no query string.")
        for name in self._single_valued:
            if len(request.query_params.getlist(name)) > 1:  # FastAPI would take the last
                raise InvalidRequest(f"{name}: give this once.")
        if not self.body_field and request.method not in ("GET", "HEAD"):
            await request.load_body()
            if request.parsed_body:
                raise InvalidRequest("This route takes no body.")

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        # FastAPI lets GET answer HEAD only when no later route matches, and TokenBarrier always does.
        if match is Match.PARTIAL and scope["method"] == "HEAD" and "GET" in (self.methods or ()):
            match = Match.FULL
        return match, child_scope


def guarded_router(tag: str) -> APIRouter:
    """Makes a router whose routes fail at import unless they declare a permission, or `Depends(public)`."""
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": Error}, "5XX": {"model": Error}}
    return APIRouter(
        route_class=GuardedRoute,
        tags=[tag],
        responses=errors,
        generate_unique_id_function=lambda route: route.name,
        strict_content_type=False,
    )


def require_guarded(router: APIRouter) -> None:
    """Raises TypeError for a route that GuardedRoute does not check, such as a WebSocket route or a mount."""
    for context in iter_route_contexts(router.routes):
        if not isinstance(context.original_route, GuardedRoute):
            raise TypeError(f"Nothing would check access to {context.original_route!r}. See `guarded_router`.")


class TokenBarrier(BaseRoute):
    """Stands after the gateway's routes, so that whatever a project adds behind it needs a token.

    It matches a request once, verifies the token, and has the router go on without it.
    """

    def __init__(self, app: FastAPI, public_paths: list[str]) -> None:
        self._app, self._router, self._public_paths = app, app.router, public_paths

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return Match.NONE if "threadgate.past_barrier" in scope else Match.FULL, {}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router.not_found(scope, receive, send)
            return
        path = get_route_path(scope)
        if not any(fnmatchcase(path, pattern) for pattern in self._public_paths):
            await authenticate(Request(scope))
        scope["threadgate.past_barrier"] = True
        try:
            with client_for_route(self._app, scope):
                await self._router.app(scope, receive, send)
        finally:
            del scope["threadgate.past_barrier"]  # a project's middleware may send the scope again, to another path

    def url_path_for(self, name: str, /, **path_params: Any) -> Any:
        raise NoMatchFound(name, path_params)
