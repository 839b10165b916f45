"""A faster way into the few routes that every chat turn takes. Removing it changes nothing but speed.

FastAPI's general handler costs a few percent of a turn. A short cut stands before the real route and calls the same
guards, dependencies, validators and function. A route that has anything else gets no short cut, and FastAPI serves it.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from fastapi import FastAPI, Response
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from threadgate.http.parts import RequestDependency
from threadgate.http.requests import invalid_request
from threadgate.http.routing import GuardedRoute


def add_shortcuts(app: FastAPI, endpoints: Collection[Callable[..., Any]]) -> None:
    """Call it once the routers are included: a context has the dependencies of the app and the routers too."""
    for context in list(iter_route_contexts(app.routes)):
        if context.endpoint in endpoints and _is_simple(context):
            app.router.routes.insert(0, Shortcut(app, context))


def _is_simple(context: RouteContext) -> bool:
    """Whether the route takes only RequestDependency objects, path parameters and one body, and gives a Response."""
    dependant, signature = context.dependant, inspect.signature(context.dependant.call)
    known = (*dependant.dependencies, *dependant.path_params, *dependant.body_params)
    return (
        all(isinstance(one.call, RequestDependency) and not one.dependencies for one in dependant.dependencies)
        and {one.name for one in known} == set(signature.parameters)
        and dependant.body_params == [context.body_field]
        and signature.return_annotation is Response
    )


class Shortcut(Route):
    def __init__(self, app: FastAPI, context: RouteContext) -> None:
        assert isinstance(context.original_route, GuardedRoute) and context.path and context.endpoint
        super().__init__(context.path, context.endpoint, methods=context.methods, include_in_schema=False)
        self._fastapi, self._route, self._dependant = app, context.original_route, context.dependant

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope.get("method") not in (self.methods or ()) or self._fastapi.dependency_overrides:
            return Match.NONE, {}
        return super().matches(scope)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self._route
        await (await self._respond(scope, receive))(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        dependant, request = self._dependant, await self._route.check_and_read(scope, receive)
        arguments = {one.name: await one.call(request) for one in dependant.dependencies}
        given = [(field, request.path_params[field.alias], ("path", field.alias)) for field in dependant.path_params]
        for field, value, location in (*given, (dependant.body_params[0], request.parsed_body, ("body",))):
            arguments[field.name], errors = field.validate(value, loc=location)
            if errors:
                raise invalid_request(errors)
        response: Response = await dependant.call(**arguments)
        return response
