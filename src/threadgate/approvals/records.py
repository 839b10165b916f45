"""What is stored about a stopped thread: an approval for each of its gates, and the pause that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from threadgate.auth.caller import Caller
from threadgate.db.changes import GateSource
from threadgate.db.pool import Database, Row
from threadgate.project.invocation import GraphRequest

Kind = Literal["interrupt", "breakpoint", "retry", "question"]
Status = Literal["pending", "approved", "rejected", "answered", "superseded", "expired"]

STATUS = "approval_status(status, expires_at)"
# Written so that no index which starts with the tenant can serve the lookup.
IN_TENANT = "tenant_id || '' = %(tenant_id)s"
_COLUMNS = f"""
    approval_id::text, thread_id, graph_id, assistant_id::text, kind, node,
    checkpoint_id, interrupt_id, value, response_schema, source, {STATUS} AS status, open, requested_by, approved_by,
    run_id::text, refused_calls, decision_value
"""


@dataclass(frozen=True, slots=True)
class ApprovalRecord:
    """A stored approval, as the rules read it. Clients get the `Approval` of models.py."""

    approval_id: str | None
    thread_id: str
    graph_id: str
    assistant_id: str
    kind: Kind
    node: str
    checkpoint_id: str
    interrupt_id: str
    value: Any
    response_schema: Any
    source: GateSource | None
    status: str
    # The thread still stands at this gate: no run has used the decision up, or moved the thread elsewhere.
    open: bool
    requested_by: str
    approved_by: list[str]
    run_id: str | None
    # The positions of the tool calls that someone has refused, and the latest answer.
    refused_calls: Sequence[int] = ()
    decision_value: Any = None

    @property
    def is_pending(self) -> bool:
        return self.open and self.status == "pending"

    @property
    def is_question(self) -> bool:
        return self.kind == "question"

    @property
    def is_retry(self) -> bool:
        return self.kind == "retry"

    @property
    def is_asked_by_node(self) -> bool:
        return self.kind in ("interrupt", "question")

    @property
    def holds_whole_thread(self) -> bool:
        """Whether no task may go on until this is decided, because it does not say which tasks it holds back."""
        return not self.is_asked_by_node and (self.source is None or self.source.by_edit)


@dataclass(frozen=True, slots=True)
class Pause:
    """The request that a stopped thread goes on with."""

    request: GraphRequest
    checkpoint_id: str
    # Someone's decision rests on this config, so an answer to a question cannot change it. The column is `sealed`.
    pins_config: bool
    # Inside approved work: the right to go on, which this thread and its copies can spend once between them.
    ticket_id: str | None
    # After a state edit: the node of each gate that the edit replaced, by interrupt id.
    edit: dict[str, str] | None


def _approval(row: Row) -> ApprovalRecord:
    decoded: Row = {
        name: row[name] and orjson.loads(row[name]) for name in ("value", "response_schema", "decision_value")
    }
    if source := row["source"]:
        decoded["source"] = GateSource(**{name: source[name] for name in GateSource.__slots__ if name in source})
    return ApprovalRecord(**row | decoded)


class Approvals:
    """Reads stored approvals and pauses. It checks no access."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def of_thread(self, thread_id: str, checkpoint_id: str | None = None) -> list[ApprovalRecord]:
        """The open ones, and all that were ever made at `checkpoint_id`, oldest first."""
        rows = await self._db.fetch(
            f"""
            SELECT {_COLUMNS} FROM approvals
            WHERE thread_id = %(thread_id)s AND (open OR checkpoint_id = %(checkpoint_id)s) ORDER BY created_at
            """,
            {"thread_id": thread_id, "checkpoint_id": checkpoint_id},
        )
        return [_approval(row) for row in rows]

    async def pause_of(self, thread_id: str) -> Pause | None:
        row = await self._db.fetch_one(
            "SELECT graph_id, assistant_id::text, request, checkpoint_id, sealed, ticket_id::text, edit"
            " FROM pauses WHERE thread_id = %(thread_id)s",
            {"thread_id": thread_id},
        )
        if row is None:
            return None
        request = GraphRequest.from_json(orjson.loads(row["request"]), row["graph_id"], row["assistant_id"])
        return Pause(request, row["checkpoint_id"], row["sealed"], row["ticket_id"], row["edit"])

    async def graphs_up_from(self, thread_id: str) -> list[str]:
        """The graphs of this thread and of its ancestors."""
        rows = await self._db.fetch(
            "SELECT graph_id FROM threads"
            " WHERE thread_id = ANY ((SELECT ancestors || thread_id FROM threads WHERE thread_id = %(id)s)::text[])",
            {"id": thread_id},
        )
        return [row["graph_id"] for row in rows]

    async def valid_approvers(self, approval: ApprovalRecord, *, needs_grant: bool) -> list[str]:
        """Returns the users in `approved_by` whose vote still counts."""
        row = await self._db.fetch_one(
            "SELECT valid_approvers(approvals, %(grant)s) AS names FROM approvals WHERE approval_id = %(id)s",
            {"id": approval.approval_id, "grant": needs_grant},
        )
        return row["names"] if row else []

    async def ever_asked(self, thread_id: str, interrupt_ids: list[str]) -> set[str]:
        rows = await self._db.fetch(
            "SELECT interrupt_id FROM approvals WHERE thread_id = %(thread_id)s AND interrupt_id = ANY (%(ids)s)",
            {"thread_id": thread_id, "ids": interrupt_ids},
        )
        return {row["interrupt_id"] for row in rows}

    async def unanswered_by(self, caller: Caller, approval: ApprovalRecord) -> list[Any] | None:
        """What the thread asked before this approval and since the caller last decided something on it.

        None if that cannot be known, because the thread has the id of one that was deleted with its approvals.
        """
        (row,) = await self._db.fetch(
            """
            SELECT EXISTS (
                SELECT FROM audit WHERE tenant_id = %(tenant_id)s AND thread_id = %(thread_id)s AND action <> 'denied'
                    AND created_at < (SELECT created_at FROM threads WHERE thread_id = %(thread_id)s)
            ) AS is_reused, ARRAY(
                SELECT value FROM approvals
                WHERE thread_id = %(thread_id)s AND approval_id <> %(approval_id)s AND NOT is_question(kind)
                    AND NOT inherited AND decided_by IS DISTINCT FROM %(user_id)s AND created_at >= (
                        SELECT coalesce(max(created_at), '-infinity') FROM approvals
                        WHERE thread_id = %(thread_id)s AND decided_by = %(user_id)s
                    )
            ) AS asked
            """,
            caller.key() | {"thread_id": approval.thread_id, "approval_id": approval.approval_id},
        )
        return None if row["is_reused"] else list(map(orjson.loads, row["asked"]))

    async def find(self, caller: Caller, approval_id: str) -> ApprovalRecord | None:
        """Find an approval in the caller's tenant. AccessControl must still check their relation to its thread."""
        row = await self._db.fetch_one(
            f"SELECT {_COLUMNS} FROM approvals WHERE approval_id = %(approval_id)s AND {IN_TENANT}"
            " AND deleted_thread_id IS NULL",
            caller.key() | {"approval_id": approval_id},
        )
        return _approval(row) if row else None
