"""Changes how a thread's values are stored, and never what they are. It holds the thread's fence, and may be killed."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import orjson

from threadgate.checkpoints.deltas import PREFIX, Key, Value, expand
from threadgate.content.writing import MIN_BYTES, REFERENCE_TYPE, Content
from threadgate.db.changes import PieceRow
from threadgate.db.fence import TAKE_WITHOUT_RUN
from threadgate.db.functions import versioned
from threadgate.db.packing import as_parameters, pack
from threadgate.db.pool import Database
from threadgate.db.writer import FenceLost
from threadgate.errors import Unavailable
from threadgate.langgraph_adapter.internals import TASKS
from threadgate.logs.faults import Fault, report_fault

# What one statement rewrites, unless a single value is larger.
_STEP_BYTES, _STEP_ROWS = 4 * 1024 * 1024, 128
_THREADS_PER_PAGE = 200
# It also stops a state edit that is under way, which may be building on what is about to change.
_TAKE_FENCE = f"UPDATE threads SET {TAKE_WITHOUT_RUN} WHERE thread_id = %(thread)s AND open_runs = 0 RETURNING fence"
_VALUES = """
    SELECT thread_id, jsonb_build_array(checkpoint_ns, channel, version) AS key, channel, type, blob
    FROM checkpoint_blobs
    UNION ALL
    SELECT thread_id, jsonb_build_array(checkpoint_ns, checkpoint_id, task_id, idx), channel, type, blob
    FROM checkpoint_writes
"""
IS_DELTA = f"starts_with(type, '{PREFIX}')"
_IS_REFERENCE = f"starts_with(type, '{REFERENCE_TYPE}')"
# The stock saver reads the Sends of its oldest checkpoints with a query that knows no references.
_COULD_SHRINK = f"({IS_DELTA} OR octet_length(blob) >= {MIN_BYTES}) AND channel <> '{TASKS}'"


@dataclass(frozen=True)
class _Rewritten:
    key: Key
    type: str
    blob: bytes


@dataclass(frozen=True)
class _Step:
    thread_id: str
    fence: int
    values: list[_Rewritten]
    pieces: list[PieceRow]


@dataclass
class Rewriter:
    db: Database
    thread_id: str
    fence: int
    _content: Content = field(default_factory=Content)

    async def find(self, condition: str) -> dict[Key, int]:
        """The values that meet an SQL condition on `channel`, `type` and `blob`, each with a guess at its size."""
        rows = await self.db.fetch(
            f"""
            SELECT key, size FROM (
                SELECT *, CASE WHEN {IS_DELTA} THEN max(bytes) OVER () ELSE bytes END AS size
                FROM ({_VALUES}) AS stored, blob_bytes(type, blob) AS bytes WHERE thread_id = %(thread)s
            ) AS sized WHERE {condition} ORDER BY channel, key
            """,
            {"thread": self.thread_id},
        )
        return {tuple(row["key"]): row["size"] for row in rows}

    async def rewrite(self, sizes: dict[Key, int], *, as_pieces: bool) -> None:
        """Raises FenceLost if a run or an edit has taken the thread."""
        for keys in _in_steps(sizes):
            pieces: list[PieceRow] = []
            values = []
            for key, (kind, data) in zip(keys, await self._read(keys), strict=True):
                if as_pieces and len(data) >= MIN_BYTES:
                    values.append(_Rewritten(key, REFERENCE_TYPE + kind, self._content.store(pieces, "", data)))
                else:
                    values.append(_Rewritten(key, kind, data))
            step = as_parameters([pack(_Step(self.thread_id, self.fence, values, pieces))])
            (row,) = await self.db.fetch("SELECT rewrite_values(%(batch)s::jsonb -> 0, %(payload)b) AS held", step)
            if not row["held"]:
                raise FenceLost

    async def _read(self, keys: list[Key]) -> list[Value]:
        query = versioned("SELECT * FROM values_at_keys(%s, %s::jsonb)")
        async with self.db.connection() as conn:
            cursor = await conn.execute(query, [self.thread_id, orjson.dumps(keys).decode()], binary=True)
            stored = [Value(row["kind"], row["data"]) for row in await cursor.fetchall()]
            if len(stored) < len(keys):
                raise FenceLost
            return await expand(conn, self.thread_id, stored)


async def take_thread(db: Database, thread_id: str) -> Rewriter | None:
    """Take the thread's fence in order to rewrite its checkpoints. None if it has a run, or does not exist."""
    taken = await db.fetch_one(_TAKE_FENCE, {"thread": thread_id})
    return Rewriter(db, thread_id, taken["fence"]) if taken else None


def _in_steps(sizes: dict[Key, int]) -> Iterator[list[Key]]:
    step: list[Key] = []
    total = 0
    for key, size in sizes.items():
        step.append(key)
        total += size
        if total >= _STEP_BYTES or len(step) >= _STEP_ROWS:
            yield step
            step, total = [], 0
    if step:
        yield step


@dataclass
class Tally:
    threads: int = 0
    bytes_saved: int = 0
    busy: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


async def rewrite_all(db: Database, *, as_pieces: bool, on_thread: Callable[[], None]) -> Tally:
    """Stores the large values of every thread as pieces, or whole for the stock saver."""
    condition = _COULD_SHRINK if as_pieces else f"{IS_DELTA} OR {_IS_REFERENCE}"
    page = f"""
        SELECT thread_id, (
            SELECT true FROM ({_VALUES}) AS stored WHERE stored.thread_id = threads.thread_id AND ({condition}) LIMIT 1
        ) AS wanted FROM threads WHERE thread_id > %(after)s ORDER BY thread_id LIMIT {_THREADS_PER_PAGE}
    """
    tally, rows = Tally(), [{"thread_id": ""}]
    while rows := await db.fetch(page, {"after": rows[-1]["thread_id"]}):
        for row in rows:
            one = row["thread_id"]
            if row["wanted"] and not await unless_damaged(one, _rewrite_thread(db, one, condition, as_pieces, tally)):
                tally.failed.append(one)
            on_thread()
    return tally


async def _rewrite_thread(db: Database, thread_id: str, condition: str, as_pieces: bool, tally: Tally) -> bool:
    async def size() -> int:
        (row,) = await db.fetch("SELECT stored_bytes(%(thread)s) AS size", {"thread": thread_id})
        return int(row["size"])

    try:
        if (thread := await take_thread(db, thread_id)) is None:
            raise FenceLost
        before = await size()
        await thread.rewrite(await thread.find(condition), as_pieces=as_pieces)
    except FenceLost:
        tally.busy.append(thread_id)
    else:
        tally.threads += 1
        tally.bytes_saved += before - await size()
    return True


async def unless_damaged(thread_id: str, work: Awaitable[bool]) -> bool:
    """Awaits work on one thread. A failure other than an outage is logged, so that it holds up no other thread."""
    try:
        return await work
    except Unavailable:
        raise
    except Exception:
        report_fault(Fault.COMPACTION_FAILED, exc_info=True, thread_id=thread_id)
        return False
