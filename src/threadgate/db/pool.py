"""Connections to PostgreSQL, direct or through a transaction-mode pooler."""

import asyncio
import select
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import orjson
import psycopg
from psycopg import sql
from psycopg.abc import Params
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row
from psycopg.types.json import set_json_loads
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from threadgate.db.functions import versioned
from threadgate.db.health import DatabaseHealth
from threadgate.db.run_requests import RUN_HAS_ENDED, active_guard
from threadgate.db.shares import PoolShares
from threadgate.errors import RunNotFound, StartupError, Unavailable
from threadgate.settings import Settings

Row = dict[str, Any]
Connection = psycopg.AsyncConnection[DictRow]

# A peer that has vanished is noticed in seconds, not in the kernel's quarter of an hour.
_CONNECTION_DEFAULTS = {
    "application_name": "threadgate",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "client_encoding": "UTF8",
}
_STARTUP_WAIT_SECONDS = 10
_RETRY_SECONDS = 0.2


class ConnectionLost(Unavailable):
    """The database connection broke during the request, which may or may not have been applied."""


async def until_available[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again until the database is back. Runs wait out an outage this way; a request gets a 503 instead."""
    while True:
        try:
            return await attempt()
        except Unavailable:
            await asyncio.sleep(_RETRY_SECONDS)


async def without_retry[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """The counterpart of `until_available`, for code that serves both runs and requests."""
    return await attempt()


def retire(conn: Connection) -> None:
    """Have the pool replace a connection that has read a very large row. libpq never shrinks its buffer."""
    conn._expire_at = 0


async def execute(conn: Connection, query: str, params: Params | None) -> psycopg.AsyncCursor[DictRow]:
    """Run one statement. That of a graph's own request fails if its run has ended."""
    if (guard := active_guard()) is None:
        return await conn.execute(versioned(query), params, binary=True)
    try:
        async with conn.pipeline():  # one transaction that is sent whole, so a frozen process holds no lock
            check = versioned("SELECT require_running(%s, %s)")
            await conn.execute(check, [guard.tenant_id, guard.run_id], prepare=False)
            return await conn.execute(versioned(query), params, binary=True, prepare=False)
    except psycopg.Error as error:
        if error.sqlstate == RUN_HAS_ENDED:
            raise RunNotFound("The run that made this request has ended.") from None
        raise


class Database:
    def __init__(self, settings: Settings) -> None:
        try:
            self._options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(settings.database())
        except psycopg.ProgrammingError:
            raise StartupError(
                "THREADGATE_DATABASE_URL is not a PostgreSQL URL (postgresql://user@host/name)."
            ) from None
        self._options |= {"autocommit": True, "row_factory": dict_row}
        self.schema = settings.database_schema
        self.behind_pooler = False
        self.health = DatabaseHealth()
        self._size = settings.database_pool_size
        self._shares = PoolShares(self._size)
        self._pool: AsyncConnectionPool[Connection]

    async def open(self) -> None:
        async with await self._first_connection() as conn:
            await self._inspect(conn)
        # A pooler hands each statement to any of its backends, so nothing can be prepared or set on them.
        self._options["prepare_threshold"] = None if self.behind_pooler else 1
        self._pool = AsyncConnectionPool(
            kwargs=self._options,
            min_size=min(4, self._size),
            max_size=self._size,
            configure=self._configure,
            reconnect_timeout=1,  # give up early: the next request starts afresh, with no long back-off
            open=False,
        )
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    def connect_blocking(self) -> psycopg.Connection[DictRow]:
        conn: psycopg.Connection[DictRow] = psycopg.connect(**self._options)
        if statement := self._session_setup():
            conn.execute(statement)
        return conn

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        async with self._shares.holding_one():
            conn = await self._take()
            try:
                yield conn
            except psycopg.Error as error:
                if conn.broken or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    await conn.close()  # a read-only server is a primary that has just been demoted
                    raise ConnectionLost from error
                raise
            finally:
                await self._pool.putconn(conn)

    async def fetch(self, query: str, params: Mapping[str, Any] | None = None) -> list[Row]:
        """Run one statement, which commits by itself."""
        async with self.connection() as conn:
            cursor = await execute(conn, query, params)
            return await cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

    async def fetch_one(self, query: str, params: Mapping[str, Any] | None = None) -> Row | None:
        rows = await self.fetch(query, params)
        return rows[0] if rows else None

    async def _take(self) -> Connection:
        deadline = time.monotonic() + 30
        while self.health.reachable and time.monotonic() < deadline:
            try:
                conn = await self._pool.getconn(timeout=1)
            except PoolTimeout:
                continue
            # An idle connection has nothing to say, unless the server has closed it.
            probe = select.poll()
            probe.register(conn.pgconn.socket, select.POLLIN)
            if not probe.poll(0):
                return conn
            await conn.close()
            await self._pool.putconn(conn)
        raise Unavailable

    async def _first_connection(self) -> Connection:
        deadline = time.monotonic() + _STARTUP_WAIT_SECONDS
        while True:
            try:
                return await psycopg.AsyncConnection.connect(**self._options)
            except psycopg.OperationalError as error:
                refused = "authentication failed" in str(error) or "does not exist" in str(error)
                if refused or time.monotonic() > deadline:
                    raise StartupError(f"Cannot connect to THREADGATE_DATABASE_URL: {error}") from None
                await asyncio.sleep(0.5)

    async def _inspect(self, conn: Connection) -> None:
        cursor = await conn.execute(
            "SELECT pg_backend_pid() AS pid, current_setting('search_path') AS path,"
            " current_setting('server_encoding') AS encoding, current_setting('transaction_isolation') AS isolation"
        )
        (server,) = await cursor.fetchall()
        if server["encoding"] != "UTF8":
            raise StartupError(f"The database of THREADGATE_DATABASE_URL must use UTF8, not {server['encoding']}.")
        # A pooler makes up the process id that it announces.
        self.behind_pooler = server["pid"] != conn.info.backend_pid
        if self.behind_pooler and server["isolation"] != "read committed":
            raise StartupError(
                f"The database defaults to {server['isolation']}, and a connection pooler cannot carry another level."
                " Change the role's default, then reconnect the pooler:"
                f" ALTER ROLE {conn.info.user} SET default_transaction_isolation = 'read committed';"
            )
        if self.behind_pooler and self.schema and server["path"].split(",")[0].strip('" ') != self.schema:
            raise StartupError(
                "A connection pooler cannot carry THREADGATE_DATABASE_SCHEMA. Make it the role's default, then"
                f" reconnect the pooler: ALTER ROLE {conn.info.user} SET search_path = {self.schema}, public;"
            )

    def _session_setup(self) -> sql.Composed | None:
        if self.behind_pooler:
            return None
        # Compiling takes longer than any of our statements. public stays on the path for extensions, such as pgvector.
        setup = "SET jit = off; SET search_path = {}, public" if self.schema else "SET jit = off"
        # Our statements wait for a row's lock and then read it anew. At a stricter level they would fail instead.
        setup += "; SET default_transaction_isolation = 'read committed'"
        # Some hosts, such as Supabase, keep pgvector in a schema of its own.
        setup += """;
        SELECT set_config('search_path', current_setting('search_path') || ', ' || extnamespace::regnamespace, false)
        FROM pg_extension WHERE extname = 'vector'
        """
        return sql.SQL(setup).format(sql.Identifier(self.schema or ""))

    async def _configure(self, conn: Connection) -> None:
        set_json_loads(orjson.loads, conn)
        if statement := self._session_setup():
            await conn.execute(statement)
