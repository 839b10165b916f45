"""Follows a thread from run to run, from any replica.

A run's `start_us` is the microsecond at which it started, by the database's clock. A thread's runs start one at a time,
so this number orders them, and deleting a run changes no other run's. Clients get it inside their event ids.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson

from threadgate.db.batch import Batcher, in_order
from threadgate.db.pool import Database, Row
from threadgate.errors import ThreadNotFound, Unavailable
from threadgate.runs.following import Follower, ShuttingDown
from threadgate.streams.poller import Poller
from threadgate.threads.access import ThreadAccess
from threadgate.worker.worker import Worker

_POLL_SECONDS = 0.2
_TICK_SECONDS = 1
_PAGE_RUNS = 100


def epoch_microseconds(moment: datetime) -> int:
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _microseconds(moment: str) -> str:
    return f"(extract(epoch FROM {moment}) * 1000000)::bigint"


# One of these changes whenever a run is accepted, starts or ends, and with every state edit.
_VERSION = "concat_ws(' ', fence, open_runs, extract(epoch FROM updated_at))"
_THREAD_CHANGED = f"(SELECT {_VERSION} FROM threads WHERE thread_id = key ->> 0) IS DISTINCT FROM key ->> 1"
_THREAD = "thread_id = key ->> 'thread_id' AND tenant_id || '' = key ->> 'tenant_id' AND user_id = key ->> 'owner_id'"
_A_RUN_IS_DUE = """EXISTS (
    SELECT FROM runs WHERE thread_id = threads.thread_id AND status = 'pending' AND start_at <= clock_timestamp()
)"""


@dataclass(frozen=True, slots=True)
class Cursor:
    """Where a follower starts: at the first run with this `start_us` or a later one.

    With `event_id`, the run at exactly `start_us` is followed from after that event.
    """

    start_us: int = 0
    event_id: int | None = None


@dataclass(frozen=True, slots=True)
class TimelineRun:
    """What a follower needs to know about one of the thread's runs."""

    run_id: str
    graph_id: str
    start_us: int
    status: str | None  # None: rolled back or deleted
    error: dict[str, Any] | None
    started: bool
    asked: bool  # it opened an approval or a question
    expired: bool  # its events have been purged

    @property
    def is_over(self) -> bool:
        return self.status not in ("pending", "running")


@dataclass(frozen=True, slots=True)
class RunStarted:
    run: TimelineRun


@dataclass(frozen=True, slots=True)
class RunFrames:
    run: TimelineRun
    frames: bytes


@dataclass(frozen=True, slots=True)
class RunEnded:
    run: TimelineRun


class StateChanged:
    """The thread's state was changed, by a run that has ended or by an edit."""


# None comes about once a second while nothing happens.
ThreadEvent = RunStarted | RunFrames | RunEnded | StateChanged | None


@dataclass(frozen=True, slots=True)
class TimelineHead:
    """The newest end of a thread's timeline, from which a new follower picks its cursor."""

    version: str  # for Timeline.wait
    state_updated_us: int
    # The run that started last.
    newest_run_id: str | None
    newest_start_us: int
    # Later than every run that has ended.
    next_start_us: int
    is_running: bool
    # The newest run has ended and no longer tells how the thread stands: another is due, or the state was edited.
    outdated: bool


