"""Approval records: one for each time that a thread stops at a gate."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import orjson

from threadgate.auth.caller import Caller, Permission
from threadgate.db.pool import Database, Row, wait_out_outages
from threadgate.encoding import raw
from threadgate.fields import Limit, Name, Offset, RequestModel
from threadgate.policy import Policy

Kind = Literal["interrupt", "breakpoint", "retry", "question"]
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
    status: Literal["pending", "approved", "rejected", "answered", "superseded", "expired"] | None = None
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

    async def find(self, caller: Caller, approval_id: str) -> Approval | None:
        """Within the caller's tenant. Whether they are related to its thread is for AccessControl to say."""
        row = await self._db.fetch_one(
            f"SELECT {_HELD} FROM approvals WHERE approval_id = %(approval_id)s AND tenant_id || '' = %(tenant_id)s",
            caller.key() | {"approval_id": approval_id},
        )
        return _approval(row) if row else None

    async def show(self, caller: Caller, approval_id: str) -> Row | None:
        rows = await self._visible(caller, "AND approval_id = %(approval_id)s", {"approval_id": approval_id}, 1, 0)
        return rows[0] if rows else None

    async def as_decided(self, approval_id: str) -> Row | None:
        """For whoever has just decided it. It waits out an outage, since a 503 would deny the decision."""
        wait_out_outages()
        row = await self._db.fetch_one(
            f"SELECT {_SHOWN} FROM approvals WHERE approval_id = %(id)s", {"id": approval_id}
        )
        return row and _shown(row)

    async def inbox(self, caller: Caller, wanted: InboxFilter) -> list[Row]:
        exact = wanted.model_dump(exclude_none=True, include={"kind", "graph_id", "thread_id", "requested_by"})
        conditions = [f"{column} = %({column})s" for column in exact]
        if wanted.kind is None:
            conditions.append("kind <> 'question'")
        if wanted.status == "pending":
            conditions.append("status = 'pending'")  # lets the partial indexes serve
        if wanted.status:
            conditions.append(f"{_STATUS} = %(status)s")
        if wanted.before:
            conditions.append("created_at < %(before)s")
        clause = "".join(f" AND {condition}" for condition in conditions)
        return await self._visible(caller, clause, wanted.model_dump(), wanted.limit + 1, wanted.offset)

    async def _visible(self, caller: Caller, clause: str, params: dict[str, Any], limit: int, offset: int) -> list[Row]:
        """Those of threads that the caller owns or has been granted, those they decided, and those they may decide."""
        granted = "SELECT thread_id FROM grants WHERE tenant_id = %(tenant_id)s AND user_id = %(user_id)s"
        reasons = ["owner_id = %(user_id)s", "decided_by = %(user_id)s", f"thread_id = ANY (ARRAY({granted}))"]
        reviewed = self._policy.reviewed_by(caller) if Permission.APPROVE in caller.permissions else []
        for number, graph_id in enumerate(reviewed):
            reasons.append(f"graph_id = %(graph_{number})s AND status = 'pending' AND {_STATUS} = 'pending'")
            reasons[-1] += " AND kind <> 'question'"
            params = params | {f"graph_{number}": graph_id}
        newest = " UNION ALL ".join(
            f"(SELECT approval_id FROM approvals WHERE tenant_id = %(tenant_id)s AND {reason} {clause}"
            " AND NOT inherited"
            " ORDER BY created_at DESC LIMIT %(end)s)"
            for reason in reasons
        )
        rows = await self._db.fetch(
            f"""
            SELECT {_SHOWN} FROM approvals WHERE approval_id = ANY (ARRAY({newest}))
            ORDER BY created_at DESC, approval_id LIMIT %(limit)s OFFSET %(offset)s
            """,
            params | caller.key() | {"limit": limit, "offset": offset, "end": limit + offset},
        )
        return [_shown(row) for row in rows]
