"""Approval records: one for each time that a thread stops at a gate."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

import orjson

from threadgate.auth.caller import Caller, Permission
from threadgate.db.pool import Database, Row, wait_out_outages
from threadgate.encoding import raw
from threadgate.fields import Limit, Name, Offset, RequestModel
from threadgate.project.policy import Policy
from threadgate.threads.paging import FIRST_ROWS, TENANT, USER, unestimated, unseen

Kind = Literal["interrupt", "breakpoint", "retry", "question"]
Status = Literal["pending", "approved", "rejected", "answered", "superseded", "expired"]
# Approved work is a whole run, or, for a review of tool calls, only until those calls have their results.
Approved = Literal["work", "tools"] | None

_STATUS = "approval_status(status, expires_at)"
_SHOWN = f"""
    approval_id::text, thread_id, graph_id, assistant_id::text, kind, node, checkpoint_id, interrupt_id, value,
    response_schema, {_STATUS} AS status, requested_by, requested_run_id::text, decided_by, decided_at, decision_value,
    comment, run_id::text, created_at, expires_at
"""
_HELD = f"""
    approval_id::text, thread_id, graph_id, assistant_id::text, kind, node, checkpoint_id, interrupt_id, value,
    response_schema, pinned, carries, {_STATUS} AS status, open, requested_by, run_id::text
"""
_SHARED = f"SELECT unnest(family_of(thread_id)) FROM grants WHERE tenant_id = {TENANT} AND user_id = {USER}"
_TO_REVIEW = f"status = 'pending' AND kind <> 'question' AND coalesce({_STATUS} = 'pending', false)"
# Written so that no index which starts with the tenant can serve the lookup.
_IN_TENANT = "tenant_id || '' = %(tenant_id)s"
# A caller sees those of threads that they own or have been granted, those they decided, and those they may decide.
_VISIBLE = f"""
    {_IN_TENANT} AND NOT inherited AND (
        %(user_id)s IN (owner_id, decided_by) OR graph_id = ANY (%(reviewed)s) AND {_TO_REVIEW}
        OR (SELECT true FROM grants WHERE user_id = %(user_id)s AND thread_id IN (
            approvals.thread_id, (SELECT ancestors[1] FROM threads WHERE thread_id = approvals.thread_id)
        ) LIMIT 1)
    )
"""


@dataclass(frozen=True, slots=True)
class Approval:
    approval_id: str
    thread_id: str
    graph_id: str
    assistant_id: str
    kind: Kind
    node: str
    checkpoint_id: str
    interrupt_id: str
    value: Any
    response_schema: Any
    pinned: Any
    carries: Approved
    status: str
    open: bool
    requested_by: str
    run_id: str | None

    @property
    def is_pending(self) -> bool:
        return self.open and self.status == "pending"

    @property
    def blocks(self) -> bool:
        """LangGraph lets any continuation pass such a gate, so nothing may continue without deciding it."""
        return self.kind in ("breakpoint", "retry")


class InboxFilter(RequestModel):
    status: Status | None = None
    kind: Kind | None = None
    graph_id: Name | None = None
    thread_id: Name | None = None
    requested_by: Name | None = None
    before: datetime | None = None
    limit: Limit = 100
    offset: Offset = 0


def _approval(row: Row) -> Approval:
    decoded = {name: row[name] and orjson.loads(row[name]) for name in ("value", "response_schema", "pinned")}
    return Approval(**row | decoded)


def _shown(row: Row) -> Row:
    return row | {name: raw(row[name]) for name in ("value", "response_schema", "decision_value")}


class Approvals:
    def __init__(self, db: Database, policy: Policy) -> None:
        self._db, self._policy = db, policy

    async def of_thread(self, thread_id: str, checkpoint_id: str | None = None) -> list[Approval]:
        """The open ones, and all that were ever made at `checkpoint_id`."""
        rows = await self._db.fetch(
            f"""
            SELECT {_HELD} FROM approvals
            WHERE thread_id = %(thread_id)s AND (open OR checkpoint_id = %(checkpoint_id)s) ORDER BY created_at
            """,
            {"thread_id": thread_id, "checkpoint_id": checkpoint_id},
        )
        return [_approval(row) for row in rows]

    async def ever_asked(self, thread_id: str, interrupt_ids: list[str]) -> set[str]:
        rows = await self._db.fetch(
            "SELECT interrupt_id FROM approvals WHERE thread_id = %(thread_id)s AND interrupt_id = ANY (%(ids)s)",
            {"thread_id": thread_id, "ids": interrupt_ids},
        )
        return {row["interrupt_id"] for row in rows}

    async def find(self, caller: Caller, approval_id: str) -> Approval | None:
        """Within the caller's tenant. Whether they are related to its thread is for AccessControl to say."""
        row = await self._db.fetch_one(
            f"SELECT {_HELD} FROM approvals WHERE approval_id = %(approval_id)s AND {_IN_TENANT}",
            caller.key() | {"approval_id": approval_id},
        )
        return _approval(row) if row else None

    async def show(self, caller: Caller, approval_id: str) -> Row | None:
        row = await self._db.fetch_one(
            f"SELECT {_SHOWN} FROM approvals WHERE approval_id = %(approval_id)s AND {_VISIBLE}",
            self._viewer(caller) | {"approval_id": approval_id},
        )
        return row and _shown(row)

    async def as_decided(self, approval_id: str) -> Row | None:
        """For whoever has just decided it. It waits out an outage, since a 503 would deny the decision."""
        wait_out_outages()
        row = await self._db.fetch_one(
            f"SELECT {_SHOWN} FROM approvals WHERE approval_id = %(id)s", {"id": approval_id}
        )
        return row and _shown(row)

    async def inbox(self, caller: Caller, wanted: InboxFilter) -> list[Row]:
        """One more than `limit`, if there are more."""
        exact = wanted.model_dump(exclude_none=True, include={"kind", "graph_id", "requested_by"})
        filters = ["NOT inherited", *(f"{column} = %({column})s" for column in exact)]
        if wanted.status:
            filters.append(f"{_STATUS} = %(status)s")
        # With a constant, the planner would rewrite the comparison, which then no longer matches the indexes.
        clause = f"{unestimated(filters)} AND (kind = 'question') = {unseen('questions', 'boolean')}"
        if wanted.before:
            clause += " AND created_at < %(before)s"
        found = f"thread_id = %(thread_id)s AND {clause}" if wanted.thread_id else _among_newest(clause)
        rows = await self._db.fetch(
            f"""
            SELECT {_SHOWN} FROM approvals WHERE {found} AND {_VISIBLE}
            ORDER BY created_at DESC, approval_id LIMIT %(limit)s + 1 OFFSET %(offset)s
            """,
            wanted.model_dump()
            | self._viewer(caller)
            | {"questions": wanted.kind == "question", "end": wanted.offset + wanted.limit + 1}
            | {"stored": _stored_as(wanted.status)},
        )
        return [_shown(row) for row in rows]

    def _viewer(self, caller: Caller) -> dict[str, Any]:
        reviewed = self._policy.reviewed_by(caller) if Permission.APPROVE in caller.permissions else []
        return caller.key() | {"reviewed": reviewed}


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
    ))"""
