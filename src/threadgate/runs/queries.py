"""Reading and cancelling runs."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from threadgate.auth.caller import Caller
from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Database, Row
from threadgate.encoding import raw
from threadgate.errors import RunNotFound, ThreadBusy, ThreadOnHold
from threadgate.observability import audit
from threadgate.runs.models import CancelAction, RunList
from threadgate.threads.access import ThreadAccess

_SMALL = "run_id::text, thread_id, assistant_id::text, status, strategy, error, created_at, updated_at"
_COLUMNS = f"{_SMALL}, metadata, kwargs"
_LISTED = ListedColumns(_SMALL, ("metadata",), ("kwargs",), "runs WHERE run_id = %(row_run_id)s")
_STILL_OPEN = (
    "SELECT run_id::text FROM runs WHERE run_id = ANY (%(run_ids)s::uuid[]) AND status IN ('pending', 'running')"
)
# Long enough for another replica to take over the run of a dead one, and end it.
_CANCEL_WAIT_SECONDS = 30


def run_json(row: Row, select: Sequence[str] | None = None) -> dict[str, Any]:
    run = {name: value for name, value in row.items() if name != "strategy"}
    run |= {"kwargs": raw(row["kwargs"]), "multitask_strategy": row["strategy"]}
    return {name: run.get(name) for name in select} if select else run


class Runs:
    """Reads, cancels and deletes the stored runs of a thread."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def get(self, access: ThreadAccess, run_id: str) -> Row:
        row = await self._db.fetch_one(
            f"SELECT {_COLUMNS} FROM runs WHERE run_id = %(run_id)s AND thread_id || '' = %(thread_id)s",
            access.key() | {"run_id": run_id},
        )
        if row is None:
            raise RunNotFound
        return row

    async def thread_of(self, caller: Caller, run_id: str) -> str | None:
        row = await self._db.fetch_one(
            "SELECT thread_id FROM runs WHERE run_id = %(run_id)s AND tenant_id || '' = %(tenant_id)s",
            caller.key() | {"run_id": run_id},
        )
        return row["thread_id"] if row else None

    async def of_thread(self, access: ThreadAccess, wanted: RunList) -> Listing:
        return await read_listing(
            self._db,
            _LISTED,
            f"""
            SELECT * FROM runs WHERE thread_id = %(thread_id)s
                {"AND status = %(status)s" if wanted.status else ""}
            ORDER BY created_at DESC LIMIT %(limit)s OFFSET %(offset)s
            """,
            access.key() | wanted.model_dump(),
            wanted.select,
        )

    async def outcome(self, access: ThreadAccess, run_id: str) -> Row | None:
        """A finished run, with the thread's stored values if they are still the ones that it left."""
        return await self._db.fetch_one(
            """
            SELECT runs.status, runs.error, checkpoint_id, last_run_id = run_id OR checkpoint_id IS NULL AS is_newest,
                runs.graph_id, whole_json(thread_id, state_values) AS state_values, interrupts,
                CASE WHEN checkpoint_id IS NOT NULL THEN private_keys ELSE (
                    -- It left the thread as it was, so the values are those of an earlier run.
                    SELECT private_keys FROM runs AS earlier
                    WHERE earlier.thread_id = runs.thread_id AND earlier.checkpoint_id IS NOT NULL
                    ORDER BY created_at DESC LIMIT 1
                ) END AS private_keys
            FROM runs JOIN threads USING (thread_id) WHERE run_id = %(run_id)s AND thread_id = %(thread_id)s
            """,
            access.key() | {"run_id": run_id},
        )

    async def cancel(self, access: ThreadAccess, run_ids: list[str], action: CancelAction) -> list[str]:
        """Asks these runs to stop, and returns the ids of those that had not ended. The caller checks `thread:run`."""
        rows = await self._db.fetch(
            "SELECT cancel_runs(%(thread_id)s, %(run_ids)s::uuid[], %(action)s)::text AS run_id",
            access.key() | {"run_ids": run_ids, "action": action},
        )
        return [row["run_id"] for row in rows]

    async def until_ended(self, cancelled: list[str]) -> None:
        deadline = time.monotonic() + _CANCEL_WAIT_SECONDS
        while cancelled := [row["run_id"] for row in await self._db.fetch(_STILL_OPEN, {"run_ids": cancelled})]:
            if time.monotonic() > deadline:
                raise ThreadBusy(f"The runs are cancelled, but {len(cancelled)} of them have not stopped yet.")
            await asyncio.sleep(0.1)

    async def delete(self, access: ThreadAccess, run_id: str) -> None:
        access.require_independence()
        (row,) = await self._db.fetch(
            "SELECT held, CASE WHEN NOT held THEN delete_run(%(thread_id)s, %(run_id)s, %(audit)s::jsonb) END"
            " AS deleted FROM is_held(%(thread_id)s) AS held",
            access.key() | {"run_id": run_id, "audit": audit.entries("run_deleted")},
        )
        if not row["deleted"]:
            await self.get(access, run_id)
            raise ThreadOnHold() if row["held"] else ThreadBusy("The run has started. Cancel it first.")

    async def unfinished(
        self, caller: Caller, statuses: Sequence[str], thread_id: str | None, run_ids: list[str] | None
    ) -> dict[str, list[str]]:
        """By thread: the runs on one thread, or else those that the caller started anywhere. `run_ids` narrows both."""
        rows = await self._db.fetch(
            f"""
            SELECT thread_id, array_agg(run_id::text) AS run_ids FROM runs
            WHERE tenant_id = %(tenant_id)s AND (status = 'pending' OR status = 'running')
              AND status = ANY (%(statuses)s) {"" if run_ids is None else "AND run_id = ANY (%(run_ids)s::uuid[])"}
              AND {"thread_id = %(thread_id)s" if thread_id else "user_id = %(user_id)s"}
            GROUP BY thread_id
            """,
            caller.key() | {"statuses": statuses, "thread_id": thread_id, "run_ids": run_ids},
        )
        return {row["thread_id"]: row["run_ids"] for row in rows}
