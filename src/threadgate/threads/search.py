"""Finds threads among those that a caller owns or has been granted."""

import re
from typing import Any

import orjson

from threadgate.auth.caller import Caller
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import InvalidRequest
from threadgate.fields import canonical_uuid
from threadgate.threads.models import ThreadDeletion, ThreadFilter, ThreadSearch
from threadgate.threads.queries import COLUMNS, STATUS, SUMMARY, thread_json

_OWNED = "threads WHERE tenant_id = %(tenant_id)s AND user_id = %(user_id)s AND NOT temporary"
_GRANTED = """threads WHERE thread_id = ANY (ARRAY(
    SELECT thread_id FROM grants WHERE tenant_id = %(tenant_id)s AND user_id = %(user_id)s
)) AND NOT temporary"""
_PATH = re.compile(r"(values|metadata|config|interrupts)(\.[^.\[\]]+|\[-?\d{1,9}\])*")
_PATH_STEP = re.compile(r"([^.\[\]]+)|\[(-?\d+)\]")


async def search_threads(db: Database, caller: Caller, search: ThreadSearch) -> list[dict[str, Any]]:
    """One more than `limit`, if there are more."""
    for path in (search.extract or {}).values():
        if not _PATH.fullmatch(path):
            raise InvalidRequest(f"extract: {path!r} is not a path such as values.messages[-1].content.")
    conditions, params = _conditions(caller, search)
    needs_state = search.extract or not search.select or {"values", "interrupts"} & set(search.select)
    sort_by = STATUS if search.sort_by == "status" else search.sort_by
    order = f"ORDER BY {sort_by} {search.sort_order}, thread_id {search.sort_order}"
    rows = await db.fetch(
        f"""
        SELECT {COLUMNS if needs_state else SUMMARY} FROM (
            (SELECT * FROM {_OWNED} {conditions} {order} LIMIT %(end)s)
            UNION ALL (SELECT * FROM {_GRANTED} {conditions} {order} LIMIT %(end)s)
        ) AS threads {order} OFFSET %(offset)s LIMIT %(limit)s
        """,
        params | {"offset": search.offset, "limit": search.limit + 1, "end": search.offset + search.limit + 1},
    )
    return [_shaped(row, search) for row in rows]


async def count_threads(db: Database, caller: Caller, wanted: ThreadFilter) -> int:
    conditions, params = _conditions(caller, wanted)
    (row,) = await db.fetch(
        f"SELECT (SELECT count(*) FROM {_OWNED} {conditions})"
        f" + (SELECT count(*) FROM {_GRANTED} {conditions}) AS total",
        params,
    )
    return int(row["total"])


async def own_thread_ids(db: Database, caller: Caller, wanted: ThreadDeletion) -> list[str]:
    conditions, params = _conditions(caller, wanted)
    if wanted.updated_before:
        conditions += " AND updated_at < %(before)s"
    rows = await db.fetch(
        f"SELECT thread_id FROM {_OWNED} {conditions} ORDER BY 1", params | {"before": wanted.updated_before}
    )
    return [row["thread_id"] for row in rows]


async def list_tenant_threads(db: Database, admin: Caller, user_id: str | None, limit: int, offset: int) -> list[Row]:
    """For administrators, so without state or metadata: both hold users' words."""
    return await db.fetch(
        f"""
        SELECT thread_id, user_id, graph_id, {STATUS} AS status, created_at, updated_at FROM threads
        WHERE tenant_id = %(tenant_id)s AND NOT temporary {"AND user_id = %(user_id)s" if user_id else ""}
        ORDER BY user_id, created_at LIMIT %(limit)s OFFSET %(offset)s
        """,
        {"tenant_id": admin.tenant_id, "user_id": user_id, "limit": limit, "offset": offset},
    )


def _conditions(caller: Caller, wanted: ThreadFilter) -> tuple[str, dict[str, Any]]:
    conditions, params = [], caller.key()
    if wanted.ids is None and "parent_thread_id" not in (wanted.metadata or {}):
        conditions.append("parent_id IS NULL")  # a worker's thread is not a conversation of the user's
    if wanted.metadata:
        conditions.append("metadata @> %(metadata)s::jsonb")
        params["metadata"] = dumps(wanted.metadata).decode()
    if wanted.values:
        # jsonb cannot hold NUL, so both sides are compared with a stand-in for it.
        conditions.append(
            r"replace(convert_from(state_values, 'UTF8'), '\u0000', '\ufffd')::jsonb @> %(values)s::jsonb"
        )
        params["values"] = dumps(wanted.values).decode().replace(r"\u0000", r"\ufffd")
    if wanted.ids is not None:
        conditions.append("thread_id = ANY (%(ids)s)")
        params["ids"] = [canonical_uuid(one) or one for one in wanted.ids]
    if wanted.status:
        conditions.append(f"{STATUS} = %(status)s")
        params["status"] = wanted.status
    return "".join(f" AND {condition}" for condition in conditions), params


def _shaped(row: Row, search: ThreadSearch) -> dict[str, Any]:
    thread = thread_json(row)
    shown: dict[str, Any] = {field: thread.get(field, {}) for field in search.select} if search.select else thread
    if search.extract:
        whole = orjson.loads(dumps(thread))
        shown["extracted"] = {alias: _extract(whole, path) for alias, path in search.extract.items()}
    return shown


def _extract(value: Any, path: str) -> Any:
    for key, index in _PATH_STEP.findall(path):
        if key and isinstance(value, dict):
            value = value.get(key)
        elif index and isinstance(value, list) and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        else:
            return None
    return value
