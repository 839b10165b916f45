"""Drops a thread's history."""

import re
from collections import defaultdict

import orjson

from threadgate.checkpoints.deltas import Key
from threadgate.checkpoints.layout import Checkpoint
from threadgate.checkpoints.rewriting import Overtaken, Rewriter, rewrite
from threadgate.db.pool import Database

# The fence stops a state edit that is under way, which may be building on a checkpoint that is about to go.
_TAKE_FENCE = (
    "UPDATE threads SET fence = nextval('fences') WHERE thread_id = %(thread)s AND open_runs = 0 RETURNING fence"
)
# A parent records a call's result as the id of its child's checkpoint, and reads that again when it goes on.
_CALLS_OF_UNFINISHED_PARENT = """
    SELECT result FROM threads AS child
    JOIN threads AS parent ON parent.thread_id = child.parent_id JOIN effects ON effects.thread_id = parent.thread_id
    WHERE child.thread_id = %(thread)s AND starts_with(effect_id, 'child:') AND result IS NOT NULL
      AND (parent.open_runs > 0 OR parent.status <> 'idle'
           OR EXISTS (SELECT FROM pauses WHERE pauses.thread_id = parent.thread_id))
"""
_ID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


async def keep_latest(db: Database, thread_id: str) -> bool:
    """Keep only what the thread's current state needs. False, with nothing dropped, if it is busy or does not exist."""
    taken = await db.fetch_one(_TAKE_FENCE, {"thread": thread_id})
    if taken is None:
        return False
    return bool(await rewrite(db, thread_id, lambda thread: _prune(thread, taken["fence"])))


async def _results_for_parent(thread: Rewriter) -> list[Checkpoint]:
    calls = await thread.db.fetch(_CALLS_OF_UNFINISHED_PARENT, {"thread": thread.thread_id})
    named = {found.decode() for call in calls for found in _ID.findall(call["result"])}
    return [one for one in thread.layout.namespaces.get("", {}).values() if one.id in named]


async def _prune(thread: Rewriter, fence: int) -> bool:
    layout = thread.layout
    heads = [*layout.heads(), *await _results_for_parent(thread)]
    kept = layout.needed_by(heads)
    addresses = {(one.namespace, one.id) for one in kept}
    blobs = {key for one in kept for key in one.blob_keys()}
    losing_base: set[Key] = {
        key for key, stored in layout.stored() if stored.base not in blobs and (key in blobs or key[:2] in addresses)
    }
    await thread.make_whole(losing_base | layout.current_keys())

    versions: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for namespace, channel, version in blobs:
        versions[namespace][channel][version] = None
    (row,) = await thread.db.fetch(
        "SELECT prune_checkpoints(%(thread)s, %(fence)s, %(seen)s, %(ids)s::jsonb, %(versions)s::jsonb,"
        " %(heads)s::jsonb) AS pruned",
        {
            "thread": thread.thread_id,
            "fence": fence,
            "seen": thread.generation,
            "ids": _ids_by_namespace(kept),
            "heads": _ids_by_namespace(heads),
            "versions": orjson.dumps(versions).decode(),
        },
    )
    if row["pruned"] is None:
        raise Overtaken
    return bool(row["pruned"])


def _ids_by_namespace(checkpoints: list[Checkpoint]) -> str:
    # Objects, not arrays, which PostgreSQL would search from end to end for each row.
    ids: dict[str, dict[str, None]] = defaultdict(dict)
    for one in checkpoints:
        ids[one.namespace][one.id] = None
    return orjson.dumps(ids).decode()
