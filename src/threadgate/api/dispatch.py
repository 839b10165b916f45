"""Sends a request to one of the gateway's routes, or, with a token, to whatever a project has added."""

from fnmatch import fnmatchcase

from fastapi import APIRouter, Request
from starlette._utils import get_route_path
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from threadgate.api.routing import authenticate


class Dispatcher:
    """The gateway's routes are those that the router has now. Each declares its own permission."""

    def __init__(self, router: APIRouter, public_paths: list[str]) -> None:
        self._router, self._public_paths = router, public_paths
        self._routes: dict[str, list[Route]] = {}
        for route in router.routes:
            assert isinstance(route, Route)
            for method in route.methods or ():
                self._routes.setdefault(method, []).append(route)
        self._routes["HEAD"] = self._routes["GET"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._router.not_found(scope, receive, send)
            return
        if scope["type"] == "http":
            path = get_route_path(scope)
            for route in self._routes.get(scope["method"], ()):
                if match := route.path_regex.match(path):
                    scope["route"], scope["path_params"] = route, match.groupdict()
                    await route.handle(scope, receive, send)
                    return
            if not any(fnmatchcase(path, pattern) for pattern in self._public_paths):
                await authenticate(Request(scope))
        await self._router.app(scope, receive, send)
