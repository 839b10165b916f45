"""Changes how a thread's values are stored. Any number of processes may try at once, and any may be killed."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import orjson

from threadgate.checkpoints.deltas import PREFIX, BlobKey, Blobs, Key, MissingBase, Value, bases_of, encode, read_blobs
from threadgate.checkpoints.layout import LAYOUT_SQL, Layout
from threadgate.db.pool import Database
from threadgate.errors import Unavailable
from threadgate.logs.faults import Fault, report_fault

T = TypeVar("T")

# What one step reads and writes, unless a single value is larger.
_STEP_BYTES = 4 * 1024 * 1024
_STEP_ROWS = 128
_TRIES_WITH_A_MISSING_BASE = 3
_WRITES = """
    SELECT key::text, type, blob FROM jsonb_array_elements(%(keys)s::jsonb) AS key, LATERAL (
        SELECT type, blob FROM checkpoint_writes WHERE (thread_id, checkpoint_ns, checkpoint_id, task_id, idx)
            = (%(thread)s, key ->> 0, key ->> 1, key ->> 2, (key ->> 3)::integer) LIMIT 1
    ) AS stored
"""


class Overtaken(Exception):
    """The thread's rows are no longer stored as they were when the plan was made."""


@dataclass(slots=True)
class Rewriter:
    db: Database
    thread_id: str
    generation: int
    updated_at: datetime
    layout: Layout

    async def store(self, bases: Mapping[Key, BlobKey | None]) -> None:
        """In one statement, store each value as a delta against its base, or whole if it has none."""
        writes, blobs = await self._read(bases)

        def convert(key: Key, base: BlobKey | None) -> Value:
            if len(key) == 4 and key not in writes:
                raise MissingBase(f"The checkpoint {key[1]} has lost a write.")
            value = blobs[key] if len(key) == 3 else blobs.whole(writes[key])
            return encode(value, base, blobs[base].data) if base else value

        values = await asyncio.to_thread(lambda: [convert(*one) for one in bases.items()])
        (row,) = await self.db.fetch(
            "SELECT rewrite_values(%(thread)s, %(seen)s, %(keys)s::jsonb, %(types)s::text[], %(blobs)b) AS generation",
            {
                "thread": self.thread_id,
                "seen": self.generation,
                "keys": orjson.dumps(list(bases)).decode(),
                "types": [value.type for value in values],
                "blobs": [value.data for value in values],
            },
        )
        if row["generation"] is None:
            raise Overtaken
        self.generation = row["generation"]
        for (key, base), value in zip(bases.items(), values, strict=True):
            if len(key) == 3:
                self.layout.blobs[key] = self.layout.blobs[key]._replace(base=base, size=len(value.data))
            else:
                self.layout.writes[key] = self.layout.writes[key]._replace(base=base, size=len(value.data))

    async def make_whole(self, keys: Collection[Key]) -> None:
        deltas = [key for key, stored in self.layout.stored() if stored.base and key in keys]
        # A delta's size says nothing about its value's. The largest whole value is a fair guess.
        size = max((stored.size for _, stored in self.layout.stored()), default=0)
        for step in in_steps(deltas, lambda _: size):
            await self.store(dict.fromkeys(step))

    async def _read(self, bases: Mapping[Key, BlobKey | None]) -> tuple[dict[Key, Value], Blobs]:
        writes: dict[Key, Value] = {}
        async with self.db.connection() as conn:
            if write_keys := [key for key in bases if len(key) == 4]:
                params = {"thread": self.thread_id, "keys": orjson.dumps(write_keys).decode()}
                async for row in await conn.execute(_WRITES, params, binary=True):
                    writes[tuple(orjson.loads(row["key"]))] = Value(row["type"], row["blob"])
            wanted = {key for key in (*bases, *bases.values()) if key and len(key) == 3}
            return writes, await read_blobs(conn, self.thread_id, wanted | bases_of(writes.values()))


def in_steps(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    step: list[T] = []
    size = 0
    for item in items:
        step.append(item)
        size += size_of(item)
        if size >= _STEP_BYTES or len(step) >= _STEP_ROWS:
            yield step
            step, size = [], 0
    if step:
        yield step


async def despite_pruning(attempt: Callable[[], Awaitable[T]]) -> T:
    """A base that is missing for good is damage, and is reported."""
    for _ in range(_TRIES_WITH_A_MISSING_BASE - 1):
        try:
            return await attempt()
        except MissingBase:
            continue
    return await attempt()


async def rewrite(db: Database, thread_id: str, work: Callable[[Rewriter], Awaitable[T]]) -> T | None:
    """Do `work` on the thread as it is now, and again if another process gets in first. None if there is no thread."""

    async def attempt() -> T | None:
        await db.fetch(
            "INSERT INTO compactions SELECT thread_id FROM threads WHERE thread_id = %(thread)s FOR KEY SHARE"
            " ON CONFLICT DO NOTHING",
            {"thread": thread_id},
        )
        row = await db.fetch_one(
            f"SELECT generation, updated_at, {LAYOUT_SQL} AS layout FROM compactions JOIN threads USING (thread_id)"
            " WHERE thread_id = %(thread)s",
            {"thread": thread_id},
        )
        if row is None:
            return None
        layout = await asyncio.to_thread(Layout, row["layout"])
        return await work(Rewriter(db, thread_id, row["generation"], row["updated_at"], layout))

    while True:
        try:
            return await despite_pruning(attempt)
        except Overtaken:
            continue


async def unless_damaged(thread_id: str, work: Awaitable[T]) -> T | None:
    """One thread's trouble is logged, and holds up neither other threads nor its own run."""
    try:
        return await work
    except Unavailable:
        raise
    except Exception:
        report_fault(Fault.COMPACTION_FAILED, exc_info=True, thread_id=thread_id)
        return None


async def make_current_whole(db: Database, thread_id: str) -> None:
    """Call this when a fork is committed: the thread's newest checkpoint may now refer to old values, and so deltas."""
    params = {"thread": thread_id}
    # A plan that was made before the fork would take those values for history.
    await db.fetch("UPDATE compactions SET generation = nextval('fences') WHERE thread_id = %(thread)s", params)
    has_deltas = " UNION ALL ".join(
        f"SELECT 1 FROM {table} WHERE thread_id = %(thread)s AND starts_with(type, '{PREFIX}')"
        for table in ("checkpoint_blobs", "checkpoint_writes")
    )
    if await db.fetch(f"{has_deltas} LIMIT 1", params):
        await unless_damaged(
            thread_id, rewrite(db, thread_id, lambda thread: thread.make_whole(thread.layout.current_keys()))
        )
