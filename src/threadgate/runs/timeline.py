"""Follows a thread from run to run, from any replica, with a single poller for all threads that are between runs.

A run's place is the microsecond at which it started, by the database's clock. A thread's runs start one at a time, so
places order them, and deleting a run moves no other.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson

from threadgate.db.batch import Batcher, in_order
from threadgate.db.pool import Database, Row
from threadgate.errors import ThreadNotFound, Unavailable
from threadgate.runs.following import Follower, ShuttingDown
from threadgate.threads.access import ThreadAccess
from threadgate.waiting import Signal, detached
from threadgate.worker.worker import Worker

_POLL_SECONDS = 0.2
_TICK_SECONDS = 1
_PAGE_RUNS = 100


def place_of(moment: datetime) -> int:
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _microseconds(moment: str) -> str:
    return f"(extract(epoch FROM {moment}) * 1000000)::bigint"


# One of these changes whenever a run is accepted, starts or ends, and with every state edit.
_VERSION = "concat_ws(' ', fence, open_runs, extract(epoch FROM updated_at))"
_THREAD = "thread_id = key ->> 'thread_id' AND tenant_id || '' = key ->> 'tenant_id' AND user_id = key ->> 'owner_id'"
_A_RUN_IS_DUE = """EXISTS (
    SELECT FROM runs WHERE thread_id = threads.thread_id AND status = 'pending' AND start_at <= clock_timestamp()
)"""


@dataclass(frozen=True, slots=True)
class Cursor:
    """The first run wanted is the one at `place` or the next. With `event_id`, that one is wanted after this event."""

    place: int = 0
    event_id: int | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    run_id: str
    graph_id: str
    place: int
    status: str | None  # None: rolled back or deleted
    error: dict[str, Any] | None
    started: bool
    asked: bool  # it opened an approval or a question
    expired: bool  # its events have been purged

    @property
    def is_over(self) -> bool:
        return self.status not in ("pending", "running")


@dataclass(frozen=True, slots=True)
class Began:
    turn: Turn


@dataclass(frozen=True, slots=True)
class Sent:
    turn: Turn
    frames: bytes


@dataclass(frozen=True, slots=True)
class Ended:
    turn: Turn


class StateChanged:
    """By a run that has ended, or by an edit."""


# None comes about once a second while nothing happens.
ThreadEvent = Began | Sent | Ended | StateChanged | None


@dataclass(frozen=True, slots=True)
class Present:
    """Where a thread stands."""

    version: str
    state_version: int
    # The run that started last, and the place after all that has ended.
    newest_run_id: str | None
    newest_place: int
    next_place: int
    is_running: bool
    # The newest run has ended and no longer tells how the thread stands: another is due, or the state was edited.
    outdated: bool


class Timeline:
    def __init__(self, db: Database, worker: Worker, follower: Follower) -> None:
        self._db, self._worker, self._follower = db, worker, follower
        self._reader: Batcher[dict[str, Any], Row | None] = Batcher(self._read_many)
        self._waiting: dict[str, dict[Signal, str]] = {}
        self._poller: asyncio.Task[None] | None = None

    async def present(self, access: ThreadAccess, *, up_to: int | None = None) -> Present:
        """With `up_to`, runs that started after that place are left out."""
        row = await self._db.fetch_one(
            f"""
            SELECT {_VERSION} AS version, {_microseconds("state_updated_at")} AS state_version,
                run.run_id::text AS newest_run_id, coalesce(run.place, 0) AS newest_place,
                CASE WHEN open_runs = 0 THEN {_microseconds("updated_at")} ELSE coalesce(run.place, 0) END + 1
                    AS next_place,
                run.is_open IS TRUE AS is_running,
                (NOT run.is_open AND ({_A_RUN_IS_DUE} OR last_run_id IS NULL AND state_updated_at > run.ended_at))
                    IS TRUE AS outdated
            FROM (SELECT %(key)s::jsonb AS key) AS wanted JOIN threads ON {_THREAD} LEFT JOIN LATERAL (
                SELECT run_id, {_microseconds("started_at")} AS place, status IN ('pending', 'running') AS is_open,
                    updated_at AS ended_at
                FROM runs WHERE thread_id = threads.thread_id AND {_microseconds("started_at")} <= %(up_to)s
                ORDER BY started_at DESC LIMIT 1
            ) AS run ON true
            """,
            {"key": orjson.dumps(access.key()).decode(), "up_to": 2**62 if up_to is None else up_to},
        )
        if row is None:
            raise ThreadNotFound
        return Present(**row)

    async def live_cursor(self, present: Present) -> Cursor:
        """Where a listener that wants only new events starts."""
        if present.is_running and present.newest_run_id:
            return Cursor(present.newest_place, await self._follower.live_id(present.newest_run_id))
        return Cursor(present.next_place)

    async def follow(self, access: ThreadAccess, cursor: Cursor, state_version: int) -> AsyncGenerator[ThreadEvent]:
        """Ends only with ThreadNotFound, once the thread is deleted, or with ShuttingDown."""
        followed: Turn | None = None  # all its frames have been sent, and its outcome is still to be read
        while True:
            try:
                thread = await self._reader.submit(access.key() | {"place": cursor.place})
            except Unavailable:
                await asyncio.sleep(_TICK_SECONDS)
                yield self._tick()
                continue
            if thread is None:
                raise ThreadNotFound("The thread has been deleted.")
            turns = _settled_in_order(thread)
            if followed:
                outcome = next((turn for turn in turns if turn.run_id == followed.run_id), None)
                yield Ended(outcome or replace(followed, status=None))
                cursor, followed = Cursor(followed.place + 1), None
            if thread["state_version"] != state_version and not any(
                t.is_over for t in turns if t.place >= cursor.place
            ):
                state_version = thread["state_version"]
                yield StateChanged()
            for turn in turns:
                if turn.place < cursor.place:
                    continue
                async with aclosing(self._tell(turn, cursor.event_id if turn.place == cursor.place else None)) as told:
                    async for happening in told:
                        yield happening
                if not turn.is_over:
                    cursor, followed = Cursor(turn.place), turn
                    break
                yield Ended(turn)
                cursor = Cursor(turn.place + 1)
            while not turns and not await self.wait(access, thread["version"], _TICK_SECONDS):
                yield self._tick()

    async def wait(self, access: ThreadAccess, version: str, timeout: float) -> bool:
        """True when the thread may have changed since `version`."""
        signal = Signal()
        waiting = self._waiting.setdefault(access.thread_id, {})
        waiting[signal] = version
        if self._poller is None or self._poller.done():
            self._poller = detached(self._poll_while_needed())
        try:
            return await signal.wait(timeout)
        finally:
            del waiting[signal]
            if not waiting:
                del self._waiting[access.thread_id]

    def wake(self, thread_id: str) -> None:
        """Polling alone would find the same a moment later."""
        for signal in self._waiting.get(thread_id, ()):
            signal.fire()

    def _tick(self) -> ThreadEvent:
        if self._worker.draining:
            raise ShuttingDown
        return None

    async def _tell(self, turn: Turn, after_id: int | None) -> AsyncGenerator[ThreadEvent]:
        if after_id is None:
            yield Began(turn)
        if turn.started and not turn.expired:
            async with aclosing(self._follower.events(turn.run_id, after_id or 0)) as events:
                async for frames in events:
                    yield Sent(turn, frames) if frames else None

    async def _poll_while_needed(self) -> None:
        while self._waiting:
            await asyncio.sleep(_POLL_SECONDS)
            wanted = {(thread_id, seen) for thread_id, waiting in self._waiting.items() for seen in waiting.values()}
            if not wanted:
                return
            with suppress(Unavailable):
                rows = await self._db.fetch(
                    f"""
                    SELECT key ->> 0 AS thread_id FROM jsonb_array_elements(%(wanted)s::jsonb) AS key
                    WHERE (SELECT {_VERSION} FROM threads WHERE thread_id = key ->> 0) IS DISTINCT FROM key ->> 1
                    """,
                    {"wanted": orjson.dumps(list(wanted)).decode()},
                )
                for row in rows:
                    self.wake(row["thread_id"])

    async def _read_many(self, wanted: Sequence[dict[str, Any]]) -> list[Row | None]:
        rows = await self._db.fetch(
            f"""
            SELECT wanted.number, thread.*
            FROM jsonb_array_elements(%(wanted)s::jsonb) WITH ORDINALITY AS wanted (key, number), LATERAL (
                SELECT {_VERSION} AS version, {_microseconds("state_updated_at")} AS state_version,
                    {_A_RUN_IS_DUE} AS run_is_due, (
                    SELECT jsonb_agg(turn ORDER BY place) FROM (
                        SELECT run_id, graph_id, place, status, error, started_at IS NOT NULL AS started,
                            last_event_id > 0 AND NOT events_kept AS expired,
                            EXISTS (
                                SELECT FROM approvals WHERE thread_id = run.thread_id AND requested_run_id = run.run_id
                            ) AS asked
                        FROM (
                            -- A run that was cancelled while it waited stands where that happened. Those that were
                            -- cancelled together are spread out, with room for a beginning and an end each.
                            SELECT *, {_microseconds("coalesce(started_at, updated_at)")} + 2 * (row_number() OVER (
                                PARTITION BY coalesce(started_at, updated_at) ORDER BY created_at
                            ) - 1) AS place
                            FROM runs
                            WHERE thread_id = threads.thread_id AND (started_at IS NOT NULL OR status <> 'pending')
                        ) AS run
                        WHERE place >= (key ->> 'place')::bigint ORDER BY place LIMIT {_PAGE_RUNS}
                    ) AS turn
                ) AS turns
                FROM threads WHERE {_THREAD} LIMIT 1
            ) AS thread
            """,
            {"wanted": orjson.dumps(wanted).decode()},
        )
        return in_order(rows, len(wanted))


def _settled_in_order(thread: Row) -> list[Turn]:
    """A run that is being started right now may take a place just before a cancelled one, which so has to wait."""
    turns = [Turn(**turn) for turn in thread["turns"] or ()]
    if thread["run_is_due"] and len(turns) < _PAGE_RUNS:
        while turns and not turns[-1].started:
            turns.pop()
    return turns
