"""LangGraph's Postgres store, and the view of it that one user gets."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, cast

import orjson
from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
)
from psycopg import AsyncCursor
from psycopg.errors import ObjectNotInPrerequisiteState
from psycopg.rows import DictRow

from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Connection, Database, Row, execute, until_available, without_retry
from threadgate.db.writer import FenceLost, ThreadWriter
from threadgate.encoding import dumps_whole
from threadgate.langgraph_adapter.postgres import ExactStore, StockStore
from threadgate.memory.search import search_items, vector_text, vector_type

Namespace = tuple[str, ...]
_RUN_IS_OVER = "The run that this store belongs to has ended, so it can no longer change memory."
_NEVER = float("-inf")
_SHORTEST_TTL = 1e-5  # minutes. The stock store writes less with an exponent, which PostgreSQL's intervals refuse
_LISTED = ListedColumns(
    "prefix, key, created_at, updated_at, score",
    ("value",),
    (),
    "store WHERE prefix = %(row_prefix)s AND key = %(row_key)s",
)
_FOUND_ITEMS = """
    SELECT store.*, score FROM unnest(%(prefixes)s::text[], %(keys)s::text[], %(scores)s::float8[])
        WITH ORDINALITY AS found (prefix, key, score, position),
        LATERAL (SELECT * FROM store WHERE prefix = found.prefix AND key = found.key OFFSET 0) AS store
    ORDER BY position
"""


class _PooledStore(StockStore):
    db: Database

    @asynccontextmanager
    async def open_cursor(self) -> AsyncIterator[AsyncCursor[DictRow]]:
        async with self.db.connection() as conn, conn.cursor(binary=True) as cursor:
            yield cursor

    async def write(self, op: PutOp, writer: ThreadWriter | None) -> None:
        """Changes an item and its vectors in one statement, which fails if `writer` has lost its thread."""
        (query, params), vectors = await self.statement_for(op)
        results, params = ["prefix, key"], [*params]
        if writer:
            results.append("require_fence(%s, %s)")
            params += [writer.thread_id, writer.fence]
        if self.index_config:
            results.append("drop_vectors_of(prefix, key)")
        query = f"{query} RETURNING {', '.join(results)}"
        if vectors:
            query = f"""
                WITH item AS ({query}) INSERT INTO store_vectors (prefix, key, field_name, embedding)
                SELECT prefix, key, field_name, embedding::{vector_type(self.index_config or {})}
                FROM item, unnest(%s::text[], %s::text[]) AS embedded (field_name, embedding)
            """
            params += [list(vectors), list(map(vector_text, vectors.values()))]
        try:
            async with self.db.connection() as conn:
                await execute(conn, query, params)
        except ObjectNotInPrerequisiteState:
            raise FenceLost(_RUN_IS_OVER) from None

    async def find(self, op: SearchOp, *, with_values: bool) -> list[SearchItem]:
        near = await self.embeddings.aembed_query(op.query) if op.query and self.embeddings else None
        omit_expired = bool(self.ttl_config and self.ttl_config.get("omit_expired"))
        return await search_items(
            self.db, op, near, self.index_config or {}, omit_expired=omit_expired, with_values=with_values
        )


class Memory:
    def __init__(self, db: Database, shared: frozenset[str], index: dict[str, Any] | None, ttl: dict[str, Any] | None):
        self.shared = shared
        self._options: dict[str, Any] = {"index": index, "ttl": ttl}
        self._db = db
        self.backend: _PooledStore

    def open(self) -> None:
        # Values arrive decoded. The stock store would decode one that is not an object a second time.
        self.backend = _PooledStore(
            cast(Connection, None), deserializer=lambda value: cast(Any, value), **self._options
        )
        self.backend.db = self._db

    async def create_tables(self, conn: Connection) -> None:
        await ExactStore(conn, **self._options).setup()

    def of(
        self, tenant_id: str, user_id: str, *, patient: bool = False, writer: ThreadWriter | None = None
    ) -> ScopedStore:
        """A `patient` store waits out a database outage. With a `writer`, it writes only while that has its fence."""
        return ScopedStore(self, tenant_id, user_id, patient, writer)

    async def expire_once(self) -> int:
        return await self.backend.sweep_ttl()


def scope_label(name: str) -> str:
    """Ids may hold dots and pattern characters, which mean something in a namespace. A digest holds none."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


