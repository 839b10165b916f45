"""LangGraph's PostgreSQL saver and store, on connections that a subclass supplies."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, cast, override

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.store.base import PutOp
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.postgres.base import Migration
from psycopg import AsyncCursor
from psycopg.rows import DictRow
from psycopg.types.json import Jsonb

OpenCursor = AbstractAsyncContextManager[AsyncCursor[DictRow]]
Statement = tuple[str, Sequence[Any]]


class StockSaver(AsyncPostgresSaver):
    def __init__(self) -> None:
        # The stock constructor sets up a connection, which `open_cursor` replaces.
        self.loop = asyncio.get_running_loop()

    @abstractmethod
    def open_cursor(self) -> OpenCursor: ...

    def narrow(self, where: str, values: list[Any]) -> tuple[str, list[Any]]:
        """The WHERE clause with which `alist` selects checkpoints, and its parameters."""
        return where, values

    async def load_row(self, row: DictRow) -> CheckpointTuple:
        """Decodes a row of `SELECT_SQL`."""
        # The stock method hops to a thread for the writes, which costs more than decoding them.
        saved = await super()._load_checkpoint_tuple(row | {"pending_writes": None})
        return saved._replace(pending_writes=self._load_writes(row["pending_writes"]))

    @override
    def _cursor(self, *, pipeline: bool = False) -> OpenCursor:  # type: ignore[override]
        return self.open_cursor()

    @override
    def _search_where(self, config: Any, filter: Any, before: Any = None) -> tuple[str, list[Any]]:
        return self.narrow(*super()._search_where(config, filter, before))

    @override
    async def _load_checkpoint_tuple(self, value: DictRow) -> CheckpointTuple:
        return await self.load_row(value)


class ExactStore(AsyncPostgresStore):
    # An approximate index finds the nearest items of all users and filters afterwards, and so loses a user's own.
    VECTOR_MIGRATIONS = tuple(
        Migration("SELECT 1") if "store_vectors_embedding_idx" in step.sql else step
        for step in AsyncPostgresStore.VECTOR_MIGRATIONS
    )

    @override
    def _ensure_task(self) -> None:
        """The stock store starts a task that batches calls. Only `abatch` is used here, which needs none."""


class StockStore(ExactStore):
    @abstractmethod
    def open_cursor(self) -> OpenCursor: ...

    async def statement_for(self, op: PutOp) -> tuple[Statement, dict[str, Sequence[float]]]:
        """What the stock store would send for the item, and the vectors that it would store, by field."""
        statements = _Statements()
        # Graphs store bare strings and lists too, which the stock store refuses.
        is_bare = op.value is not None and not isinstance(op.value, Mapping)
        await self._batch_put_ops(
            [(0, op._replace(value={"value": op.value}) if is_bare else op)], cast(Any, statements)
        )
        item, *vectors = statements
        if is_bare:
            item = item[0], [Jsonb(op.value) if isinstance(one, Jsonb) else one for one in item[1]]
        rows = vectors[0][1] if vectors else ()  # flat, with four values to a row: prefix, key, field and vector
        return item, dict(zip(rows[2::4], rows[3::4], strict=True))

    @override
    def _cursor(self, *, pipeline: bool = False) -> OpenCursor:  # type: ignore[override]
        return self.open_cursor()


class _Statements(list[Statement]):
    """Stands in for a cursor."""

    async def execute(self, query: str, params: Sequence[Any]) -> None:
        self.append((query, params))
