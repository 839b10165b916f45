"""LangGraph's PostgreSQL saver and store, on connections that a subclass supplies."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.store.base import PutOp
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.postgres.base import Migration
from psycopg import AsyncCursor
from psycopg.rows import DictRow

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

    def _cursor(self, *, pipeline: bool = False) -> OpenCursor:  # type: ignore[override]
        return self.open_cursor()

    def _search_where(self, config: Any, filter: Any, before: Any = None) -> tuple[str, list[Any]]:
        return self.narrow(*super()._search_where(config, filter, before))

    async def _load_checkpoint_tuple(self, value: DictRow) -> CheckpointTuple:
        return await self.load_row(value)


class ExactStore(AsyncPostgresStore):
    # An approximate index finds the nearest items of all users and filters afterwards, and so loses a user's own.
    VECTOR_MIGRATIONS = tuple(
        Migration("SELECT 1") if "store_vectors_embedding_idx" in step.sql else step
        for step in AsyncPostgresStore.VECTOR_MIGRATIONS
    )

    def _ensure_task(self) -> None:
        """The stock store starts a task that batches calls. Only `abatch` is used here, which needs none."""


class StockStore(ExactStore):
    # If so, a search gives `{}` for each value.
    finds_keys_only = False

    @abstractmethod
    def open_cursor(self) -> OpenCursor: ...

    async def statements_for(self, op: PutOp) -> list[Statement]:
        """What the stock store would send: the item's statement, and then its vectors' if it has any."""
        statements = _Statements()
        await self._batch_put_ops([(0, op)], cast(Any, statements))
        return statements

    def _prepare_batch_search_queries(self, search_ops: Any) -> Any:
        queries, to_embed = super()._prepare_batch_search_queries(search_ops)
        if self.finds_keys_only:
            queries = [(query.replace("store.value,", "'{}'::jsonb AS value,"), params) for query, params in queries]
        return queries, to_embed

    def _cursor(self, *, pipeline: bool = False) -> OpenCursor:  # type: ignore[override]
        return self.open_cursor()


class _Statements(list[Statement]):
    """Stands in for a cursor."""

    async def execute(self, query: str, params: Sequence[Any]) -> None:
        self.append((query, params))
