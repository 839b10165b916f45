"""The threads that this deploy would refuse to run."""

import asyncio
from collections.abc import AsyncIterator

from threadgate.db.pool import Database, Row
from threadgate.errors import GatewayError
from threadgate.loading import LoadedProject
from threadgate.project.invocation import Invocation, User


async def drifted_threads(db: Database, project: LoadedProject, batch: int = 200) -> AsyncIterator[tuple[str, str]]:
    """Yields the id of each thread whose state no longer fits its graph, and the reason. It writes nothing."""
    params = {"after": "", "stamps": list(project.drift.stamps.values()), "batch": batch}
    while threads := await db.fetch(
        """
        SELECT thread_id, tenant_id, user_id, graph_id, status FROM threads
        WHERE thread_id > %(after)s AND graph_id IS NOT NULL AND NOT temporary
          AND coalesce(stamp, '') <> ALL (%(stamps)s)
        ORDER BY thread_id LIMIT %(batch)s
        """,
        params,
    ):
        params["after"] = threads[-1]["thread_id"]
        for thread, reason in zip(threads, await asyncio.gather(*(_reason(project, t) for t in threads)), strict=True):
            if reason:
                yield thread["thread_id"], reason


async def _reason(project: LoadedProject, thread: Row) -> str | None:
    thread_id, graph_id = thread["thread_id"], thread["graph_id"]
    owner = User(thread["user_id"], thread["tenant_id"], [], [], thread["user_id"])
    try:
        async with project.graphs.open(
            graph_id, Invocation(owner, {"thread_id": thread_id, "graph_id": graph_id}), "threads.read"
        ) as graph:
            await project.drift.check(thread_id, graph_id, graph)
    except GatewayError as error:
        return error.detail
    except Exception as error:
        return f"The thread could not be examined: {error!r}"
    return None
