"""The right to write to one thread, and the group commit that proves it with every write."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from threadgate.db.batch import Batcher
from threadgate.db.changes import Changes
from threadgate.db.packing import Packed, as_parameters, pack
from threadgate.db.pool import Database, Row, until_available
from threadgate.waiting import Signal


class FenceLost(Exception):
    """Another writer has the thread now, or it was deleted."""


class ThreadWriter:
    """Collects changes in memory. They reach the database in order, on `flush` or soon after `flush_within`."""

    def __init__(self, committer: Committer, thread_id: str, fence: int, run_id: str | None = None) -> None:
        self.thread_id, self.fence, self.run_id = thread_id, fence, run_id
        self.lost = False
        self.failure: Exception | None = None
        # What the database last said of the run.
        self.cancel_action: str | None = None
        self.begun = self.others_wait = False
        self.revision: str | None = None
        # Fires when the fence is lost, a commit fails, or the run turns out to be cancelled.
        self.trouble = Signal()
        self._committer = committer
        self._changes: Changes | None = None
        self._serials = count()
        self._when_durable: list[Callable[[], None]] = []
        self._newest: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_delay = 0.0

    @property
    def changes(self) -> Changes:
        """What the next flush sends."""
        if self._changes is None:
            self._changes = Changes(self.thread_id, self.fence, self.run_id, next(self._serials))
        return self._changes

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call it once the present `changes` have committed."""
        self._when_durable.append(callback)

    def outside_its_run(self) -> ThreadWriter:
        """The same right, for rows that a rollback of the run must leave."""
        return ThreadWriter(self._committer, self.thread_id, self.fence)

    def probe_within(self, seconds: float) -> None:
        """Send a commit, even an empty one, to learn whether the fence is still ours."""
        self._changes = self.changes
        self.flush_within(seconds)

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
        changes, callbacks = self._changes, self._when_durable
        self._changes, self._when_durable = None, []
        if changes is not None and not self.lost:
            try:
                packed = pack(changes)
            except Exception as error:  # later changes would build on these
                self.note_failure(error)
                return
            self._newest = self._committer.submit(_Commit(self, packed, callbacks), len(packed.payload))

    async def commit(self) -> None:
        """Wait until all changes so far are durable."""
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
            raise FenceLost
        if self.failure:
            raise self.failure

    def note_cancel(self, action: str | None) -> None:
        if action != self.cancel_action:
            self.cancel_action = action
            self.trouble.fire()

    def note_failure(self, error: Exception) -> None:
        self.failure = error
        self.trouble.fire()

    def note_commit(self, answer: Row) -> None:
        self.others_wait, self.begun = answer["others_wait"], answer["has_begun"]
        self.revision = answer["revision"]
        self.note_cancel(answer["cancel_action"])

    def lose(self) -> None:
        self.lost = True
        self.trouble.fire()

    def close(self) -> None:
        """Nodes that outlive their run write nothing more."""
        self.lost = True
        self.flush()


class _Commit(NamedTuple):
    writer: ThreadWriter
    packed: Packed
    callbacks: list[Callable[[], None]]


class Committer(Batcher[_Commit, None]):
    """Sends the changes of all of this process's writers. It waits out a database outage."""

    def __init__(self, db: Database) -> None:
        super().__init__(self._commit)
        self._db = db

    async def _commit(self, batch: Sequence[_Commit]) -> list[None]:
        # Changes that follow a failed commit would leave a hole in the history.
        live = [one for one in batch if not (one.writer.lost or one.writer.failure)]
        if not live:
            return [None] * len(batch)
        query = "SELECT * FROM commit_changes(%(batch)s::jsonb, %(payload)b)"
        parameters = as_parameters([one.packed for one in live])
        try:
            rows = await until_available(lambda: self._db.fetch(query, parameters))
        except Exception as error:
            if len(batch) > 1:
                raise  # the batcher now sends each by itself
            rows = []
            batch[0].writer.note_failure(error)
        for row in rows:
            writer, _, callbacks = live[row["number"] - 1]
            if not row["held"]:
                writer.lose()
                continue
            for callback in callbacks:
                callback()
            writer.note_commit(row)
        return [None] * len(batch)
