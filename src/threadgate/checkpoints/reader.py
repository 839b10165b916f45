"""Reads one thread's checkpoints from the stock saver's tables, with each value whole again."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any, Protocol, Self, cast

import orjson
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg import AsyncCursor
from psycopg.errors import DataCorrupted
from psycopg.pq import Format
from psycopg.rows import DictRow

from threadgate.checkpoints.adopted import without_config
from threadgate.checkpoints.deltas import PREFIX, MissingBase, Value, expand
from threadgate.checkpoints.fidelity import FaithfulLoader
from threadgate.checkpoints.serde import StrictSerializer
from threadgate.content.reading import MissingPiece, read_values
from threadgate.content.writing import REFERENCE_TYPE
from threadgate.db.batch import Batcher, in_order
from threadgate.db.functions import versioned
from threadgate.db.pool import Connection, Database, Row, until_available, without_retry
from threadgate.langgraph_adapter.postgres import StockSaver

_DELTA = PREFIX.encode()
_PARTIAL = _DELTA, REFERENCE_TYPE.encode()
# Keys that prune_checkpoints adds: to a checkpoint that stays only so that a later one's DeltaChannel can be rebuilt,
# and to that later one. The former's own values may be incomplete, so it counts as gone.
_PRUNED, _PARENT_PRUNED = "pruned", "parent_pruned"

# Each value is found by its primary key, so a read costs the same however long the history is.
_COLUMNS = """
    c.thread_id, c.checkpoint_ns, c.checkpoint_id, c.parent_checkpoint_id, c.checkpoint, c.metadata,
    values_at_versions(c.thread_id, c.checkpoint_ns, c.checkpoint -> 'channel_versions', {as_stored}) AS channel_values,
    (SELECT array_agg(ARRAY[convert_to(w.task_id, 'UTF8'), convert_to(w.channel, 'UTF8')]
                      || type_and_data(w.thread_id, w.type, w.blob, {as_stored})
                      || ARRAY[convert_to(w.task_path, 'UTF8'), convert_to(w.idx::text, 'UTF8')])
     FROM checkpoint_writes AS w
     WHERE (w.thread_id, w.checkpoint_ns, w.checkpoint_id) = (c.thread_id, c.checkpoint_ns, c.checkpoint_id)
    ) AS pending_writes
"""
_NEWEST = f"""
    SELECT wanted.number, {_COLUMNS.format(as_stored=False)}
    FROM jsonb_array_elements(%(wanted)s::jsonb) WITH ORDINALITY AS wanted (key, number), LATERAL (
        SELECT * FROM checkpoints WHERE thread_id = wanted.key ->> 0 AND checkpoint_ns = wanted.key ->> 1
        ORDER BY checkpoint_id DESC LIMIT 1
    ) AS c
"""
_TRIES_BESIDE_A_PRUNE = 3


async def create_tables(conn: Connection) -> None:
    await AsyncPostgresSaver(conn).setup()


def select_sql(*, as_stored: bool) -> str:
    """`as_stored` leaves references to the cursor. That takes a second query, which pays if many rows share pieces."""
    return versioned(f"SELECT {_COLUMNS.format(as_stored=as_stored)} FROM checkpoints AS c ").decode()


def values_in(row: Row) -> list[tuple[list[bytes], int]]:
    """Each entry of the row that holds a value, and where in it the type is. The data follows the type."""
    return [(one, at) for name, at in (("channel_values", 1), ("pending_writes", 2)) for one in row.get(name) or ()]


def _has_deltas(row: Row) -> bool:
    return any(entry[at].startswith(_DELTA) for entry, at in values_in(row))


class ExpandingCursor(AsyncCursor[DictRow]):
    """Hands the stock saver's code whole values in place of deltas and references."""

    thread_id: str

    async def fetchone(self) -> DictRow | None:
        return next(iter(await self.fetchall()), None)

    def worth_expanding(self, rows: list[DictRow]) -> list[DictRow]:
        return rows

    async def fetchall(self) -> list[DictRow]:
        rows = self.worth_expanding(await super().fetchall())
        if entries := [(entry, at) for row in rows for entry, at in values_in(row) if entry[at].startswith(_PARTIAL)]:
            stored = [Value(entry[at].decode(), entry[at + 1]) for entry, at in entries]
            for (entry, at), value in zip(entries, await self._whole(stored), strict=True):
                entry[at : at + 2] = value.type.encode(), value.data
        # Only the stock query for a DeltaChannel's history gives rows with a `type`.
        if plain := [row for row in rows if (row.get("type") or "").startswith((PREFIX, REFERENCE_TYPE))]:
            stored = [Value(row["type"], row["blob"]) for row in plain]
            for row, value in zip(plain, await self._whole(stored), strict=True):
                row["type"], row["blob"] = value
        return rows

    async def _whole(self, stored: list[Value]) -> list[Value]:
        if references := {one.data for one in stored if one.type.startswith(REFERENCE_TYPE)}:
            data = await read_values(self.connection, self.thread_id, references)
            stored = [
                Value(one.type.removeprefix(REFERENCE_TYPE), data[one.data])
                if one.type.startswith(REFERENCE_TYPE)
                else one
                for one in stored
            ]
        return await expand(self.connection, self.thread_id, stored)


