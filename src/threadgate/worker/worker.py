"""The runs that this process executes: taking them from the queue, stopping them, and handing them over."""

import asyncio
import time
from contextlib import suppress

from threadgate.auth.caller import Caller
from threadgate.auth.inner_call import inner_call
from threadgate.db.pool import Database
from threadgate.encoding import dumps
from threadgate.errors import Unavailable
from threadgate.langgraph_adapter.install import install_door
from threadgate.logs import log
from threadgate.logs.faults import Fault, report_fault
from threadgate.streams.feed import Feed
from threadgate.streams.log import EventLog
from threadgate.waiting import PollingPace, Signal, detached, stop
from threadgate.worker.execution import Execution
from threadgate.worker.heartbeat import MAX_TRIES, Heartbeat, WorkerLease
from threadgate.worker.services import RunServices
from threadgate.worker.spare_room import SpareRoom, spare_room
from threadgate.worker.spec import FORMAT, Attempt, RunSpec
from threadgate.worker.unreadable import end_unreadable

POLL_SECONDS = 0.25
_CLAIM_BATCH = 100
# JavaScript's `runs.wait` cannot reconnect, so a wait stays for the whole grace period to see its run finish elsewhere,
# and for at least this long after the last hand-over.
_LAST_WAIT_SECONDS = 5
_RELEASE_SECONDS = 4


