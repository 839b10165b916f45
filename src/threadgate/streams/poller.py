"""Lets many tasks wait for rows to change, at the cost of one query for all of them."""

import asyncio
import time
from contextlib import suppress

import orjson

from threadgate.db.pool import Database
from threadgate.errors import Unavailable
from threadgate.waiting import PollingPace, Signal, detached


class Poller:
    """Polls only while someone waits.

    `has_changed` is an SQL condition on `key ->> 0`, the id that a task waits on, and `key ->> 1`, the version of it
    that the task has seen.
    """

    def __init__(self, db: Database, has_changed: str, longest_pause_seconds: float) -> None:
        self._db = db
        self._query = (
            f"SELECT key ->> 0 AS row_id FROM jsonb_array_elements(%(wanted)s::jsonb) AS key WHERE {has_changed}"
        )
        self._pace = PollingPace(longest_pause_seconds)
        self._waiting: dict[str, dict[Signal, int | str]] = {}
        self._task: asyncio.Task[None] | None = None

    async def wait(self, row_id: str, seen: int | str, timeout: float) -> bool:
        """Returns True when `row_id` may have changed since `seen`, and False after `timeout` seconds."""
        signal = Signal()
        waiting = self._waiting.setdefault(row_id, {})
        waiting[signal] = seen
        if self._task is None or self._task.done():
            self._task = detached(self._poll_while_needed())
        try:
            return await signal.wait(timeout)
        finally:
            del waiting[signal]
            if not waiting:
                del self._waiting[row_id]

    def wake(self, row_id: str | None = None) -> None:
        """Wakes the tasks that wait on `row_id`, or all tasks, ahead of the next poll."""
        for waiting in self._waiting.values() if row_id is None else [self._waiting.get(row_id, {})]:
            for signal in waiting:
                signal.fire()

    def expect_changes(self) -> None:
        """Makes the next polls come sooner."""
        self._pace.saw_news()

    async def _poll_while_needed(self) -> None:
        started_at = time.monotonic()
        while True:
            await asyncio.sleep(self._pace.pause_after(started_at))
            started_at = time.monotonic()
            wanted = {(row_id, seen) for row_id, waiting in self._waiting.items() for seen in waiting.values()}
            if not wanted:
                return
            with suppress(Unavailable):
                for row in await self._db.fetch(self._query, {"wanted": orjson.dumps(list(wanted)).decode()}):
                    self.wake(row["row_id"])
