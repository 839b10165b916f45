"""The approvals that a caller may see."""

from datetime import datetime
from typing import Any, get_args

from threadgate.approvals.records import IN_TENANT, STATUS, Kind, Status
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.filters import THREAD_METADATA, condition
from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Database, Row, until_available
from threadgate.encoding import raw
from threadgate.fields import Limit, Name, Offset, StrictRequest
from threadgate.project.policy import Policy
from threadgate.threads.paging import FIRST_ROWS, TENANT, USER, unestimated, unseen

_SMALL = f"""
    approval_id::text, coalesce(thread_id, deleted_thread_id) AS thread_id, graph_id, assistant_id::text, kind, node,
    checkpoint_id, interrupt_id, {STATUS} AS status, requested_by, requested_run_id::text,
    approvals_required, approved_by, decided_by, decided_at, comment, run_id::text, created_at,
    expires_at, refused_calls
"""
_LARGE = ("value", "response_schema", "decision_value", "votes")
_SHOWN = f"{_SMALL}, {', '.join(_LARGE)}"
_SHARED = f"SELECT unnest(family_of(thread_id)) FROM grants WHERE tenant_id = {TENANT} AND user_id = {USER}"
_TO_REVIEW = f"status = 'pending' AND NOT is_question(kind) AND coalesce({STATUS} = 'pending', false)"
# Those who approved before the one who completed it. Written as its index is.
_SHARED_DECISION = "cardinality(approved_by) > CASE WHEN status = 'approved' THEN 1 ELSE 0 END"
# A caller sees those of threads that they own or have been granted, those they decided, and those they may decide.
_VISIBLE = f"""
    {IN_TENANT} AND NOT inherited AND (
        %(user_id)s IN (owner_id, decided_by) OR %(user_id)s = ANY (approved_by || voters)
        OR graph_id = ANY (%(reviewed)s) AND {_TO_REVIEW}
        OR (SELECT true FROM grants WHERE user_id = %(user_id)s AND thread_id IN (
            approvals.thread_id, (SELECT ancestors[1] FROM threads WHERE thread_id = approvals.thread_id)
        ) LIMIT 1)
    )
"""
_LISTED = ListedColumns(_SMALL, (), _LARGE, f"approvals WHERE approval_id = %(row_approval_id)s AND {_VISIBLE}")
_OF_THREAD = "(thread_id = %(thread_id)s OR deleted_thread_id = %(thread_id)s)"


class InboxFilter(StrictRequest):
    status: Status | None = None
    kind: Kind | None = None
    graph_id: Name | None = None
    thread_id: Name | None = None
    requested_by: Name | None = None
    before: datetime | None = None
    limit: Limit = 100
    offset: Offset = 0


class Inbox:
    def __init__(self, db: Database, policy: Policy) -> None:
        self._db, self._policy = db, policy

    async def show(self, caller: Caller, approval_id: str) -> Row | None:
        row = await self._db.fetch_one(
            f"SELECT {_SHOWN} FROM approvals WHERE approval_id = %(approval_id)s AND {_VISIBLE} AND {_passing(caller)}",
            self._viewer(caller) | {"approval_id": approval_id},
        )
        return row and approval_json(row)

    async def as_decided(self, approval_id: str) -> Row | None:
        """Reads an approval for its decider, with no check. It waits out an outage: a 503 would deny the decision."""
        query = f"SELECT {_SHOWN} FROM approvals WHERE approval_id = %(id)s"
        row = await until_available(lambda: self._db.fetch_one(query, {"id": approval_id}))
        return row and approval_json(row)

    async def search(self, caller: Caller, wanted: InboxFilter) -> Listing:
        """Rows for `approval_json`: one more than `limit`, if there are more."""
        exact = wanted.model_dump(exclude_none=True, include={"kind", "graph_id", "requested_by"})
        filters = ["NOT inherited", _passing(caller), *(f"{column} = %({column})s" for column in exact)]
        if wanted.status:
            filters.append(f"{STATUS} = %(status)s")
        # With a constant, the planner would rewrite the comparison, which then no longer matches the indexes.
        clause = f"{unestimated(filters)} AND is_question(kind) = {unseen('questions', 'boolean')}"
        if wanted.before:
            clause += " AND created_at < %(before)s"
        found = f"{_OF_THREAD} AND {clause}" if wanted.thread_id else _among_newest(clause)
        return await read_listing(
            self._db,
            _LISTED,
            f"""
            SELECT * FROM approvals WHERE {found} AND {_VISIBLE}
            ORDER BY created_at DESC, approval_id LIMIT %(limit)s + 1 OFFSET %(offset)s
            """,
            wanted.model_dump()
            | self._viewer(caller)
            | {"questions": wanted.kind == "question", "end": wanted.offset + wanted.limit + 1}
            | {"stored": _stored_as(wanted.status)},
        )

    def _viewer(self, caller: Caller) -> dict[str, Any]:
        reviewed = self._policy.reviewed_by(caller) if Permission.APPROVE in caller.permissions else []
        return caller.key() | {"reviewed": reviewed} | condition(caller, "threads")[1]


def _passing(caller: Caller) -> str:
    """Build the SQL condition that hides an approval if the project's handlers hide its thread."""
    if not caller.filters:
        return "true"
    allowed, _ = condition(caller, "threads", THREAD_METADATA)
    return f"EXISTS (SELECT FROM threads WHERE threads.thread_id = approvals.thread_id AND {allowed})"


def approval_json(row: Row) -> Row:
    row = row | {"votes": b"[%s]" % (row["votes"] or b"")}  # stored without brackets, so that SQL can append to them
    return row | {name: raw(row[name]) for name in _LARGE}


def _stored_as(status: Status | None) -> list[str]:
    return ["pending", status] if status == "expired" else [status] if status else list(get_args(Status))


def _among_newest(clause: str) -> str:
    """A page from each range of an index that can hold approvals for the caller."""

    def newest(reason: str) -> str:
        return f"(SELECT approval_id FROM approvals WHERE {reason} AND {clause} ORDER BY created_at DESC {FIRST_ROWS})"

    ours, stored, reviewed = f"tenant_id = {TENANT}", unseen("stored", "text[]"), unseen("reviewed", "text[]")
    return f"""approval_id = ANY (ARRAY(
        SELECT approval_id FROM unnest({stored}) AS stored, LATERAL (
            {newest(f"{ours} AND owner_id = {USER} AND status = stored")}
            UNION ALL {newest(f"{ours} AND decided_by = {USER} AND status = stored")}
        ) AS own
        UNION ALL SELECT approval_id FROM unnest({reviewed}) AS reviewed,
            LATERAL {newest(f"{ours} AND graph_id = reviewed AND {_TO_REVIEW}")} AS to_review
        WHERE 'pending' = coalesce({unseen("status")}, 'pending') AND NOT {unseen("questions", "boolean")}
        UNION ALL {newest(f"thread_id = ANY (ARRAY({_SHARED}))")}
        UNION ALL {newest(f"{ours} AND {_SHARED_DECISION} AND {USER} = ANY (approved_by)")}
    ))"""
