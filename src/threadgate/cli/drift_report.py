"""The threads that this deploy would refuse to run."""

import asyncio
from collections.abc import AsyncIterator

from threadgate.db.pool import Row
from threadgate.errors import GatewayError
from threadgate.gateway import Gateway
from threadgate.project.invocation import Invocation, User


async def drifted_threads(gateway: Gateway, batch: int = 200) -> AsyncIterator[tuple[str, str]]:
    """Each thread's id, and the reason. Nothing is written."""
    params = {"after": "", "stamps": list(gateway.drift.stamps.values()), "batch": batch}
    while threads := await gateway.db.fetch(
        """
        SELECT thread_id, tenant_id, user_id, graph_id, status FROM threads
        WHERE thread_id > %(after)s AND graph_id IS NOT NULL AND NOT temporary
          AND coalesce(stamp, '') <> ALL (%(stamps)s)
        ORDER BY thread_id LIMIT %(batch)s
        """,
        params,
    ):
        params["after"] = threads[-1]["thread_id"]
        for thread, reason in zip(threads, await asyncio.gather(*(_reason(gateway, t) for t in threads)), strict=True):
            if reason:
                yield thread["thread_id"], reason


async def _reason(gateway: Gateway, thread: Row) -> str | None:
    thread_id, graph_id = thread["thread_id"], thread["graph_id"]
    owner = User(thread["user_id"], thread["tenant_id"], [], [], thread["user_id"])
    try:
        async with gateway.graphs.open(
            graph_id, Invocation(owner, {"thread_id": thread_id, "graph_id": graph_id}), "threads.read"
        ) as graph:
            await gateway.drift.check(thread_id, graph_id, graph)
    except GatewayError as error:
        return error.detail
    except Exception as error:
        return f"The thread could not be examined: {error!r}"
    return None
