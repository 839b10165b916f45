"""Drops a thread's history."""

import asyncio
import re
from collections import defaultdict

import orjson

from threadgate.checkpoints.layout import LAYOUT_SQL, Layout, Outline
from threadgate.checkpoints.rewriting import IS_DELTA, Rewriter, take_thread
from threadgate.db.pool import Database
from threadgate.db.writer import FenceLost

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
    thread = await take_thread(db, thread_id)
    try:
        return thread is not None and await _prune(thread)
    except FenceLost:
        return False


async def _results_for_parent(thread: Rewriter, layout: Layout) -> list[Outline]:
    calls = await thread.db.fetch(_CALLS_OF_UNFINISHED_PARENT, {"thread": thread.thread_id})
    named = {found.decode() for call in calls for found in _ID.findall(call["result"])}
    return [one for one in layout.namespaces.get("", {}).values() if one.id in named]


async def _prune(thread: Rewriter) -> bool:
    (stored,) = await thread.db.fetch(LAYOUT_SQL, {"thread": thread.thread_id})
    layout = await asyncio.to_thread(Layout, stored["layout"])
    heads = [*layout.heads(), *await _results_for_parent(thread, layout)]
    kept = layout.needed_by(heads)
    addresses = {(one.namespace, one.id) for one in kept}
    blobs = {key for one in kept for key in one.blob_keys()}
    deltas = (await thread.find(IS_DELTA)).items()  # their bases are about to go
    staying = {key: size for key, size in deltas if (key in blobs if len(key) == 3 else key[:2] in addresses)}
    await thread.rewrite(staying, as_pieces=True)

    versions: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for namespace, channel, version in blobs:
        versions[namespace][channel][version] = None
    (row,) = await thread.db.fetch(
        "SELECT prune_checkpoints(%(thread)s, %(fence)s, %(ids)s::jsonb, %(versions)s::jsonb, %(heads)s::jsonb)"
        " AS pruned",
        {
            "thread": thread.thread_id,
            "fence": thread.fence,
            "ids": _ids_by_namespace(kept),
            "heads": _ids_by_namespace(heads),
            "versions": orjson.dumps(versions).decode(),
        },
    )
    return bool(row["pruned"])


def _ids_by_namespace(checkpoints: list[Outline]) -> str:
    # Objects, not arrays, which PostgreSQL would search from end to end for each row.
    ids: dict[str, dict[str, None]] = defaultdict(dict)
    for one in checkpoints:
        ids[one.namespace][one.id] = None
    return orjson.dumps(ids).decode()
