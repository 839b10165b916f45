"""Reads a page of rows whose values may be large. A large row is read alone, when its turn comes."""

from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from threadgate.db.functions import versioned
from threadgate.db.pool import Database, Row, retire

# What the first statement may return of the large columns, divided evenly among the rows that it asks for.
_PAGE_BYTES = 2 * 1024 * 1024
_SMALL_ROW_BYTES = 1024
_HUGE_ROW_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class ListedColumns:
    small: str
    jsonb: tuple[str, ...]
    bytea: tuple[str, ...]
    # FROM and WHERE for reading one row again, if it may still be seen. `%(row_NAME)s` is a small column of that row.
    one_row: str
    # Columns of a thread's row that hold JSON or a reference to its pieces.
    references: tuple[str, ...] = ()

    @property
    def large(self) -> dict[str, str]:
        """The expression that reads each large column."""
        plain = {name: name for name in (*self.jsonb, *self.bytea)}
        return plain | {name: f"whole_json(thread_id, {name})" for name in self.references}

    def of_page(self, query: str) -> str:
        """Selects from the rows of `query`, with `{}` for each large column of a row that is too large."""
        # The sizes as stored cost nothing, but jsonb may be compressed.
        in_bytea = [f"coalesce(octet_length({name}), 0)" for name in self.bytea]
        in_bytea += [f"json_bytes({name})" for name in self.references]
        stored = " + ".join([*in_bytea, *(f"pg_column_size({name})" for name in self.jsonb)])
        whole = " + ".join([*in_bytea, *(f"octet_length({name}::text)" for name in self.jsonb)])
        large = (f"CASE WHEN too_large THEN '{{}}' ELSE {read} END AS {name}" for name, read in self.large.items())
        return f"""
            SELECT {self.small}, {", ".join(large)}, too_large FROM (
                SELECT *, {stored} > %(row_bytes)s OR {whole} > %(row_bytes)s AS too_large
                FROM ({query}) AS page OFFSET 0
            ) AS sized
        """


@dataclass(frozen=True, slots=True)
class Listing:
    """A page. Iterating gives its rows whole, except for those that have been deleted since."""

    rows: list[Row]
    # The positions of the rows whose large columns are still to be read.
    unread: frozenset[int]
    _db: Database
    _columns: ListedColumns
    _params: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self.rows)

    async def __aiter__(self) -> AsyncIterator[Row]:
        for position in range(len(self.rows)):
            if row := await self.whole(position):
                yield row

    async def whole(self, position: int) -> Row | None:
        row, columns = self.rows[position], self._columns
        if position not in self.unread:
            return row
        selected = ", ".join(f"{read} AS {name}" for name, read in columns.large.items())
        query = f"SELECT {selected} FROM {columns.one_row}"
        params = {**self._params, **{f"row_{name}": value for name, value in row.items()}}
        async with self._db.connection() as conn, conn.cursor(binary=True) as cursor:
            large = await (await cursor.execute(versioned(query), params)).fetchone()
            if large is None or (result := cursor.pgresult) is None:
                return None
            if sum(len(result.get_value(0, column) or b"") for column in range(result.nfields)) > _HUGE_ROW_BYTES:
                retire(conn)
        return row | large


async def read_listing(
    db: Database, columns: ListedColumns, query: str, params: Mapping[str, Any], wanted: Collection[str] | None = None
) -> Listing:
    """`query` has all the columns, and `params` its `limit` if it has one. Large rows are read only if `wanted`."""
    row_bytes = max(_SMALL_ROW_BYTES, _PAGE_BYTES // params.get("limit", _PAGE_BYTES))
    rows = await db.fetch(columns.of_page(query), {**params, "row_bytes": row_bytes})
    unread = frozenset(position for position, row in enumerate(rows) if row.pop("too_large"))
    if wanted and set(wanted).isdisjoint(columns.large):
        unread = frozenset()
    return Listing(rows, unread, db, columns, params)