class Timeline:
    def __init__(self, db: Database, worker: Worker, follower: Follower) -> None:
        self._db, self._worker, self._follower = db, worker, follower
        self._reader: Batcher[dict[str, Any], Row | None] = Batcher(self._read_many)
        self._poller = Poller(db, _THREAD_CHANGED, _POLL_SECONDS)

    async def head(self, access: ThreadAccess, *, up_to_us: int | None = None) -> TimelineHead:
        """Reads the head of the thread's timeline. With `up_to_us`, runs that started later are left out."""
        row = await self._db.fetch_one(
            f"""
            SELECT {_VERSION} AS version, {_microseconds("state_updated_at")} AS state_updated_us,
                run.run_id::text AS newest_run_id, coalesce(run.start_us, 0) AS newest_start_us,
                CASE WHEN open_runs = 0 THEN {_microseconds("updated_at")} ELSE coalesce(run.start_us, 0) END + 1
                    AS next_start_us,
                run.is_open IS TRUE AS is_running,
                (NOT run.is_open AND ({_A_RUN_IS_DUE} OR last_run_id IS NULL AND state_updated_at > run.ended_at))
                    IS TRUE AS outdated
            FROM (SELECT %(key)s::jsonb AS key) AS wanted JOIN threads ON {_THREAD} LEFT JOIN LATERAL (
                SELECT run_id, {_microseconds("started_at")} AS start_us, status IN ('pending', 'running') AS is_open,
                    updated_at AS ended_at
                FROM runs WHERE thread_id = threads.thread_id AND {_microseconds("started_at")} <= %(up_to_us)s
                ORDER BY started_at DESC LIMIT 1
            ) AS run ON true
            """,
            {"key": orjson.dumps(access.key()).decode(), "up_to_us": 2**62 if up_to_us is None else up_to_us},
        )
        if row is None:
            raise ThreadNotFound
        return TimelineHead(**row)

    async def live_cursor(self, head: TimelineHead) -> Cursor:
        """Returns the cursor for a follower that wants only new events."""
        if head.is_running and head.newest_run_id:
            return Cursor(head.newest_start_us, await self._follower.live_id(head.newest_run_id))
        return Cursor(head.next_start_us)

    async def follow(self, access: ThreadAccess, cursor: Cursor, state_updated_us: int) -> AsyncGenerator[ThreadEvent]:
        """Yields the thread's events from `cursor` on, until it raises ThreadNotFound or ShuttingDown."""
        followed: TimelineRun | None = None  # all its frames have been sent, and its outcome is still to be read
        while True:
            try:
                thread = await self._reader.submit(access.key() | {"start_us": cursor.start_us})
            except Unavailable:
                await asyncio.sleep(_TICK_SECONDS)
                yield self._tick()
                continue
            if thread is None:
                raise ThreadNotFound("The thread has been deleted.")
            runs = _runs_in_final_order(thread)
            if followed:
                outcome = next((run for run in runs if run.run_id == followed.run_id), None)
                yield RunEnded(outcome or replace(followed, status=None))
                cursor, followed = Cursor(followed.start_us + 1), None
            if thread["state_updated_us"] != state_updated_us and not any(
                run.is_over for run in runs if run.start_us >= cursor.start_us
            ):
                state_updated_us = thread["state_updated_us"]
                yield StateChanged()
            for run in runs:
                if run.start_us < cursor.start_us:
                    continue
                async with aclosing(
                    self._events_of(access, run, cursor.event_id if run.start_us == cursor.start_us else None)
                ) as events:
                    async for event in events:
                        yield event
                if not run.is_over:
                    cursor, followed = Cursor(run.start_us), run
                    break
                yield RunEnded(run)
                cursor = Cursor(run.start_us + 1)
            while not runs and not await self.wait(access, thread["version"], _TICK_SECONDS):
                yield self._tick()

    async def wait(self, access: ThreadAccess, version: str, timeout: float) -> bool:
        """Returns True when the thread may have changed since `version`."""
        return await self._poller.wait(access.thread_id, version, timeout)

    def wake(self, thread_id: str) -> None:
        """Wakes the thread's followers ahead of the next poll."""
        self._poller.wake(thread_id)

    def _tick(self) -> ThreadEvent:
        if self._worker.draining:
            raise ShuttingDown
        return None

    async def _events_of(
        self, access: ThreadAccess, run: TimelineRun, after_id: int | None
    ) -> AsyncGenerator[ThreadEvent]:
        if after_id is None:
            yield RunStarted(run)
        if run.started and not run.expired:
            async with aclosing(self._follower.events(access.caller, run.run_id, after_id or 0)) as events:
                async for frames in events:
                    yield RunFrames(run, frames) if frames else None

    async def _read_many(self, wanted: Sequence[dict[str, Any]]) -> list[Row | None]:
        rows = await self._db.fetch(
            f"""
            SELECT wanted.number, thread.*
            FROM jsonb_array_elements(%(wanted)s::jsonb) WITH ORDINALITY AS wanted (key, number), LATERAL (
                SELECT {_VERSION} AS version, {_microseconds("state_updated_at")} AS state_updated_us,
                    {_A_RUN_IS_DUE} AS run_is_due, (
                    SELECT jsonb_agg(listed ORDER BY start_us) FROM (
                        SELECT run_id, graph_id, start_us, status, error, started_at IS NOT NULL AS started,
                            last_event_id > 0 AND NOT events_kept AS expired,
                            EXISTS (
                                SELECT FROM approvals WHERE thread_id = run.thread_id AND requested_run_id = run.run_id
                            ) AS asked
                        FROM (
                            -- A run that was cancelled while it waited stands where that happened. Those that were
                            -- cancelled together are spread out, with room for a beginning and an end each.
                            SELECT *, {_microseconds("coalesce(started_at, updated_at)")} + 2 * (row_number() OVER (
                                PARTITION BY coalesce(started_at, updated_at) ORDER BY created_at
                            ) - 1) AS start_us
                            FROM runs
                            WHERE thread_id = threads.thread_id AND (started_at IS NOT NULL OR status <> 'pending')
                        ) AS run
                        WHERE start_us >= (key ->> 'start_us')::bigint ORDER BY start_us LIMIT {_PAGE_RUNS}
                    ) AS listed
                ) AS runs
                FROM threads WHERE {_THREAD} LIMIT 1
            ) AS thread
            """,
            {"wanted": orjson.dumps(wanted).decode()},
        )
        return in_order(rows, len(wanted))


def _runs_in_final_order(thread: Row) -> list[TimelineRun]:
    """Lists the thread's runs, without cancelled ones at the end while another is due.

    A run that is being started right now may get a `start_us` just before theirs, and would then be missed.
    """
    runs = [TimelineRun(**run) for run in thread["runs"] or ()]
    if thread["run_is_due"] and len(runs) < _PAGE_RUNS:
        while runs and not runs[-1].started:
            runs.pop()
    return runs