class ScopedStore(BaseStore):
    """Every namespace lies under the tenant and user, or under the tenant alone if policy shares its first label."""

    supports_ttl = True
    _DEPTH = 2

    def __init__(
        self, memory: Memory, tenant_id: str, user_id: str, patient: bool, writer: ThreadWriter | None
    ) -> None:
        self._memory, self._tenant_id, self._user_id, self._writer = memory, tenant_id, user_id, writer
        self._attempt = until_available if patient else without_retry
        self.ttl_config = memory.backend.ttl_config

    @property
    def owner(self) -> tuple[str, str]:
        return self._tenant_id, self._user_id

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        loop = self._memory.backend.loop
        if asyncio._get_running_loop() is loop:
            raise asyncio.InvalidStateError(
                "In an async node, use the store's async methods, such as `await store.aget`."
            )
        return asyncio.run_coroutine_threadsafe(self.abatch(ops), loop).result()

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        loop = self._memory.backend.loop
        if asyncio.get_running_loop() is not loop:  # a sync node that runs a loop of its own
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.abatch(ops), loop))
        return [await self._apply(op) for op in ops]

    async def _apply(self, op: Op) -> Result:
        if isinstance(op, ListNamespacesOp):
            return await self._list(op)
        if isinstance(op, SearchOp):
            return [self._unscoped(item) for item in await self._search(op, with_values=True)]
        (root,) = self._roots(op.namespace or ("",))
        if isinstance(op, PutOp) and op.value is not None:
            op = op._replace(value=_storable(op.value), ttl=op.ttl and max(op.ttl, _SHORTEST_TTL))
        found = await self._run(op._replace(namespace=(*root, *op.namespace)))
        return self._unscoped(found) if isinstance(op, GetOp) and found else None

    async def listing(self, op: SearchOp) -> Listing:
        """Searches as `asearch` does, but does not read large values all at once. The rows are for `item_json`."""
        found = await self._search(op, with_values=False)
        params = {
            "prefixes": [".".join(item.namespace) for item in found],
            "keys": [item.key for item in found],
            "scores": [item.score for item in found],
            "limit": op.limit,
        }
        return await read_listing(self._memory.backend.db, _LISTED, _FOUND_ITEMS, params)

    async def _search(self, op: SearchOp, *, with_values: bool) -> list[SearchItem]:
        roots = self._roots(op.namespace_prefix)
        op = op._replace(filter=op.filter and _storable(op.filter))
        page = op if len(roots) == 1 else op._replace(limit=op.offset + op.limit, offset=0)
        items: list[SearchItem] = []
        for root in roots:
            scoped = page._replace(namespace_prefix=(*root, *op.namespace_prefix))
            items += await self._attempt(partial(self._memory.backend.find, scoped, with_values=with_values))
        if len(roots) > 1:
            items.sort(key=lambda item: (_NEVER if item.score is None else item.score, item.updated_at), reverse=True)
            items = items[op.offset : op.offset + op.limit]
        return items

    async def _list(self, op: ListNamespacesOp) -> Result:
        found: set[Namespace] = set()
        for root in self._roots(()):
            conditions = [MatchCondition("prefix", root)]
            for kind, path in op.match_conditions or ():
                # A suffix of wildcards must not reach into the scope's own labels.
                conditions.append(MatchCondition("prefix", (*root, *(path if kind == "prefix" else "*" * len(path)))))
                if kind == "suffix":
                    conditions.append(MatchCondition(kind, path))
            depth = None if op.max_depth is None else op.max_depth + self._DEPTH
            namespaces = await self._run(ListNamespacesOp(tuple(conditions), depth, op.offset + op.limit, 0))
            found.update(namespace[self._DEPTH :] for namespace in namespaces)
        return sorted(found)[op.offset : op.offset + op.limit]

    def _roots(self, namespace: Namespace) -> list[Namespace]:
        tenant = scope_label(self._tenant_id)
        own, shared = (tenant, scope_label(self._user_id)), (tenant, "shared")
        if namespace:
            return [shared if namespace[0] in self._memory.shared else own]
        return [own, *([shared] if self._memory.shared else [])]

    def _unscoped(self, item: Item) -> Item:
        item.namespace = item.namespace[self._DEPTH :]
        return item

    async def _run(self, op: Op) -> Any:
        if isinstance(op, PutOp):
            if self._writer and self._writer.lost:  # known already, so nothing is sent to be embedded
                raise FenceLost(_RUN_IS_OVER)
            return await self._attempt(lambda: self._memory.backend.write(op, self._writer))
        return (await self._attempt(lambda: self._memory.backend.abatch([op])))[0]


def item_json(row: Row) -> dict[str, Any]:
    shown = {name: value for name, value in row.items() if name != "prefix"}
    return {"namespace": row["prefix"].split(".")[ScopedStore._DEPTH :], **shown}


def _storable(value: Any) -> Any:
    """The value as plain JSON. jsonb cannot hold NUL, which tool output often does. U+FFFD shows where one was."""
    text = dumps_whole(value)
    plain = orjson.loads(text)
    return _without_nul(plain) if b"\\u0000" in text else plain


def _without_nul(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_nul(key): _without_nul(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nul(item) for item in value]
    return value.replace("\x00", "\ufffd") if isinstance(value, str) else value
