"""Leaves out of a user's export what the project's `@auth.on` handlers would not let them read."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException

from threadgate.auth.caller import Caller
from threadgate.auth.filters import passes, thread_passes
from threadgate.auth.handlers import Handlers, as_id
from threadgate.db.pool import Database
from threadgate.errors import Denied
from threadgate.privacy.export import Line

_RESOURCES = {"assistant": "assistants", "cron": "crons"}


async def readable_lines(
    db: Database, handlers: Handlers, caller: Caller, lines: AsyncIterator[Line]
) -> AsyncIterator[Line]:
    threads: dict[str, bool] = {}
    async for line in lines:
        if not handlers.active:
            readable = True
        elif line["type"] == "memory":
            readable = await _may_get(handlers, caller, tuple(line["namespace"]), line["key"])
        elif resource := _RESOURCES.get(line["type"]):
            readable = await passes(db, caller, resource, line["metadata"])
        elif line["type"] == "archived_thread":
            reader = await _as_reader(handlers, caller, line["thread_id"])
            readable = reader is not None and await passes(db, reader, "threads", line["metadata"])
        elif thread_id := line.get("thread_id"):
            if thread_id not in threads:
                reader = await _as_reader(handlers, caller, thread_id)
                threads[thread_id] = reader is not None and await thread_passes(db, reader, thread_id)
            readable = threads[thread_id] or line["type"] == "archive_unavailable"
        else:
            readable = True
        if readable:
            yield line


async def _as_reader(handlers: Handlers, caller: Caller, thread_id: str) -> Caller | None:
    try:
        return await handlers.ask(caller, "threads", "read", {"thread_id": as_id(thread_id)})
    except Denied, HTTPException:
        return None


async def _may_get(handlers: Handlers, caller: Caller, namespace: tuple[str, ...], key: str) -> bool:
    value: dict[str, Any] = {"namespace": namespace, "key": key, "refresh_ttl": False}
    try:
        await handlers.ask(caller, "store", "get", value)
    except Denied, HTTPException:
        return False
    # A handler that puts labels before every namespace confines the user to the items that begin with those.
    given = tuple(value["namespace"])
    prefix = given[: max(0, len(given) - len(namespace))]
    return given == prefix + namespace and namespace[: len(prefix)] == prefix
