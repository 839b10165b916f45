"""The ASGI application."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Any, cast

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from threadgate.approvals import routes as approvals
from threadgate.assistants import routes as assistants
from threadgate.auth import routes as auth
from threadgate.console import reference
from threadgate.console.routes import console_router
from threadgate.crons import routes as crons
from threadgate.errors import GatewayError, StartupError
from threadgate.gateway import Gateway
from threadgate.http.middleware import RequestContext, handle_error
from threadgate.http.parts import by_class
from threadgate.http.routing import TokenBarrier, require_guarded
from threadgate.http.shortcut import add_shortcuts
from threadgate.memory import routes as memory
from threadgate.observability import routes as observability
from threadgate.privacy import routes as privacy
from threadgate.project.imports import import_target
from threadgate.project.manifest import HttpSection, Manifest
from threadgate.protocols.thread_scoped import routes as thread_scoped
from threadgate.retention import routes as retention
from threadgate.runs import routes as runs
from threadgate.settings import Settings, load_settings
from threadgate.streams import routes as streams
from threadgate.threads import routes as threads

_READ_BY_CLIENTS = (
    "content-location",
    "location",
    "retry-after",
    "x-pagination-next",
    "x-pagination-total",
    "x-request-id",
)
_BUSIEST_ROUTES = (
    runs.wait_for_run,
    runs.stream_run,
    threads.create_thread,
    threads.get_state,
    threads.search_history,
    threads.search,
)


def create_app(settings: Settings | None = None, config: str | Path = "langgraph.json") -> FastAPI:
    """Builds the application. Raises StartupError, naming the cause, if settings, graphs or policy are wrong."""
    gateway = Gateway(settings or load_settings(), Path(config), lambda *request: app(*request))
    http = gateway.manifest.http

    own_app = _own_app(gateway.manifest)
    own_state: dict[str, Any] = {}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if own_app:  # first, because graphs may use what it sets up
                own_lifespan: Any = own_app.router.lifespan_context(own_app)
                own_state.update(await stack.enter_async_context(own_lifespan) or {})
            await stack.enter_async_context(gateway.running())
            _on_termination(gateway.begin_shutdown)
            yield

    app: FastAPI = FastAPI(
        title="Threadgate",
        version=version("threadgate"),
        lifespan=lifespan,
        openapi_url=None if http.disable_meta else "/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    _include_routes(app, gateway.settings, http)
    for kind in (GatewayError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, handle_error)
    if own_app:
        _attach(app, own_app)
    app.state.threadgate = gateway
    app.add_middleware(
        RequestContext,
        parts=by_class(vars(gateway).values()),
        prefix=gateway.settings.mount_prefix or http.mount_prefix,
        state=own_state,
    )
    _allow_origins(app, gateway.settings, http)
    return app


def _include_routes(app: FastAPI, settings: Settings, http: HttpSection) -> None:
    # The router tries them in order, so the busiest come first.
    for router, disabled in (
        (runs.router, http.disable_runs),
        (threads.router, http.disable_threads),
        (threads.state_router, http.disable_threads),
        (streams.router, http.disable_threads),
        (thread_scoped.router, http.disable_threads or http.disable_runs),
        (crons.router, http.disable_runs),
        (approvals.router, False),
        (assistants.router, http.disable_assistants),
        (memory.router, http.disable_store),
        (retention.router, http.disable_threads),
        (privacy.router, http.disable_threads),
        (auth.router, False),
        (observability.router, False),
        (observability.admin_router, False),
        (threads.admin_router, False),
        (auth.admin_router, False),
        (retention.admin_router, False),
        (privacy.admin_router, False),
        (console_router(settings), http.disable_ui),
        (reference.router, http.disable_meta),
    ):
        require_guarded(router)
        if not disabled:
            app.include_router(router)
    add_shortcuts(app, _BUSIEST_ROUTES)
    app.router.routes.append(TokenBarrier(app, settings.public_paths))


def _own_app(manifest: Manifest) -> Starlette | None:
    found = manifest.http.app and import_target(manifest, manifest.http.app, "http.app")
    if manifest.http.app and not isinstance(found, Starlette):
        raise StartupError(f"http.app: {manifest.http.app} is not a FastAPI or Starlette application.")
    return cast(Starlette, found) if found else None


def _attach(app: FastAPI, own_app: Starlette) -> None:
    """Lets the project's application answer what no route of ours does, with its middleware around both."""
    for own in iter_route_contexts(own_app.routes):
        for ours in iter_route_contexts(app.routes):
            methods = (own.methods or set()) & (ours.methods or set())
            if methods and own.include_in_schema and ours.path_regex.match(own.path):
                raise StartupError(
                    f"http.app: {min(methods)} {own.path} would never be called, because the gateway answers "
                    f"{ours.path} itself. Give it another path."
                )
    app.user_middleware, own_app.user_middleware = own_app.user_middleware, []
    app.state = own_app.state
    own_app.add_exception_handler(GatewayError, handle_error)
    app.router.default = own_app


def _allow_origins(app: FastAPI, settings: Settings, http: HttpSection) -> None:
    cors = http.cors
    origins = [origin.rstrip("/") for origin in settings.cors_origins or cors.allow_origins]
    if origins or cors.allow_origin_regex:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_origin_regex=cors.allow_origin_regex and cors.allow_origin_regex.pattern,
            allow_methods=cors.allow_methods,
            allow_headers=cors.allow_headers,
            allow_credentials=cors.allow_credentials,
            expose_headers=[*_READ_BY_CLIENTS, *cors.expose_headers],
            max_age=cors.max_age,
        )


def _on_termination(callback: Callable[[], object]) -> None:
    """Calls `callback` on SIGTERM and SIGINT, before the server's own handler.

    The end of the lifespan would be too late: the server first waits for open streams, which close only once their
    runs are handed over.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        if callable(servers_own := signal.getsignal(number)):

            def handle(received: int, frame: FrameType | None, then: Callable[..., object] = servers_own) -> None:
                loop.call_soon_threadsafe(callback)
                then(received, frame)

            signal.signal(number, handle)
