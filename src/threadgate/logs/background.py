"""Keeps the ids, and so the private values, with the threads and unawaited tasks that a node starts."""

import asyncio
import contextvars
import functools
import logging
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from threadgate.logs.daemons import mark_as_shared
from threadgate.logs.ids import Ids, bound_ids, ids_variable
from threadgate.logs.output import LIBRARY_FOLDERS
from threadgate.logs.quotes import outline_of

_start, _submit = threading.Thread.start, ThreadPoolExecutor.submit
_add_done_callback = Future.add_done_callback
# What follows the words of one of asyncio's messages may be the arguments of a call.
_LEADING_WORDS = re.compile(r"[A-Za-z !]*")


def carry_ids_into_threads() -> None:
    """Python starts a thread, and a pool's work, with no context variables."""
    for thread in threading.enumerate():  # those that were started when the project was imported
        if thread.daemon and _file_run_by(thread).startswith(LIBRARY_FOLDERS):
            mark_as_shared(thread)
    threading.Thread.start = _start_with_ids  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = _submit_with_ids  # type: ignore[method-assign,assignment]
    Future.add_done_callback = _add_callback_with_ids  # type: ignore[method-assign]


def carry_ids_into_task_errors(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio reports an error that nobody awaited when its task is collected, in the context of whoever runs then."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_task_with_ids)
    if loop.get_exception_handler() is None:
        loop.set_exception_handler(_report_loop_error)


def _file_run_by(thread: threading.Thread) -> str:
    code = getattr(getattr(thread, "_target", None) or thread.run, "__code__", None)
    return code.co_filename if code else ""


def _call_with(ids: Ids | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = ids_variable.set(ids)
    try:
        return function(*args, **kwargs)
    finally:
        ids_variable.reset(token)


def _submit_with_ids(
    self: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[Any]:
    # With no ids itself: it may start a thread, which goes on to work for others.
    return _call_with(None, _submit, self, _call_with, bound_ids(), function, *args, **kwargs)  # type: ignore[no-any-return]


def _add_callback_with_ids(self: Future[Any], fn: Callable[[Future[Any]], Any]) -> None:
    ids = bound_ids()
    _add_done_callback(self, functools.partial(_call_with, ids, _run_callback, fn) if ids else fn)


def _run_callback(callback: Callable[[Future[Any]], Any], future: Future[Any]) -> None:
    try:
        callback(future)
    except Exception:  # the future would report it once the ids are gone
        logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)


def _start_with_ids(self: threading.Thread) -> None:
    ids = bound_ids()
    # A library's daemon, such as an exporter of traces, serves everyone after whoever happened to start it.
    if self.daemon and sys._getframe(1).f_code.co_filename.startswith(LIBRARY_FOLDERS):
        mark_as_shared(self)
    elif ids:
        vars(self)["run"] = functools.partial(_run_thread, self, ids, self.run)
    _start(self)


def _run_thread(thread: threading.Thread, ids: Ids, run: Callable[[], None]) -> None:
    del vars(thread)["run"]  # a cycle, which would keep the private values alive
    ids.bind()
    try:
        run()
    except BaseException as error:  # Python would report it outside the thread's context, where nothing is redacted
        threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, thread)))


def _task_with_ids(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(work, loop=loop, **options)
    context = options.get("context")
    task.threadgate_ids = bound_ids() if context is None else context.get(ids_variable)  # type: ignore[attr-defined]
    return task


def _report_loop_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    ids = getattr(context.get("future") or context.get("task"), "threadgate_ids", None)
    error, words = context.get("exception"), _LEADING_WORDS.findall(context.get("message") or "")[0]
    # Without its ids there is no telling which values are private.
    fields: dict[str, Any] = {"exc_info": error} if ids else {"extra": {"exception": error and outline_of(error)}}
    contextvars.Context().run(_call_with, ids, logging.getLogger("asyncio").error, words.strip(), **fields)
