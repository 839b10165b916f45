"""Finds threads among those that a caller owns, has been granted or is asked to review."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from threadgate.auth.caller import Caller
from threadgate.auth.filters import THREAD_METADATA, condition
from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import InvalidRequest
from threadgate.fields import canonical_uuid
from threadgate.threads.models import ThreadDeletion, ThreadFilter, ThreadSearch
from threadgate.threads.paging import FIRST_ROWS, TENANT, USER, unestimated, unseen
from threadgate.threads.queries import STATUS, SUMMARY, thread_json

_OWNER = f"tenant_id = {TENANT} AND user_id = {USER}"
# Written so that only the primary key can serve the lookup.
_OWNER_OF_FEW = "thread_id = ANY (%(few)s) AND tenant_id || '' = %(tenant_id)s AND user_id || '' = %(user_id)s"
_SHARED = f"SELECT unnest(family_of(thread_id)) FROM grants WHERE {_OWNER}"
# Other people's threads that access.py lets a reviewer read.
_TO_REVIEW = f"""
    SELECT thread_id FROM approvals
    WHERE tenant_id = {TENANT} AND graph_id = ANY ({unseen("reviewed", "text[]")}::text[]) AND status = 'pending'
        AND approval_status(status, expires_at) = 'pending' AND NOT is_question(kind) AND NOT inherited
        AND owner_id <> {USER}
"""
_CONVERSATION = "parent_id IS NULL"  # a worker's thread is not a conversation of the user's
# With more matches than this, a walk through the owner's threads soon fills a page.
_FEW = 200
_LABELLED = f"labelled_threads(%(tenant_id)s, %(user_id)s, %(metadata)s::jsonb, {_FEW + 1})"
# So it does if the newest threads hold one already. That spares the label index, which goes through every match.
_LABELLED_IF_RARE = f"""CASE WHEN %(end)s > (
    SELECT count(*) FROM (
        SELECT metadata FROM threads WHERE {_OWNER} ORDER BY created_at DESC LIMIT 4 * {unseen("end", "bigint")}
    ) AS newest WHERE metadata @> %(metadata)s::jsonb
) THEN {_LABELLED} END"""
_BUSY = f"""ARRAY(
    SELECT thread_id FROM runs WHERE tenant_id = {TENANT} AND status = 'running'
    UNION ALL SELECT thread_id FROM runs WHERE tenant_id = {TENANT} AND status = 'pending' LIMIT {_FEW + 1}
)"""
_PATH = re.compile(r"(values|metadata|config|interrupts)(\.[^.\[\]]+|\[-?\d{1,9}\])*")
_PATH_STEP = re.compile(r"([^.\[\]]+)|\[(-?\d+)\]")
_LISTED = ListedColumns(
    SUMMARY,
    (),
    ("interrupts",),
    f"""threads WHERE thread_id = %(row_thread_id)s AND (
        tenant_id || '' = %(tenant_id)s AND user_id || '' = %(user_id)s
        OR thread_id IN ({_SHARED} UNION ALL {_TO_REVIEW})
    )""",
    references=("state_values",),
)


@dataclass(frozen=True, slots=True)
class _Matches:
    """The SQL conditions on `threads` that a search stands for."""

    owned: str
    granted: str
    params: dict[str, Any]
    # Whether `owned` ranges over the owner's conversations alone, and so has every `active_hour` set.
    walks: bool


async def search_threads(db: Database, caller: Caller, search: ThreadSearch, reviewed: Sequence[str] = ()) -> Listing:
    """Returns a page of the caller's threads for `found_json`, with one row beyond `limit` if there are more."""
    for path in (search.extract or {}).values():
        if not _PATH.fullmatch(path):
            raise InvalidRequest(f"extract: {path!r} is not a path such as values.messages[-1].content.")
    page = {"offset": search.offset, "limit": search.limit + 1, "end": search.offset + search.limit + 1}
    matches = await _matches(db, caller, search, page, reviewed)
    needs_state = search.extract or not search.select or {"values", "interrupts"} & set(search.select)
    sort_by = STATUS if search.sort_by == "status" else search.sort_by
    order = f"ORDER BY {sort_by} {search.sort_order}, thread_id {search.sort_order}"
    first = f"{search.sort_order} {FIRST_ROWS}"
    if matches.walks and search.sort_by == "updated_at":
        owned = f"{matches.owned} AND active_hour IS NOT NULL ORDER BY active_hour {first}"
    elif search.sort_by == "created_at":
        owned = f"{matches.owned} ORDER BY created_at {first}"
    else:
        owned = matches.owned
    state = "state_values, interrupts" if needs_state else "NULL::bytea AS state_values, NULL::bytea AS interrupts"
    return await read_listing(
        db,
        _LISTED,
        f"""
        SELECT thread_id, created_at, updated_at, state_updated_at, metadata, open_runs, status, error, {state} FROM (
            (SELECT * FROM threads WHERE {owned}) UNION ALL SELECT * FROM threads WHERE {matches.granted}
        ) AS threads {order} OFFSET {unseen("offset", "bigint")} LIMIT {unseen("limit", "bigint")}
        """,
        matches.params,
    )


