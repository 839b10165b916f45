"""For a run's few writes that cannot go through `commit_changes`, because they return rows or reach other threads."""

from typing import Any

from psycopg.errors import ObjectNotInPrerequisiteState

from threadgate.db.pool import Database, Row, until_available
from threadgate.db.writer import FenceLost, ThreadWriter

# How a writer that has no run takes a thread. Clean-up leaves its fence alone until it commits, or for this long.
TAKE_WITHOUT_RUN = "fence = nextval('fences'), fence_held_until = now() + interval '1 minute'"


async def fetch_fenced(db: Database, writer: ThreadWriter, query: str, **params: Any) -> list[Row]:
    """Run a statement that passes `%(thread_id)s` and `%(fence)s` to `require_fence`. It must be safe to repeat."""
    if "%(fence)s" not in query:
        raise TypeError("Nothing would fence this statement. It must pass %(fence)s to `require_fence`.")
    params |= {"thread_id": writer.thread_id, "fence": writer.fence}
    try:
        return await until_available(lambda: db.fetch(query, params))
    except ObjectNotInPrerequisiteState:
        raise FenceLost from None
