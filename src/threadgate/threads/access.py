"""The only place that builds a ThreadAccess. Whatever reads or changes a thread for a caller asks for one."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from threadgate.auth.caller import THREAD_PERMISSIONS, Caller, Permission
from threadgate.auth.claims import is_identifier
from threadgate.auth.filters import thread_passes
from threadgate.db.batch import Batcher, in_order
from threadgate.db.pool import Database, Row
from threadgate.errors import InvalidRequest, NotAllowed, ThreadNotFound
from threadgate.fields import canonical_uuid
from threadgate.logs import current_ids
from threadgate.project.policy import Policy

_NOT_A_UUID = (
    "thread_id must be a UUID. For one thread per order, ticket or other id of your own,"
    " use PUT /tasks/{business_type}/{task_id}."
)


def new_thread_id(requested: str | None) -> str:
    thread_id = str(uuid.uuid4()) if requested is None else canonical_uuid(requested)
    if thread_id is None:
        raise InvalidRequest(_NOT_A_UUID)
    current_ids().thread_id = thread_id
    return thread_id


@dataclass(frozen=True, slots=True)
class ThreadAccess:
    """Proof that the caller is related to the thread, with the thread as it was at that moment."""

    caller: Caller
    thread_id: str
    owner_id: str
    # What the relation allows. The token must allow it too.
    allowed: frozenset[Permission]
    exists: bool = True
    graph_id: str | None = None
    labelled_graph_id: str | None = None
    status: str = "idle"
    busy: bool = False
    temporary: bool = False
    stamp: str | None = None
    parent_id: str | None = None
    # The caller is related to the thread only through an approval.
    by_review: bool = False
    # The thread's metadata, without the keys that runs add.
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def is_owner(self) -> bool:
        return self.caller.user_id == self.owner_id

    def may(self, permission: Permission) -> bool:
        return permission in self.allowed and permission in self.caller.permissions

    def require(self, *any_of: Permission) -> None:
        self.caller.require(*any_of)
        if not any(map(self.may, any_of)):
            raise NotAllowed(f"This thread is not shared with you for {' or '.join(any_of)}.")

    def require_owner(self) -> None:
        if not self.is_owner:
            raise NotAllowed("Only the thread's owner can do this.")

    def require_independence(self) -> None:
        """Refuses a child thread, because its parent trusts whatever the child ends up holding."""
        if self.parent_id:
            raise NotAllowed("A child thread is run by its parent. You can decide its approvals and cancel its runs.")

    def key(self) -> dict[str, Any]:
        """Returns the SQL parameters that name the thread, with its owner: after a deletion the id may be another's."""
        return {"thread_id": self.thread_id, "tenant_id": self.caller.tenant_id, "owner_id": self.owner_id}


