"""`threadgate serve`."""

import asyncio
import functools
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
import uvloop
from fastapi import FastAPI
from uvicorn.server import HANDLED_SIGNALS
from uvicorn.supervisors import Multiprocess

from threadgate.app import create_app
from threadgate.cli.allocator import return_large_blocks
from threadgate.cli.exiting import flush_and_exit
from threadgate.errors import StartupError
from threadgate.logs import capture_all_output, log
from threadgate.observability.metrics import shared_by_workers
from threadgate.settings import Settings, load_settings

_BACKLOG = 4096
# Past the grace period: for runs to be released and streams to end, then for the heartbeat, pool and traces to close.
_STREAMS_SECONDS = 10
CLOSING_SECONDS = _STREAMS_SECONDS + 5


def run_server(config: Path, host: str, port: int, workers: int) -> None:
    capture_all_output()
    with _reporting_failure():
        settings = load_settings()
        if workers == 1:
            serve_on((host, port), settings, config)
            return
        asyncio.run(_rehearse(_build(settings, config)))  # so that a mistake stops the start, not each worker in turn
        factory = functools.partial(_build, settings, config)
        server_config = uvicorn.Config(factory, factory=True, workers=workers, **_server_options(settings))
        with shared_by_workers():
            Multiprocess(server_config, sockets=[_announce(listen(host, port))]).run()


def serve_on(
    address: socket.socket | tuple[str, int],
    settings: Settings,
    config: Path,
    for_people: bool = False,
    in_development: bool = False,
) -> None:
    with _reporting_failure():
        app = _build(settings, config, for_people)
        loop = uvloop.new_event_loop()
        serving = loop.create_task(_Server(app, settings).start_and_serve(address, in_development))
        while not serving.done():
            # In a node either stops the loop, but must fail only that node's run. Signals have their own handler.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_until_complete(serving)
        serving.result()
    log.info("stopped")
    if not for_people and isinstance(address, tuple):
        flush_and_exit()


class _Server(uvicorn.Server):
    """Enters the application's lifespan itself, because uvicorn would bury a StartupError in a traceback."""

    def __init__(self, app: FastAPI, settings: Settings) -> None:
        super().__init__(uvicorn.Config(app, lifespan="off", **_server_options(settings)))
        self._app, self._starting = app, True

    async def start_and_serve(self, address: socket.socket | tuple[str, int], in_development: bool) -> None:
        for number in HANDLED_SIGNALS:  # before the lifespan, which puts the hand-over of runs in front of them
            signal.signal(number, self.handle_exit)
        async with self._app.router.lifespan_context(self._app):
            self._starting = False
            for sentence in await self._app.state.threadgate.project.describe_stops() if in_development else ():
                log.info("interrupts_found", detail=sentence)
            await self.serve([_announce(listen(*address) if isinstance(address, tuple) else address)])

    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # uvicorn's own would replace the lifespan's handlers

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._starting:  # there is nothing to hand over, and a start may wait long for the database
            os._exit(128 + sig)
        super().handle_exit(sig, frame)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except OSError as error:
        raise StartupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None


def allow_many_connections() -> None:
    """Raises the limit on open files, which is 1,024 on most systems, because each stream takes one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS names a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _announce(listener: socket.socket) -> socket.socket:
    log.info("listening", host=listener.getsockname()[0], port=listener.getsockname()[1])
    return listener


def _build(settings: Settings, config: Path, for_people: bool = False) -> FastAPI:
    capture_all_output(settings.log_level, for_people=for_people)
    allow_many_connections()
    return_large_blocks()
    app = create_app(settings, config)
    capture_all_output(settings.log_level, for_people=for_people)
    # What is loaded by now lives for ever, and a run makes thousands of short-lived objects.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    return app


def _server_options(settings: Settings) -> dict[str, Any]:
    return {
        "loop": "uvloop",
        "http": "httptools",
        "ws": "none",
        "log_config": None,
        "access_log": False,
        "server_header": False,
        "backlog": _BACKLOG,
        # Longer than a load balancer's usual 60 s, so that it never sends a request on a connection that is closing.
        "timeout_keep_alive": 75,
        "timeout_graceful_shutdown": int(settings.shutdown_grace_seconds) + _STREAMS_SECONDS,
        "timeout_worker_healthcheck": 60,
    }


async def _rehearse(app: FastAPI) -> None:
    async with app.state.threadgate.connected():
        return


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        log.critical("cannot_start", reason=str(error), exc_info=error.__cause__)
        sys.exit(1)
