"""Searches the tables of LangGraph's store.

Its own query compares numbers as text, and takes a fixed number of vectors before it groups and pages them, which
loses the items of later pages.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from langgraph.store.base import SearchItem, SearchOp

from threadgate.db.pool import Database
from threadgate.memory.filters import Filter

# By `distance_type`: a higher score is nearer.
_SCORES = {
    "cosine": "1 - (embedding <=> {})",
    "l2": "-(embedding <-> {})",
    "inner_product": "-(embedding <#> {})",
}


def vector_text(vector: Sequence[float]) -> str:
    return orjson.dumps([float(number) for number in vector]).decode()


def vector_type(index: Mapping[str, Any]) -> str:
    return "halfvec" if index.get("ann_index_config", {}).get("vector_type") == "halfvec" else "vector"


async def search_items(
    db: Database,
    op: SearchOp,
    near: Sequence[float] | None,
    index: Mapping[str, Any],
    *,
    omit_expired: bool,
    with_values: bool,
) -> list[SearchItem]:
    """With `near`, the items that have a vector, by their nearest one. Otherwise all, the last updated first."""
    wanted, prefix = Filter(op.filter or {}), ".".join(op.namespace_prefix)
    score, vectors = "NULL::float8", ""
    if near is not None:
        each = _SCORES.get(index.get("distance_type", ""), _SCORES["cosine"]).format(f"%(near)s::{vector_type(index)}")
        # An older vector is of a value that a server without the index, or LangGraph's own store, has replaced.
        # A zero vector has no cosine, and NaN would sort first.
        score, vectors = (
            "score",
            f"""
            JOIN LATERAL (
                SELECT max(coalesce(nullif({each}, 'NaN'), 0)) AS score FROM store_vectors AS vectors
                WHERE (vectors.prefix, vectors.key) = (store.prefix, store.key)
                    AND vectors.updated_at >= store.updated_at
            ) AS nearest ON score IS NOT NULL
        """,
        )
    value = "value" if with_values else "'{}'::jsonb"
    order = "ORDER BY score DESC, updated_at DESC, prefix, key"
    rows = await db.fetch(
        f"""
        WITH found AS (
            SELECT prefix, key, {value} AS value, created_at, updated_at, {score} AS score FROM store {vectors}
            WHERE (prefix = %(prefix)s OR prefix LIKE %(below)s) AND {wanted.condition}
                {"AND (expires_at IS NULL OR expires_at > now())" if omit_expired else ""}
            {order} LIMIT %(limit)s OFFSET %(offset)s
        ), refreshed AS (
            UPDATE store SET expires_at = now() + ttl_minutes * interval '1 minute' FROM found
            WHERE %(refresh)s AND (store.prefix, store.key) = (found.prefix, found.key) AND ttl_minutes IS NOT NULL
        )
        SELECT * FROM found {order}
        """,
        wanted.params
        | {"prefix": prefix, "below": re.sub(r"[\\%_]", r"\\\g<0>", prefix) + ".%", "limit": op.limit}
        | {"offset": op.offset, "refresh": bool(op.refresh_ttl), "near": None if near is None else vector_text(near)},
    )
    return [SearchItem(namespace=tuple(row.pop("prefix").split(".")), **row) for row in rows]
