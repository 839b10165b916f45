"""Pages of a thread's history, before and after compaction."""

import time

from pydantic import SecretStr
from threadgate.checkpoints.compaction import compact_thread

from benchmarks.client import User
from benchmarks.meter import Figures, durations
from benchmarks.rig import require, sql
from threadgate.db.pool import Database
from threadgate.settings import Settings

_READS = 15


async def compact_and_compare(user: User, url: str, thread_id: str) -> tuple[float, dict[str, Figures]]:
    """The CPU seconds that compaction took, and the best times for a page of 10 checkpoints at three depths."""
    query = "SELECT checkpoint_id FROM checkpoints WHERE thread_id = %(id)s AND checkpoint_ns = '' ORDER BY 1"
    ids = [row[0] for row in sql(url, query, {"id": thread_id})]
    starts = {"newest": ids[-1], "middle": ids[len(ids) // 2], "oldest": ids[min(10, len(ids) - 1)]}
    before = {depth: await _read_page(user, thread_id, start) for depth, start in starts.items()}
    cpu_seconds, pages = await _compact(url, thread_id), {}
    for depth, (seconds, page) in before.items():
        seconds_after, page_after = await _read_page(user, thread_id, starts[depth])
        require(page_after == page, "Compaction changed the history.")
        pages[depth] = {"bytes": len(page), "ms_before": 1000 * seconds, "compacted_ratio": seconds_after / seconds}
    return cpu_seconds, pages


async def _read_page(user: User, thread_id: str, before: str) -> tuple[float, bytes]:
    request = "POST", f"/threads/{thread_id}/history", {"limit": 10, "before": before}
    return min(await durations(lambda: user.send(*request), times=_READS)), await user.send(*request)


async def _compact(url: str, thread_id: str) -> float:
    db = Database(Settings.model_construct(database_url=SecretStr(url)))
    await db.open()
    try:
        began = time.process_time()
        await compact_thread(db, thread_id)
        return time.process_time() - began
    finally:
        await db.close()
