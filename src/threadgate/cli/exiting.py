"""Ends a server's process without waiting for its nodes, but not before tracing libraries have sent what they hold."""

import atexit
import gc
import os
import threading
import time
from typing import NoReturn

from langsmith import Client

from threadgate.logs import log

_FLUSH_SECONDS = 3


def flush_and_exit() -> NoReturn:
    """Flush telemetry and exit without waiting for threads, since a handed-over sync node may still hold one."""
    # Langfuse, OpenTelemetry and Sentry flush in exit hooks. LangSmith counts on its threads being waited for.
    jobs = [*(client.flush for client in _langsmith_clients()), atexit._run_exitfuncs]
    # Side by side and with a deadline: a collector that is down must hold up neither the others nor a deploy.
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    deadline = time.monotonic() + _FLUSH_SECONDS
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in threads):
            log.warning("exit_hooks_unfinished", seconds=_FLUSH_SECONDS)
    finally:
        os._exit(0)


def _langsmith_clients() -> list[Client]:
    """LangSmith keeps no list of them, and a project may have made its own beside the default one."""
    gc.unfreeze()  # what was loaded at the start is otherwise not listed
    # Not isinstance, which would wake lazy proxies.
    return [one for one in gc.get_objects() if Client in type(one).__mro__]