class Worker:
    def __init__(self, db: Database, services: RunServices, event_log: EventLog) -> None:
        self._db, self._services, self._event_log = db, services, event_log
        self.executions: dict[str, Execution] = {}
        self.draining = False
        self.waits_end_at: float | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._reserved: dict[str, Caller] = {}
        # Whether runs may be waiting for room. A new run must not overtake them.
        self._backlog = False
        self._wanted = False
        self._wake = Signal()
        self._pace = PollingPace(POLL_SECONDS)

    async def start(self) -> None:
        await install_door()
        loop = asyncio.get_running_loop()

        def on_change() -> None:
            loop.call_soon_threadsafe(self._lease_changed)

        settings = self._services.settings
        versions = self._services.drift.versions if settings.max_runs_per_process else {}
        self._heartbeat = Heartbeat(self._db, settings.lease_seconds, versions, on_change)
        await asyncio.to_thread(self._heartbeat.start)
        self._dispatcher = detached(self._dispatch_forever())

    async def drain(self) -> None:
        """Hand every run over at its next step boundary, or in mid-node when the grace period is over."""
        self.draining = True
        grace_ends_at = time.monotonic() + self._services.settings.shutdown_grace_seconds
        log.info("draining", runs=len(self.executions))
        for execution in self.executions.values():
            execution.hand_over()
        await self._until_idle(self._services.settings.shutdown_grace_seconds)
        for execution in self.executions.values():
            execution.evict()
        await self._until_idle(_RELEASE_SECONDS)
        self.waits_end_at = max(grace_ends_at, time.monotonic() + _LAST_WAIT_SECONDS)
        self._event_log.wake()

    async def stop(self) -> None:
        await stop(self._dispatcher, *self._tasks)
        await asyncio.to_thread(self._heartbeat.stop)

    def reserve(self, run_id: str, caller: Caller) -> WorkerLease | None:
        """Hold room for a run that is being accepted, so that it can start here with no trip through the queue."""
        lease = self._heartbeat.lease
        full = self._backlog or self._room() <= 0
        if (full and not self._spare_room().is_open_to(caller)) or time.monotonic() > lease.safe_until:
            return None
        self._reserved[run_id] = caller
        return lease

    def unreserve(self, run_id: str) -> None:
        self._reserved.pop(run_id, None)

    def launch(self, spec: RunSpec, attempt: Attempt, lease: WorkerLease) -> Feed:
        if stale := self.executions.get(spec.run_id):
            stale.writer.lose()
        execution = self.executions[spec.run_id] = Execution(self._services, spec, attempt, lease)
        if self.draining:
            execution.hand_over()
        if lease.expired:
            execution.writer.lose()
        task = detached(execution.run())
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._ended(execution, task))
        self._event_log.wake(spec.run_id)
        return execution.feed

    def note_awaited(self, thread_id: str) -> None:
        """If a graph has made this request, remember that its run may now be waiting for one on this thread."""
        run_id = call.run_id if (call := inner_call.get()) else None
        if run_id and (execution := self.executions.get(run_id)) and thread_id != execution.spec.thread_id:
            execution.awaited_threads.add(thread_id)

    def wake(self) -> None:
        """Look at the queue, and for cancellations, now. Polling alone would find the same a moment later."""
        self._wanted = True
        self._wake.fire()

    def _ended(self, execution: Execution, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if self.executions.get(execution.spec.run_id) is execution:
            del self.executions[execution.spec.run_id]
        if self._backlog or execution.writer.others_wait:
            self.wake()

    def _room(self) -> int:
        if self.draining:
            return 0
        return self._services.settings.max_runs_per_process - len(self.executions) - len(self._reserved)

    def _spare_room(self) -> SpareRoom:
        if self.draining:
            return SpareRoom(exists=False)
        callers = [*self._reserved.values(), *(one.spec.caller for one in self.executions.values())]
        return spare_room(self._services.settings.max_runs_per_process, callers)

    def _lease_changed(self) -> None:
        for execution in self.executions.values():
            if execution.lease.expired:
                execution.writer.lose()
        self.wake()

    async def _until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self.executions or self._reserved) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def _dispatch_forever(self) -> None:
        while True:
            self._wanted, started_at = False, time.monotonic()
            try:
                with suppress(Unavailable):
                    await self._claim()
                    await self._lend_slots()
                    await self._reconcile()
            except Exception:
                report_fault(Fault.DISPATCH_FAILED, exc_info=True)
            if not self._wanted:
                await self._wake.wait(self._pace.pause_after(started_at))

    async def _claim(self) -> None:
        room = min(self._room(), _CLAIM_BATCH)
        is_full = room <= 0
        spare = self._spare_room() if is_full else SpareRoom(exists=False)
        if is_full:  # one at a time, since each run may be the last that its user gets
            self._backlog, room = True, int(spare.exists)
        if room and time.monotonic() <= self._heartbeat.lease.safe_until:
            has_more = await self._take(room, spare) == room
            self._backlog = is_full or has_more
            self._wanted |= has_more

    async def _lend_slots(self) -> None:
        """Take queued runs beyond the process's limit, if running ones may be waiting for them.

        A run lends its slot to one that it may be waiting for. Else a process full of such runs would never move.
        """
        if self.draining or self._room() > 0 or time.monotonic() > self._heartbeat.lease.safe_until:
            return
        settings, executions = self._services.settings, self.executions.values()
        served = {one.spec.thread_id for one in executions}
        awaited = [
            one.awaited_threads for one in executions if one.awaited_threads and one.awaited_threads.isdisjoint(served)
        ]
        room = min(len(awaited), settings.max_runs_per_process * settings.max_child_depth + self._room())
        if room > 0:
            await self._take(room, SpareRoom(exists=False), list(set[str]().union(*awaited)))

    async def _take(self, room: int, spare: SpareRoom, thread_ids: list[str] | None = None) -> int:
        """Start up to `room` waiting runs, of these threads or of any. Returns how many there were."""
        lease = self._heartbeat.lease
        rows = await self._db.fetch(
            "SELECT * FROM claim_runs(%(worker)s, %(graphs)s, %(room)s, %(last_try)s, %(format)s,"
            " %(tenants)s::text[], %(users)s::jsonb, %(threads)s)",
            {
                "worker": lease.worker_id,
                "graphs": self._services.graphs.ids,
                "room": room,
                "last_try": MAX_TRIES - 1,
                "format": FORMAT,
                "tenants": spare.closed_to_tenants,
                "users": dumps(spare.closed_to_users).decode(),
                "threads": thread_ids,
            },
        )
        unreadable = []
        for row in rows:
            self._pace.saw_news()
            try:
                spec = RunSpec.from_row(row)
            except Exception as error:
                unreadable.append((row, error))
            else:
                self.launch(spec, Attempt.from_row(row), lease)
        if unreadable:
            await asyncio.gather(*(end_unreadable(self._services, row, error) for row, error in unreadable))
        return len(rows)

    async def _reconcile(self) -> None:
        """Compare the runs that the database says are ours with the ones that are."""
        worker_id, before = self._heartbeat.lease.worker_id, dict(self.executions)
        (row,) = await self._db.fetch(
            "SELECT jsonb_object_agg(run_id, cancel) AS runs FROM runs"
            " WHERE status = 'running' AND worker_id = %(worker)s",
            {"worker": worker_id},
        )
        ours: dict[str, str | None] = row["runs"] or {}
        for run_id, execution in before.items():
            if execution.feed.closed:
                continue
            if run_id not in ours:  # just finished, or deleted: a fenced write tells which
                execution.writer.probe_within(POLL_SECONDS)
            elif action := ours[run_id]:
                execution.writer.note_cancel(action)
        # The answer to a claim or an admission was lost, or the run could not record its ending.
        for run_id in ours.keys() - before.keys() - self.executions.keys() - self._reserved.keys():
            await self._db.fetch(
                "SELECT requeue_run(%(run_id)s, %(worker)s, true, true)", {"run_id": run_id, "worker": worker_id}
            )
