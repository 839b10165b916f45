"""Drops a thread's history."""

from collections import defaultdict

import orjson

from threadgate.checkpoints.deltas import Key
from threadgate.checkpoints.rewriting import Overtaken, Rewriter, rewrite
from threadgate.db.pool import Database

# The fence stops a state edit that is under way, which may be building on a checkpoint that is about to go.
_TAKE_FENCE = (
    "UPDATE threads SET fence = nextval('fences') WHERE thread_id = %(thread)s AND open_runs = 0 RETURNING fence"
)


async def keep_latest(db: Database, thread_id: str) -> bool:
    """Keep only what the thread's current state needs. False, with nothing dropped, if it is busy or does not exist."""
    taken = await db.fetch_one(_TAKE_FENCE, {"thread": thread_id})
    if taken is None:
        return False
    return bool(await rewrite(db, thread_id, lambda thread: _prune(thread, taken["fence"])))


async def _prune(thread: Rewriter, fence: int) -> bool:
    layout = thread.layout
    kept = layout.needed_by(layout.heads())
    addresses = {(one.namespace, one.id) for one in kept}
    blobs = {key for one in kept for key in one.blob_keys()}
    losing_base: set[Key] = {
        key for key, stored in layout.stored() if stored.base not in blobs and (key in blobs or key[:2] in addresses)
    }
    await thread.make_whole(losing_base | layout.current_keys())

    # Objects, not arrays, which PostgreSQL would search from end to end for each row.
    ids: dict[str, dict[str, None]] = defaultdict(dict)
    versions: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for namespace, checkpoint_id in addresses:
        ids[namespace][checkpoint_id] = None
    for namespace, channel, version in blobs:
        versions[namespace][channel][version] = None
    (row,) = await thread.db.fetch(
        "SELECT prune_checkpoints(%(thread)s, %(fence)s, %(seen)s, %(ids)s::jsonb, %(versions)s::jsonb) AS pruned",
        {
            "thread": thread.thread_id,
            "fence": fence,
            "seen": thread.generation,
            "ids": orjson.dumps(ids).decode(),
            "versions": orjson.dumps(versions).decode(),
        },
    )
    if row["pruned"] is None:
        raise Overtaken
    return bool(row["pruned"])
