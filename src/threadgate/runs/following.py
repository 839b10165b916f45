"""Follows a run to its end from any replica: from memory while it executes here, otherwise from the event log."""

import time
from collections.abc import AsyncGenerator

import orjson

from threadgate.approvals.settling import result_body
from threadgate.auth.caller import Caller
from threadgate.auth.inner_call import inner_call
from threadgate.db.pool import until_available
from threadgate.encoding import dumps
from threadgate.errors import RunNotFound, Unavailable
from threadgate.http.places import current_place
from threadgate.project.outputs import json_without_keys
from threadgate.runs.queries import Runs
from threadgate.streams.budget import FREE_BYTES, SendBudget
from threadgate.streams.feed import Feed
from threadgate.streams.frames import Page, frame
from threadgate.streams.log import EventLog
from threadgate.threads.access import ThreadAccess
from threadgate.threads.state import States, config_at, read_snapshot
from threadgate.worker.ending import error_json
from threadgate.worker.worker import Worker

NO_EVENTS = 2**62
_TICK_SECONDS = 1


class ShuttingDown(Exception):
    """The run goes on, and its client must reconnect to another replica."""


class Follower:
    """Reads a run's events and result. It checks no access: serve clients through RunResponder."""

    def __init__(self, worker: Worker, event_log: EventLog, runs: Runs, states: States) -> None:
        self._worker, self._log, self._runs, self._states = worker, event_log, runs, states
        self._budget = SendBudget()

    async def live_id(self, run_id: str) -> int:
        """Where a listener that wants only new events starts."""
        feed = self._local_feed(run_id)
        return feed.visible_id if feed else await self._log.newest_id(run_id)

    async def events(
        self, caller: Caller, run_id: str, after_id: int, feed: Feed | None = None
    ) -> AsyncGenerator[bytes]:
        """Frames as they come, and b"" about once a second while none do. `FollowedRun` adds the check of access."""
        budget, worth_reading = self._budget, True
        while True:
            local = self._local_feed(run_id)
            feed = local or feed
            live = feed if feed and feed.floor <= after_id and (feed.result is not None or not feed.closed) else None
            if live:
                page, worth_reading = live.read(after_id, FREE_BYTES), True
            else:
                page = await self._logged(run_id, after_id, FREE_BYTES) if worth_reading else Page(b"", after_id)
            if not budget.has_room(caller, page.too_large):
                yield b""
                await budget.released.wait(_TICK_SECONDS)
            elif size := page.too_large:
                with budget.holding(caller, size):
                    page = live.read(after_id, size) if live else await self._logged(run_id, after_id, size)
                    after_id = page.last_id
                    yield page.frames
                    yield b""  # the consumer must not keep it once it is off the budget
            elif page.frames:
                after_id = page.last_id
                yield page.frames
            elif page.run_is_over:
                if page.expired:
                    yield frame("gap", {"reason": "expired"})
                return
            elif live:
                if not await live.changed.wait(_TICK_SECONDS):
                    yield b""
            elif self._must_leave(after_id):
                raise ShuttingDown
            elif local is self._local_feed(run_id):
                worth_reading = await self._log.wait(run_id, after_id, _TICK_SECONDS)
                if not worth_reading:
                    yield b""

    def _local_feed(self, run_id: str) -> Feed | None:
        """A listener must hold only the feed: the execution has the run's input and the thread's state."""
        execution = self._worker.executions.get(run_id)
        return execution.feed if execution else None

    async def _logged(self, run_id: str, after_id: int, max_bytes: int) -> Page:
        try:
            return await self._log.read(run_id, after_id, max_bytes)
        except Unavailable:
            return Page(b"", after_id)

    async def result(self, access: ThreadAccess, run_id: str, feed: Feed | None = None) -> bytes:
        """The outcome of a run that has ended."""
        if not feed or feed.result is None or len(feed.result) > FREE_BYTES:
            await current_place().take()  # the reader holds the result for as long as it stalls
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
            # Not the thread's graph, which it may not have had yet when the run was asked for.
            async with self._states.open_at(access, run["graph_id"], run["checkpoint_id"]) as graph:
                address = {"checkpoint_id": run["checkpoint_id"]}
                snapshot = await read_snapshot(graph, config_at(access.thread_id, address))
            values, interrupts = (
                dumps(snapshot.values),
                {t.id: list(t.interrupts) for t in snapshot.tasks if t.interrupts},
            )
        result = result_body(values, interrupts if run["status"] == "success" else {})
        return json_without_keys(result, run["private_keys"])

    def _must_leave(self, after_id: int) -> bool:
        if inner_call.get():
            return False  # it has no other replica to go to, and is hung up on when its own run or request ends
        waits_end_at = self._worker.waits_end_at
        if after_id < NO_EVENTS:
            return self._worker.draining
        return waits_end_at is not None and time.monotonic() > waits_end_at