class Checkpoints:
    """What the savers of one process share."""

    def __init__(self, db: Database, serde: StrictSerializer) -> None:
        self.db, self.serde = db, serde
        self.lenient_serde = SimpleNamespace(loads_typed=serde.loads_for_display, dumps_typed=serde.dumps_typed)
        self.newest: Batcher[tuple[str, str], Row | None] = Batcher(self._read_newest)

    async def _read_newest(self, wanted: Sequence[tuple[str, str]]) -> list[Row | None]:
        rows = await self.db.fetch(_NEWEST, {"wanted": orjson.dumps(wanted).decode()})
        return in_order(rows, len(wanted))


class Upgrade(Protocol):
    """Gives a checkpoint of an earlier state_version the fields that its graph has today."""

    def is_due(self, metadata: dict[str, Any]) -> bool: ...

    def is_ahead(self, metadata: dict[str, Any]) -> bool: ...

    def for_display(self, saved: CheckpointTuple) -> CheckpointTuple: ...


class ThreadReader(StockSaver):
    """A saver that sees one thread, whatever a config names, and cannot write."""

    SELECT_SQL = select_sql(as_stored=False)
    cursor_class = ExpandingCursor
    names_pruned_parents = False
    hides_adopted_config = True
    aput = BaseCheckpointSaver.aput
    aput_writes = BaseCheckpointSaver.aput_writes
    adelete_thread = BaseCheckpointSaver.adelete_thread
    aprune = BaseCheckpointSaver.aprune

    def __init__(
        self, checkpoints: Checkpoints, thread_id: str, *, patient: bool = False, upgrade: Upgrade | None = None
    ) -> None:
        """A `patient` saver waits out a database outage."""
        super().__init__()
        self.serde = cast(SerializerProtocol, checkpoints.lenient_serde)
        self.thread_id = thread_id
        self._checkpoints, self._upgrade = checkpoints, upgrade
        self._attempt = until_available if patient else without_retry

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        return self  # the serializer has its own

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self._even_if_pruned(config)
        return None if saved and _PRUNED in saved.checkpoint else saved

    async def _even_if_pruned(self, config: RunnableConfig) -> CheckpointTuple | None:
        wanted = self._own(config)
        if not wanted.get("checkpoint_id"):
            row = await self._newest_row(wanted.get("checkpoint_ns", ""))
            if row is None:
                return None
            if row["checkpoint"]["v"] >= 4 and not _has_deltas(row):  # older formats and deltas need a second query
                return await self.load_row(row)
        return await self._read(lambda: AsyncPostgresSaver.aget_tuple(self, config))

    async def _newest_row(self, namespace: str) -> Row | None:
        return await self._attempt(lambda: self._checkpoints.newest.submit((self.thread_id, namespace)))

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        config = config or {"configurable": {"thread_id": self.thread_id}}
        self._own(config)

        async def read_all() -> list[CheckpointTuple]:
            # The stock generator holds its connection while it is suspended.
            return [saved async for saved in AsyncPostgresSaver.alist(self, config, **options)]

        for saved in await self._read(read_all):
            yield saved

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        self._own(options["config"])
        return await self._read(lambda: AsyncPostgresSaver.aget_delta_channel_history(self, **options))

    async def load_row(self, row: DictRow) -> CheckpointTuple:
        if self.hides_adopted_config:
            row["metadata"] = without_config(row["metadata"])
        saved = await super().load_row(row)
        if self._upgrade and not row["checkpoint_ns"] and self._upgrade.is_due(row["metadata"]):
            load = FaithfulLoader(self._checkpoints.serde).loads_typed  # a migration needs what a class has dropped
            for name, kind, data in row["channel_values"] or ():
                if kind != b"empty":
                    saved.checkpoint["channel_values"][name.decode()] = load((kind.decode(), data))
            saved = self._upgrade.for_display(saved)
        if _PARENT_PRUNED in saved.checkpoint and not self.names_pruned_parents:
            saved = saved._replace(parent_config=None)
        return saved

    def narrow(self, where: str, values: list[Any]) -> tuple[str, list[Any]]:
        return f"{where} AND NOT checkpoint ? '{_PRUNED}'", values

    async def _read[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """A prune may come between two queries of one read. What is missing for good is damage, and is reported."""
        for _ in range(_TRIES_BESIDE_A_PRUNE - 1):
            with suppress(MissingBase, MissingPiece, DataCorrupted):
                return await self._attempt(attempt)
        return await self._attempt(attempt)

    @asynccontextmanager
    async def open_cursor(self) -> AsyncIterator[AsyncCursor[DictRow]]:
        async with self._checkpoints.db.connection() as conn, self.cursor_class(conn) as cursor:
            cursor.format, cursor.thread_id = Format.BINARY, self.thread_id
            yield cursor

    def _own(self, config: RunnableConfig) -> dict[str, Any]:
        configurable = config["configurable"]
        if configurable["thread_id"] != self.thread_id:
            raise PermissionError("A graph can use the checkpoints of its own thread only.")
        return configurable
