"""Follows a run to its end from any replica: from memory while it executes here, otherwise from the event log."""

import time
from collections.abc import AsyncGenerator

import orjson

from threadgate.approvals.settling import result_body
from threadgate.db.pool import until_available
from threadgate.encoding import dumps
from threadgate.errors import RunNotFound, Unavailable
from threadgate.runs.queries import Runs
from threadgate.streams.feed import Feed
from threadgate.streams.frames import frame
from threadgate.streams.log import EventLog
from threadgate.threads.access import ThreadAccess
from threadgate.threads.state import States
from threadgate.worker.ending import error_json
from threadgate.worker.worker import Worker

NO_EVENTS = 2**62
_TICK_SECONDS = 1
# A plain /wait cannot always reconnect, so at shutdown it gets a moment to see its run finish elsewhere.
_LAST_WAIT_SECONDS = 5


class ShuttingDown(Exception):
    """The run goes on, and its client must reconnect to another replica."""


class Follower:
    def __init__(self, worker: Worker, event_log: EventLog, runs: Runs, states: States) -> None:
        self._worker, self._log, self._runs, self._states = worker, event_log, runs, states

    async def live_id(self, run_id: str) -> int:
        """Where a listener that wants only new events starts."""
        execution = self._worker.executions.get(run_id)
        return execution.feed.visible_id if execution else await self._log.newest_id(run_id)

    async def events(self, run_id: str, after_id: int, feed: Feed | None = None) -> AsyncGenerator[bytes]:
        """Frames as they come, and b"" about once a second while none do. `FollowedRun` adds the check of access."""
        worth_reading = True
        while True:
            execution = self._worker.executions.get(run_id)
            feed = execution.feed if execution else feed
            if feed and feed.floor <= after_id and (feed.result is not None or not feed.closed):
                frames, after_id = feed.read(after_id)
                if frames:
                    yield frames
                elif feed.closed:
                    return
                elif not await feed.changed.wait(_TICK_SECONDS):
                    yield b""
                worth_reading = True
                continue
            try:
                page = await self._log.read(run_id, after_id) if worth_reading else None
            except Unavailable:
                page = None
            if page and page.frames:
                after_id = page.last_id
                yield page.frames
            elif page and page.run_is_over:
                if page.expired:
                    yield frame("gap", {"reason": "expired"})
                return
            elif self._must_leave(after_id):
                raise ShuttingDown
            elif execution is self._worker.executions.get(run_id):
                worth_reading = await self._log.wait(run_id, after_id, _TICK_SECONDS)
                if not worth_reading:
                    yield b""

    async def result(self, access: ThreadAccess, run_id: str, feed: Feed | None = None) -> bytes:
        """The outcome of a run that has ended."""
        if feed and feed.result is not None:
            return feed.result
        return await until_available(lambda: self._stored_result(access, run_id))  # the 200 has been sent

    async def _stored_result(self, access: ThreadAccess, run_id: str) -> bytes:
        run = await self._runs.outcome(access, run_id)
        if run is None:
            return dumps({"__error__": error_json(RunNotFound("The run was rolled back or deleted."), None)})
        if run["error"]:
            return dumps({"__error__": run["error"]})
        values, interrupts = run["state_values"], orjson.loads(run["interrupts"] or b"{}")
        if not run["is_newest"]:
            snapshot = await self._states.as_stored(access, {"checkpoint_id": run["checkpoint_id"]})
            values, interrupts = (
                dumps(snapshot.values),
                {t.id: list(t.interrupts) for t in snapshot.tasks if t.interrupts},
            )
        return result_body(values, interrupts if run["status"] == "success" else {})

    def _must_leave(self, after_id: int) -> bool:
        drained_at = self._worker.drained_at
        if after_id < NO_EVENTS:
            return self._worker.draining
        return drained_at is not None and time.monotonic() > drained_at + _LAST_WAIT_SECONDS
