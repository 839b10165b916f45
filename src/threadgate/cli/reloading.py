"""Serves from a child process, which is replaced when the project's files change."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path

import watchfiles

from threadgate.cli.exiting import flush_and_exit
from threadgate.cli.serving import serve_on
from threadgate.settings import Settings

# Libraries are imported once, in the process that each server is forked from. The project's code never is.
_FORKS = multiprocessing.get_context("forkserver")
_WATCHED = (".py", ".toml", "langgraph.json", ".env")


class _ProjectFiles(watchfiles.DefaultFilter):
    ignore_dirs = (*watchfiles.DefaultFilter.ignore_dirs, ".threadgate", ".tools", "site-packages")

    def __call__(self, change: watchfiles.Change, path: str) -> bool:
        return path.endswith(_WATCHED) and super().__call__(change, path)


def warm_up() -> None:
    _FORKS.set_forkserver_preload([__name__])
    multiprocessing.forkserver.ensure_running()


def serve_reloading(listener: socket.socket, settings: Settings, config: Path, folders: list[Path]) -> int:
    """Returns the exit status. Requests wait at `listener` while there is no server."""

    def start() -> BaseProcess:
        process = _FORKS.Process(target=_serve, args=(listener, settings, config))
        process.start()
        return process

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server, edited = start(), False
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for changes in watchfiles.watch(
                *folders,
                watch_filter=_ProjectFiles(),
                rust_timeout=200,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                if changes:
                    _stop(server)
                    server, edited = start(), True
                elif server.exitcode and not edited:  # after an edit, the next one may mend it
                    return 1
        return 0
    finally:
        _stop(server)


def _stop(server: BaseProcess) -> None:
    server.terminate()
    server.join()


def _serve(listener: socket.socket, settings: Settings, config: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Python takes a file that changed within the second, and kept its size, for the one that it has compiled.
    sys.dont_write_bytecode = True
    serve_on(listener, settings, config, for_people=sys.stdout.isatty(), in_development=True)
    flush_and_exit()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