async def count_threads(db: Database, caller: Caller, wanted: ThreadFilter, reviewed: Sequence[str] = ()) -> int:
    matches = await _matches(db, caller, wanted, reviewed=reviewed)
    unfiltered = matches.walks and not (wanted.metadata or wanted.values or wanted.status or caller.filters)
    owned = f"{_OWNER} AND active_hour IS NOT NULL" if unfiltered else matches.owned  # from the index alone
    (row,) = await db.fetch(
        f"SELECT (SELECT count(*) FROM threads WHERE {owned})"
        f" + (SELECT count(*) FROM threads WHERE {matches.granted}) AS total",
        matches.params,
    )
    return int(row["total"])


async def own_thread_ids(db: Database, caller: Caller, wanted: ThreadDeletion) -> list[str]:
    matches = await _matches(db, caller, wanted)
    old = "AND updated_at < %(before)s" if wanted.updated_before else ""
    rows = await db.fetch(
        f"SELECT thread_id FROM threads WHERE {matches.owned} {old} ORDER BY 1",
        matches.params | {"before": wanted.updated_before},
    )
    return [row["thread_id"] for row in rows]


async def list_tenant_threads(db: Database, admin: Caller, user_id: str | None, limit: int, offset: int) -> list[Row]:
    """Lists a tenant's threads for an administrator, without state or metadata: both hold users' words."""
    return await db.fetch(
        f"""
        SELECT thread_id, user_id, graph_id, {STATUS} AS status, created_at, updated_at FROM threads
        WHERE tenant_id = %(tenant_id)s AND NOT temporary {"AND user_id = %(user_id)s" if user_id else ""}
        ORDER BY user_id, created_at LIMIT %(limit)s OFFSET %(offset)s
        """,
        {"tenant_id": admin.tenant_id, "user_id": user_id, "limit": limit, "offset": offset},
    )


async def _matches(
    db: Database, caller: Caller, wanted: ThreadFilter, page: dict[str, int] | None = None, reviewed: Sequence[str] = ()
) -> _Matches:
    """`reviewed` are the graphs whose approvals the caller decides."""
    filters, params = _filters(caller, wanted)
    params |= (page or {}) | {"reviewed": list(reviewed)}
    matching = unestimated(filters)
    granted = f"thread_id = ANY (ARRAY({_SHARED})) AND {matching}"
    if reviewed:  # a child thread's approval is listed too, or nothing would show it
        shown = [f"({one} OR thread_id IN ({_TO_REVIEW}))" if one == _CONVERSATION else one for one in filters]
        granted = f"thread_id = ANY (ARRAY({_SHARED} UNION ALL {_TO_REVIEW})) AND {unestimated(shown)}"
    if (few := await _few_candidates(db, wanted, params)) is not None:
        return _Matches(f"{_OWNER_OF_FEW} AND {matching}", granted, params | {"few": few}, walks=False)
    if wanted.status in ("interrupted", "error"):  # as a literal, which the partial index needs
        matching = f"status = '{wanted.status}' AND {matching}"
    return _Matches(f"{_OWNER} AND {matching}", granted, params, walks=_CONVERSATION in filters)


async def _few_candidates(db: Database, wanted: ThreadFilter, params: dict[str, Any]) -> list[str] | None:
    """Returns a short list that includes every match that the caller owns, if an index can give one."""
    if wanted.ids is not None:
        return list(params["ids"])
    labels = {key: value for key, value in (wanted.metadata or {}).items() if key not in ("graph_id", "assistant_id")}
    labelled = _LABELLED_IF_RARE if params.get("end", _FEW) < _FEW else _LABELLED
    for source, applies in ((labelled, _holds_a_scalar(labels)), (_BUSY, wanted.status == "busy")):
        if applies:
            (found,) = await db.fetch(f"SELECT {source} AS ids", params)
            if found["ids"] is not None and len(found["ids"]) <= _FEW:
                return list(found["ids"])
    return None


def _holds_a_scalar(value: Any) -> bool:
    """Tells whether a filter contains a scalar, which is all that the index on metadata can look up."""
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_holds_a_scalar, value)) if isinstance(value, list) else True


def _filters(caller: Caller, wanted: ThreadFilter) -> tuple[list[str], dict[str, Any]]:
    conditions, params = ["NOT temporary"], caller.key()
    if wanted.ids is None and "parent_thread_id" not in (wanted.metadata or {}):
        conditions.append(_CONVERSATION)
    if wanted.metadata:
        conditions.append("metadata @> %(metadata)s::jsonb")
        params["metadata"] = dumps(wanted.metadata).decode()
    if wanted.values:
        # jsonb cannot hold NUL, so both sides are compared with a stand-in for it.
        text = "convert_from(whole_json(thread_id, state_values), 'UTF8')"
        conditions.append(rf"replace({text}, '\u0000', '\ufffd')::jsonb @> %(values)s::jsonb")
        params["values"] = dumps(wanted.values).decode().replace(r"\u0000", r"\ufffd")
    if wanted.ids is not None:
        conditions.append("thread_id = ANY (%(ids)s)")
        params["ids"] = [canonical_uuid(one) or one for one in wanted.ids]
    if wanted.status:
        conditions.append(f"{STATUS} = %(status)s")
        params["status"] = wanted.status
    if caller.filters:
        allowed, operands = condition(caller, "threads", THREAD_METADATA)
        return [*conditions, allowed], params | operands
    return conditions, params


def found_json(row: Row, search: ThreadSearch) -> dict[str, Any]:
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
