"""Reads a thread's history in pages of bounded size. Each checkpoint repeats the whole state, however large."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from psycopg import AsyncCursor
from psycopg.rows import DictRow

from threadgate.checkpoints.adopted import FROM_A_RUN, is_always_shown
from threadgate.checkpoints.deltas import Value, whole_size
from threadgate.checkpoints.reader import ExpandingCursor, ThreadReader, select_sql, values_in
from threadgate.db.functions import versioned
from threadgate.db.pool import retire

# A page ends with the first checkpoint that takes it past this.
_PAGE_BYTES = 4 * 1024 * 1024
_OLDEST_THAT_FITS = versioned(
    f"""
    SELECT min(checkpoint_id) FROM (
        SELECT checkpoint_id, sum(size) OVER (ORDER BY checkpoint_id DESC) - size AS bytes_before FROM (
            SELECT checkpoint_id,
                checkpoint_bytes(thread_id, checkpoint_ns, checkpoint_id, checkpoint -> 'channel_versions') AS size
            FROM checkpoints {{where}} ORDER BY checkpoint_id DESC LIMIT %s
        ) AS wanted
    ) AS sized WHERE bytes_before < {_PAGE_BYTES}
    """
).decode()
# Sizing every checkpoint of a long request again for each of its pages would take quadratic time.
_PAGE_CHECKPOINTS = 100


class _PageCursor(ExpandingCursor):
    """The query could count only stored bytes, and a delta may stand for far more."""

    rebuilt_bytes = 0

    async def fetchall(self) -> list[DictRow]:
        rows = await super().fetchall()
        # Only the stock query for a DeltaChannel's history gives rows with a `blob`.
        self.rebuilt_bytes += sum(len(row.get("blob") or b"") for row in rows)
        if self.rebuilt_bytes > 2 * _PAGE_BYTES:
            retire(self.connection)
        return rows

    def worth_expanding(self, rows: list[DictRow]) -> list[DictRow]:
        size, page = 0, []
        for row in rows:
            if size < _PAGE_BYTES:
                size += sum(whole_size(Value(entry[at].decode(), entry[at + 1])) for entry, at in values_in(row))
                page.append(row)
        if size > 2 * _PAGE_BYTES:
            retire(self.connection)
        return page


class HistoryReader(ThreadReader):
    """Reads a thread's history in pages. `alist` may stop after one checkpoint: go on with `before` until empty."""

    SELECT_SQL = select_sql(as_stored=True)
    cursor_class = _PageCursor
    _rebuilt_bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether the page must end here. A DeltaChannel is in no checkpoint's size: LangGraph rebuilds it for each."""
        return self._rebuilt_bytes >= _PAGE_BYTES

    @asynccontextmanager
    async def open_cursor(self) -> AsyncIterator[AsyncCursor[DictRow]]:
        async with super().open_cursor() as cursor:
            yield cursor
            self._rebuilt_bytes += cast(_PageCursor, cursor).rebuilt_bytes

    def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        self._limit = min(options.get("limit") or _PAGE_CHECKPOINTS, _PAGE_CHECKPOINTS)
        self._could_guess_config = not all(map(is_always_shown, options.get("filter") or ()))
        return super().alist(config, **options)

    def narrow(self, where: str, values: list[Any]) -> tuple[str, list[Any]]:
        where, values = super().narrow(where, values)
        where += f" AND {FROM_A_RUN}" if self._could_guess_config else ""
        bounded = f"{where} AND checkpoint_id >= ({_OLDEST_THAT_FITS.format(where=where)})"
        return bounded, [*values, *values, self._limit]
