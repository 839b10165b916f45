"""Stores a thread's older values as deltas against newer ones, so that its size grows in step with its turns."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise

from threadgate.checkpoints.deltas import BlobKey, Key
from threadgate.checkpoints.layout import Layout
from threadgate.checkpoints.rewriting import Rewriter, in_steps, rewrite, unless_damaged
from threadgate.db.pool import Database

Step = dict[Key, BlobKey | None]
# Called with the number of threads done, and the number in all.
Progress = Callable[[int, int], None]

MIN_BLOB_BYTES = 256
MAX_VALUE_BYTES = 64 * 1024 * 1024
# The most deltas between a blob and a whole value. It takes 2**n versions of a channel to reach n.
MAX_CHAIN = 16
_PAGE = 500


@dataclass(slots=True)
class Outcome:
    threads: int = 0
    # The change in the size of their values, before PostgreSQL's own compression.
    bytes_saved: int = 0
    failed: list[str] = field(default_factory=list)


async def compact_thread(db: Database, thread_id: str, rest: Callable[[], Awaitable[None]] | None = None) -> int:
    """Returns the bytes saved. `rest` is awaited after each step."""

    async def compact(thread: Rewriter) -> int:
        before = _size(thread.layout)
        current = await asyncio.to_thread(thread.layout.current_keys)
        await thread.make_whole(current)
        for step in await asyncio.to_thread(plan, thread.layout, current):
            await thread.store(step)
            if rest:
                await rest()
        await db.fetch(
            "UPDATE compactions SET done_as_of = %(as_of)s WHERE thread_id = %(thread)s",
            {"thread": thread_id, "as_of": thread.updated_at},
        )
        return before - _size(thread.layout)

    return await rewrite(db, thread_id, compact) or 0


async def expand_thread(db: Database, thread_id: str) -> int:
    async def expand(thread: Rewriter) -> int:
        before = _size(thread.layout)
        await thread.make_whole(dict(thread.layout.stored()))
        await db.fetch("UPDATE compactions SET done_as_of = NULL WHERE thread_id = %(thread)s", {"thread": thread_id})
        return before - _size(thread.layout)

    return await rewrite(db, thread_id, expand) or 0


async def compact_all(db: Database, progress: Progress | None = None) -> Outcome:
    """Compact every thread now, at full speed."""
    worthwhile = f"""(
        SELECT count(*) > 0 FROM checkpoint_blobs
        WHERE thread_id = t.thread_id AND octet_length(blob) >= {MIN_BLOB_BYTES}
    )"""
    return await _for_threads(db, worthwhile, compact_thread, progress)


async def expand_all(db: Database, progress: Progress | None = None) -> Outcome:
    """Undo all compaction, so that the stock saver can read every checkpoint."""
    return await _for_threads(db, "has_checkpoints(t.thread_id)", expand_thread, progress)


async def _for_threads(
    db: Database, condition: str, work: Callable[[Database, str], Awaitable[int]], progress: Progress | None
) -> Outcome:
    outcome, done, after = Outcome(), 0, ""
    (total,) = await db.fetch("SELECT count(*) FROM threads")
    page = f"SELECT thread_id, {condition} AS wanted FROM threads AS t WHERE thread_id > %(after)s ORDER BY 1"
    while rows := await db.fetch(f"{page} LIMIT {_PAGE}", {"after": after}):
        for row in rows:
            after = row["thread_id"]
            saved = await unless_damaged(after, work(db, after)) if row["wanted"] else 0
            if saved is None:
                outcome.failed.append(after)
            else:
                outcome.threads += saved != 0
                outcome.bytes_saved += saved
            done += 1
            if progress:
                progress(done, max(done, total["count"]))
    return outcome


def _size(layout: Layout) -> int:
    return sum(stored.size for _, stored in layout.stored())


def plan(layout: Layout, current: set[Key]) -> list[Step]:
    """Each step leaves the thread valid. Writes go first, while their bases are cheap to read."""
    forest = _Forest(layout)
    steps = list(_steps_for_writes(layout, current))
    for series in _series(layout, current):
        for pairs in in_steps(pairwise(series), lambda pair: layout.blobs[pair[0]].size):
            steps.append({key: newer for older, newer in pairs for key in forest.hang(older, newer)})
    return steps


def _steps_for_writes(layout: Layout, current: set[Key]) -> Iterator[Step]:
    """A write is based on the value that it led to. Nothing is based on a write."""
    following = {
        (one.namespace, one.parent_id): one
        for checkpoints in layout.namespaces.values()
        for one in checkpoints.values()
    }
    largest = max((blob.size for blob in layout.blobs.values()), default=0)
    bases: list[tuple[Key, BlobKey]] = []
    for key, write in layout.writes.items():
        after = following.get(key[:2])
        if not after or after.reads_parents_sends or write.base or write.provisional or key in current:
            continue
        base = layout.blobs.get(after.blob_key(write.channel))
        if base and not base.provisional and max(write.size, base.size) <= MAX_VALUE_BYTES:
            bases.append((key, after.blob_key(write.channel)))
    # A base that is a delta already may be as large as any.
    return map(dict, in_steps(bases, lambda one: largest if layout.blobs[one[1]].base else layout.blobs[one[1]].size))


def _series(layout: Layout, current: set[Key]) -> Iterator[list[BlobKey]]:
    """The whole values of each channel, oldest first. All but the last may become deltas.

    Each call of a subgraph has a namespace of its own, and all calls from one node make one series.
    """
    started = {namespace: next(iter(checkpoints)) for namespace, checkpoints in layout.namespaces.items()}
    by_channel: dict[tuple[str, str], list[BlobKey]] = defaultdict(list)
    for key, blob in layout.blobs.items():
        if not blob.base and not blob.provisional and MIN_BLOB_BYTES <= blob.size <= MAX_VALUE_BYTES:
            by_channel[re.sub(r":[^|]*", "", key[0]), blob.channel].append(key)
    for keys in by_channel.values():
        keys.sort(key=lambda key: (started.get(key[0], ""), len(key[2].partition(".")[0]), key[2]))
        yield [key for key in keys if key not in current] + [key for key in keys if key in current][-1:]


class _Forest:
    """Which blobs are based on which. The trees merge as in a binomial heap, which keeps them low.

    Half of all deltas are against the very next version, and one more version moves only a logarithm of the others.
    """

    def __init__(self, layout: Layout) -> None:
        self._dependents: dict[BlobKey, list[BlobKey]] = defaultdict(list)
        self._heights: dict[BlobKey, int] = {}
        for key, blob in layout.blobs.items():
            if blob.base:
                self._dependents[blob.base].append(key)

    def hang(self, older: BlobKey, newer: BlobKey) -> list[BlobKey]:
        """Base a whole value on another. Returns it, and those of its dependents that must move with it."""
        dependents = self._dependents[older]
        heights = set(map(self._height, dependents))
        gap = next(height for height in count() if height not in heights or height == MAX_CHAIN - 1)
        moving = [older, *(key for key in dependents if self._height(key) >= gap)]
        self._dependents[older] = [key for key in dependents if self._height(key) < gap]
        self._dependents[newer] += moving
        return moving

    def _height(self, delta: BlobKey) -> int:
        if delta not in self._heights:
            self._heights[delta] = max((self._height(key) + 1 for key in self._dependents[delta]), default=0)
        return self._heights[delta]
