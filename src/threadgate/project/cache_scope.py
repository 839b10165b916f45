"""Whose entries of `langgraph_sdk.cache` the current code sees."""

import asyncio
import time
from collections.abc import Hashable

from threadgate.db.pool import Database
from threadgate.errors import Unavailable
from threadgate.logs import current_ids
from threadgate.observability.audit import last_erasure
from threadgate.waiting import on_loop

# Also ends the wait of a thread that the event loop is itself waiting for.
_PATIENCE_SECONDS = 2


async def find_cache_scope(db: Database, loop: asyncio.AbstractEventLoop) -> Hashable:
    """The user, and their tenant's last erasure, which thus ends what every replica has cached. None with no user.

    Work that began before an erasure keeps the old scope, so that nobody finds what it still writes. The user is read
    from the log's ids, since those also follow a node into the threads that it starts.
    """
    ids = current_ids()
    if ids.tenant_id is None:
        return None
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            erased_at = await on_loop(loop, last_erasure(db, ids.tenant_id, time.monotonic() - ids.started_at))
    except Unavailable, TimeoutError:
        return object()  # an empty scope: a cache may always miss
    return ids.tenant_id, ids.works_for, erased_at
