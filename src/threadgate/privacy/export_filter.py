"""Leaves out of a user's export what the project's `@auth.on` handlers would not let them read."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException

from threadgate.auth.caller import Caller
from threadgate.auth.filters import passes
from threadgate.auth.handlers import Handlers
from threadgate.db.pool import Database
from threadgate.errors import Denied
from threadgate.privacy.export import Line

# Live threads are not here: the exporter opens each of them as the caller.
_RESOURCES = {"archived_thread": "threads", "assistant": "assistants", "cron": "crons"}


async def readable_lines(
    db: Database, handlers: Handlers, caller: Caller, lines: AsyncIterator[Line]
) -> AsyncIterator[Line]:
    async for line in lines:
        if not handlers.active:
            readable = True
        elif line["type"] == "memory":
            readable = await _may_get(handlers, caller, tuple(line["namespace"]), line["key"])
        else:
            resource = _RESOURCES.get(line["type"])
            readable = resource is None or await passes(db, caller, resource, line["metadata"])
        if readable:
            yield line


async def _may_get(handlers: Handlers, caller: Caller, namespace: tuple[str, ...], key: str) -> bool:
    value: dict[str, Any] = {"namespace": namespace, "key": key, "refresh_ttl": False}
    try:
        await handlers.ask(caller, "store", "get", value)
    except (Denied, HTTPException):
        return False
    # A handler that puts labels before every namespace confines the user to the items that begin with those.
    given = tuple(value["namespace"])
    prefix = given[: max(0, len(given) - len(namespace))]
    return given == prefix + namespace and namespace[: len(prefix)] == prefix
