"""Decides which threads to compact in the background, and how fast.

A replica knows how much it has written to each thread, at no cost to the database. What it forgets, or never wrote
(before a kill, a copy, an adopted thread), is found by a slow walk over all threads that the replicas share.
"""

import heapq
from asyncio import sleep
from dataclasses import dataclass
from time import monotonic

from threadgate.checkpoints.compaction import compact_thread
from threadgate.checkpoints.rewriting import unless_damaged
from threadgate.db.pool import Database

WORTHWHILE_BYTES = 64 * 1024
# In units of the idle time: how long a thread that never rests is left alone, and the pause between two walks.
_PATIENCE = 10
_BETWEEN_WALKS = 20
_MAX_REMEMBERED = 20_000
_THREADS_PER_PASS = 100
_WALK_PAGE = 500
_WALK = f"""
    WITH walk AS (
        SELECT after FROM compaction_walk WHERE next_at <= now() FOR UPDATE SKIP LOCKED
    ), page AS (
        SELECT thread_id, updated_at FROM threads WHERE thread_id > (SELECT after FROM walk)
        ORDER BY thread_id LIMIT {_WALK_PAGE}
    ), moved AS (
        UPDATE compaction_walk SET (after, next_at) = (
            SELECT CASE WHEN count(*) < {_WALK_PAGE} THEN '' ELSE max(thread_id) END,
                now() + make_interval(secs => CASE WHEN count(*) < {_WALK_PAGE} THEN %(pause)s ELSE %(step)s END)
            FROM page
        ) WHERE EXISTS (SELECT FROM walk)
    )
    SELECT thread_id, (
        SELECT coalesce(sum(octet_length(blob)), 0) FROM checkpoint_blobs WHERE thread_id = page.thread_id
    ) AS size
    FROM page WHERE updated_at < now() - make_interval(secs => %(idle)s)
        AND updated_at IS DISTINCT FROM (SELECT done_as_of FROM compactions WHERE thread_id = page.thread_id)
"""


@dataclass(slots=True)
class _Written:
    size: int
    first_at: float
    last_at: float


class Growth:
    """What this process has written to each thread since it last compacted it."""

    def __init__(self) -> None:
        self._threads: dict[str, _Written] = {}

    def add(self, thread_id: str, size: int) -> None:
        now = monotonic()
        if written := self._threads.get(thread_id):
            written.size += size
            written.last_at = now
            return
        if len(self._threads) >= _MAX_REMEMBERED:
            largest = heapq.nlargest(_MAX_REMEMBERED // 2, self._threads.items(), key=lambda item: item[1].size)
            self._threads = dict(largest)
        self._threads[thread_id] = _Written(size, now, now)

    def due(self, idle_seconds: float, limit: int) -> list[str]:
        """The largest first."""
        now = monotonic()
        due = [
            (written.size, thread_id)
            for thread_id, written in self._threads.items()
            if written.size >= WORTHWHILE_BYTES
            and (now - written.last_at >= idle_seconds or now - written.first_at >= _PATIENCE * idle_seconds)
        ]
        return [thread_id for _, thread_id in heapq.nlargest(limit, due)]

    def forget(self, thread_id: str) -> None:
        self._threads.pop(thread_id, None)


class Compactor:
    def __init__(self, db: Database, growth: Growth, idle_seconds: float, share: float) -> None:
        self._db, self._growth, self._idle_seconds, self._share = db, growth, idle_seconds, share
        self.every_seconds = min(idle_seconds / 3, 10)
        self._working_since = 0.0

    async def compact_once(self) -> int:
        self._working_since = monotonic()
        timing = {"idle": self._idle_seconds, "step": self.every_seconds, "pause": _BETWEEN_WALKS * self._idle_seconds}
        found = await self._db.fetch(_WALK, {name: float(seconds) for name, seconds in timing.items()})
        await self._rest()
        due = self._growth.due(self._idle_seconds, _THREADS_PER_PASS)
        due += [row["thread_id"] for row in found if row["size"] >= WORTHWHILE_BYTES]
        for thread_id in dict.fromkeys(due):
            self._growth.forget(thread_id)
            await unless_damaged(thread_id, compact_thread(self._db, thread_id, self._rest))
            await self._rest()
        return len(due)

    async def _rest(self) -> None:
        """By the clock, so that the database's work counts too, and a busy machine gets longer rests."""
        await sleep((monotonic() - self._working_since) * (1 / self._share - 1))
        self._working_since = monotonic()
