"""The ASGI application."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from types import FrameType

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from threadgate.api import admin, approvals, assistants, feeds, meta, runs, state, store, threads
from threadgate.api.middleware import RequestContext, handle_error
from threadgate.errors import GatewayError
from threadgate.gateway import Gateway
from threadgate.protocol import routes as protocol
from threadgate.settings import Settings, load_settings


def create_app(settings: Settings | None = None, config: str | Path = "langgraph.json") -> FastAPI:
    """Raises StartupError, naming the cause, if the settings, the graphs or the policy are wrong."""
    gateway = Gateway(settings or load_settings(), Path(config))
    http = gateway.manifest.http

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with gateway.running():
            _on_termination(gateway.begin_shutdown)
            yield

    app = FastAPI(
        title="Threadgate",
        version=version("threadgate"),
        lifespan=lifespan,
        openapi_url=None if http.disable_meta else "/openapi.json",
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.gateway = gateway
    for router, disabled in (
        (runs.router, http.disable_runs),
        (state.router, http.disable_threads),
        (threads.router, http.disable_threads),
        (feeds.router, http.disable_threads),
        (protocol.router, http.disable_threads or http.disable_runs),
        (approvals.router, False),
        (assistants.router, http.disable_assistants),
        (store.router, http.disable_store),
        (admin.router, False),
        (meta.router, False),
    ):
        if not disabled:
            app.router.routes.extend(router.routes)
    for kind in (GatewayError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, handle_error)
    app.add_middleware(RequestContext)
    return app


def _on_termination(callback: Callable[[], object]) -> None:
    """The server waits for open streams before it ends the lifespan, and they only close once runs are handed over."""
    if threading.current_thread() is not threading.main_thread():
        return
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        if callable(servers_own := signal.getsignal(number)):

            def handle(received: int, frame: FrameType | None, then: Callable[..., object] = servers_own) -> None:
                loop.call_soon_threadsafe(callback)
                then(received, frame)

            signal.signal(number, handle)
