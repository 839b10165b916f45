"""A faster way into the few routes that every chat takes. Removing it changes nothing but speed.

FastAPI's general router and handler cost about a tenth of a chat turn, and more than all the rest of creating a thread.
A shortcut stands before the real route, and calls the same guards, dependencies, validators and function. A route that
has any other dependency or parameter gets no shortcut, so FastAPI serves it.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from fastapi import FastAPI, Response
from fastapi.dependencies.utils import request_params_to_args
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from threadgate.http.inner_client import client_for_factories
from threadgate.http.parts import RequestDependency
from threadgate.http.requests import invalid_request
from threadgate.http.routing import GuardedRoute


def add_shortcuts(app: FastAPI, endpoints: Collection[Callable[..., Any]]) -> None:
    """Puts shortcuts to these routes first. Call it after the routers are included, with all their dependencies."""
    wanted = [context for context in iter_route_contexts(app.routes) if context.endpoint in endpoints]
    app.router.routes[:0] = [Shortcut(app, context) for context in wanted if _is_simple(context)]


def _is_simple(context: RouteContext) -> bool:
    """Returns whether Shortcut can give the route all that it declares."""
    dependant, signature = context.dependant, inspect.signature(context.dependant.call)
    known = (*dependant.dependencies, *dependant.path_params, *dependant.query_params, *dependant.body_params)
    return (
        all(isinstance(one.call, RequestDependency) and not one.dependencies for one in dependant.dependencies)
        and {one.name for one in known} == set(signature.parameters)
        and dependant.body_params == ([context.body_field] if context.body_field else [])
        and signature.return_annotation is Response
    )


class Shortcut(Route):
    """Serves one route without FastAPI's handler, unless the application has dependency overrides."""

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
        with client_for_factories(scope):
            await (await self._respond(scope, receive))(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        dependant, request = self._dependant, await self._route.check_and_read(scope, receive)
        arguments, path = {}, request.path_params
        for one in dependant.dependencies:
            arguments[one.name] = await one.call(request, **{part.name: path[part.alias] for part in one.path_params})
        for field in dependant.path_params:
            arguments[field.name] = _valid(*field.validate(path[field.alias], loc=("path", field.alias)))
        if dependant.query_params:
            arguments |= _valid(*request_params_to_args(dependant.query_params, request.query_params))
        for field in dependant.body_params:
            arguments[field.name] = _valid(*field.validate(request.parsed_body, loc=("body",)))
        response: Response = await dependant.call(**arguments)
        return response


def _valid(value: Any, errors: list[Any]) -> Any:
    if errors:
        raise invalid_request(errors)
    return value
