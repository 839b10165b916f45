"""The right to write to one thread, and the group commit that proves it with every write."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from threadgate.db.batch import Batcher
from threadgate.db.packing import Packed, pack
from threadgate.db.pool import Database, wait_out_outages


class LeaseLost(Exception):
    """Another writer has the thread now, or it was deleted."""


class Changes(Packed):
    """What one lease will write in one statement: the keys of `commit_changes`."""

    __slots__ = ("after_commit", "tables")

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.tables: dict[str, dict[Hashable, Sequence[Any]]] = {}
        self.after_commit: list[Callable[[], None]] = []

    def put(self, table: str, key: Hashable, row: Sequence[Any]) -> None:
        self.tables.setdefault(table, {})[key] = row


class ThreadWriter:
    """Collects changes in memory. They reach the database in order, on `flush` or soon after `flush_within`."""

    def __init__(self, committer: "Committer", thread_id: str, fence: int, run_id: str | None = None) -> None:
        self.thread_id, self.fence, self.run_id = thread_id, fence, run_id
        self.lost = False
        self.failure: Exception | None = None
        self.cancel_action: str | None = None
        self.others_wait = False
        # Called when the lease is lost, a commit fails, or the run turns out to be cancelled.
        self.on_trouble: Callable[[], None] = lambda: None
        self.before_flush: list[Callable[[], None]] = []
        self._committer = committer
        self._changes: Changes | None = None
        self._newest: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_delay = 0.0

    @property
    def changes(self) -> Changes:
        if self._changes is None:
            self._changes = Changes(thread_id=self.thread_id, fence=self.fence, run_id=self.run_id)
        return self._changes

    def outside_its_run(self) -> "ThreadWriter":
        """The same right, for rows that a rollback of the run must leave."""
        return ThreadWriter(self._committer, self.thread_id, self.fence)

    def flush_within(self, seconds: float) -> None:
        if self._timer:
            if self._timer_delay <= seconds:
                return
            self._timer.cancel()
        self._timer, self._timer_delay = asyncio.get_running_loop().call_later(seconds, self.flush), seconds

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def flush(self) -> None:
        self.cancel_timer()
        for contribute in self.before_flush:
            contribute()
        changes, self._changes = self._changes, None
        if changes is not None and not self.lost:
            changes.fields.update({table: list(rows.values()) for table, rows in changes.tables.items()})
            self._newest = self._committer.submit((self, changes), changes.size)

    async def commit(self, **fields: Any) -> None:
        """Wait until everything so far, and `fields`, is durable."""
        if fields:
            self.changes.fields.update(fields)
        self.flush()
        if self._newest and not self._newest.done():
            await asyncio.shield(self._newest)
        self.check()

    async def recover(self) -> None:
        """Drop what was built on a failed commit, so that the run can still record its ending."""
        self.flush()
        if self._newest:
            await asyncio.shield(self._newest)
        self.failure = None

    def check(self) -> None:
        if self.lost:
            raise LeaseLost
        if self.failure:
            raise self.failure

    def lose(self) -> None:
        self.lost = True
        self.on_trouble()

    def close(self) -> None:
        """Nodes that outlive their run write nothing more."""
        self.lost, self.on_trouble, self._changes = True, lambda: None, None
        self.before_flush.clear()
        self.flush()


class Committer(Batcher[tuple[ThreadWriter, Changes], None]):
    def __init__(self, db: Database) -> None:
        super().__init__(self._commit)
        self._db = db

    async def _commit(self, batch: Sequence[tuple[ThreadWriter, Changes]]) -> list[None]:
        wait_out_outages()
        # Changes that follow a failed commit would leave a hole in the history.
        live = [(lease, changes) for lease, changes in batch if not (lease.lost or lease.failure)]
        if not live:
            return [None] * len(batch)
        try:
            rows = await self._db.fetch(
                "SELECT * FROM commit_changes(%(batch)s::jsonb, %(payload)b)", pack([changes for _, changes in live])
            )
        except Exception as error:
            if len(batch) > 1:
                raise  # the batcher now sends each by itself
            rows = []
            batch[0][0].failure = error
            batch[0][0].on_trouble()
        for row in rows:
            lease, changes = live[row["number"] - 1]
            if not row["held"]:
                lease.lose()
                continue
            lease.others_wait = row["others_wait"]
            for callback in changes.after_commit:
                callback()
            if row["cancel_action"] != lease.cancel_action:
                lease.cancel_action = row["cancel_action"]
                lease.on_trouble()
        return [None] * len(batch)