class AccessControl:
    def __init__(self, db: Database, policy: Policy) -> None:
        self._db, self._policy = db, policy
        self._lookups: Batcher[tuple[str, str, str], Row | None] = Batcher(self._look_up)

    async def open(
        self, caller: Caller, thread_id: str, *any_of: Permission, run_id: str | None = None
    ) -> ThreadAccess:
        """Returns access with one of these permissions, or raises.

        With `run_id`, the reviewer whose decision started that run gets READ for good, so show nothing but that run.
        """
        caller.require(*any_of)
        access = await self.find(caller, thread_id, run_id=run_id, erasing=Permission.ADMIN in any_of)
        if access is None:
            raise ThreadNotFound
        access.require(*any_of)
        return access

    async def find(
        self,
        caller: Caller,
        thread_id: str,
        *,
        run_id: str | None = None,
        interrupt_ids: Collection[str] = (),
        erasing: bool = False,
    ) -> ThreadAccess | None:
        """Returns the caller's access with no permission checked yet, or None if they are unrelated to the thread.

        `interrupt_ids` are the interrupts that the request decides.
        """
        canonical = canonical_uuid(thread_id)
        row = None
        if canonical or is_identifier(thread_id):  # an adopted thread keeps whatever id it had
            key = canonical or thread_id, caller.tenant_id, caller.user_id
            row = await self._lookups.submit(key)
        if row and caller.filters and not await self.passes_filters(caller, row["thread_id"]):
            row = None
        if row and (run_id or not row["discarded"]):
            allowed = await self._relation(caller, row, run_id, interrupt_ids)
            if erasing and Permission.ADMIN in caller.permissions:
                allowed = (allowed or frozenset()) | {Permission.ADMIN}
            if allowed is not None:
                return ThreadAccess(
                    caller,
                    row["thread_id"],
                    row["user_id"],
                    allowed,
                    graph_id=row["graph_id"],
                    labelled_graph_id=row["labelled_graph_id"],
                    status=row["status"],
                    busy=row["open_runs"] > 0,
                    temporary=row["temporary"],
                    stamp=row["stamp"],
                    parent_id=row["parent_id"],
                    by_review=row["user_id"] != caller.user_id and row["granted"] is None,
                    labels=row["labels"] or {},
                )
        if canonical is None:
            raise InvalidRequest(_NOT_A_UUID)
        return None

    async def passes_filters(self, caller: Caller, thread_id: str) -> bool:
        """Whether the filters that a project's handlers have given for this request let the thread through."""
        return "threads" not in caller.filters or await thread_passes(self._db, caller, thread_id)

    async def is_related(self, access: ThreadAccess, user_id: str) -> bool:
        """Whether another user of the tenant owns this thread, or has a grant to it."""
        row = await self._lookups.submit((access.thread_id, access.caller.tenant_id, user_id))
        return row is not None and (row["user_id"] == user_id or row["granted"] is not None)

    def to_create(self, caller: Caller, thread_id: str | None, *, temporary: bool = False) -> ThreadAccess:
        """Returns access to a thread that does not exist yet. The statement that uses it must create it, or refuse."""
        caller.require(Permission.RUN)
        return ThreadAccess(
            caller, new_thread_id(thread_id), caller.user_id, THREAD_PERMISSIONS, exists=False, temporary=temporary
        )

    async def _relation(
        self, caller: Caller, thread: Row, run_id: str | None, interrupt_ids: Collection[str]
    ) -> frozenset[Permission] | None:
        if thread["user_id"] == caller.user_id:
            return THREAD_PERMISSIONS
        if thread["granted"] is not None:
            return frozenset(map(Permission, thread["granted"]))
        if not (graphs := self._policy.reviewed_by(caller)):
            return None
        (review,) = await self._db.fetch(
            """
            SELECT bool_or(approval_status(status, expires_at) = 'pending'
                           OR decided_by = %(user_id)s AND run_id::text = %(run_id)s) AS may_read,
                   bool_or(interrupt_id = ANY (%(interrupt_ids)s)) AS named_one
            FROM approvals
            WHERE thread_id = %(thread_id)s AND NOT inherited AND graph_id = ANY (%(graphs)s) AND NOT is_question(kind)
            """,
            {
                "thread_id": thread["thread_id"],
                "user_id": caller.user_id,
                "run_id": run_id,
                "graphs": graphs,
                "interrupt_ids": list(interrupt_ids),
            },
        )
        if review["may_read"]:
            return frozenset({Permission.READ})
        return frozenset() if review["named_one"] else None  # enough to be told that it is closed

    async def _look_up(self, wanted: Sequence[tuple[str, str, str]]) -> list[Row | None]:
        rows = await self._db.fetch(
            """
            SELECT wanted.number, thread.*
            FROM jsonb_array_elements(%(wanted)s::jsonb) WITH ORDINALITY AS wanted (key, number), LATERAL (
                SELECT thread_id, user_id, graph_id, status, open_runs, temporary, discard_at IS NOT NULL AS discarded,
                    stamp, parent_id, nullif(metadata - '{graph_id,assistant_id}'::text[], '{}') AS labels,
                    CASE WHEN graph_id IS NULL THEN metadata ->> 'graph_id' END AS labelled_graph_id,
                    CASE WHEN user_id <> key ->> 2 THEN (
                        SELECT permissions FROM grants  -- a child thread is shared as its root is
                        WHERE thread_id IN (key ->> 0, ancestors[1]) AND grants.user_id = key ->> 2
                        ORDER BY thread_id <> key ->> 0 LIMIT 1
                    ) END AS granted
                FROM threads WHERE thread_id = key ->> 0
                  AND tenant_id || '' = key ->> 1  -- written so that only the primary key can serve the lookup
                LIMIT 1
            ) AS thread
            """,
            {"wanted": orjson.dumps(wanted).decode()},
        )
        return in_order(rows, len(wanted))
