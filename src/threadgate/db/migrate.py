"""Applies LangGraph's migrations and our numbered SQL files, and installs the SQL functions, in one transaction.

A transaction's advisory lock works through any pooler, and a process that is killed part-way leaves nothing behind.
"""

import hashlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.rows import DictRow

from threadgate.db import functions
from threadgate.db.pool import Connection, Database
from threadgate.errors import StartupError
from threadgate.logs import log

_LOCK = int.from_bytes(b"thrdgate")
_PACKAGE = Path(__file__).parents[1]
_FUNCTIONS = f"the SQL functions of version {functions.VERSION}"


class _InTransaction(psycopg.AsyncCursor[DictRow]):
    """LangGraph builds its indexes concurrently, which a transaction forbids."""

    async def execute(self, query: Any, *args: Any, **kwargs: Any) -> Self:
        return await super().execute(query.replace(" CONCURRENTLY", ""), *args, **kwargs)


def migration_files() -> list[Path]:
    for folder in (_PACKAGE / "migrations", _PACKAGE.parents[1] / "migrations"):  # a wheel, then a checkout
        if files := sorted(folder.glob("[0-9]*.sql")):
            return files
    raise StartupError("This installation of threadgate has no migration files. Install it again.")


async def migrate(db: Database, library_setup: Callable[[Connection], Awaitable[None]]) -> list[str]:
    """Bring the schema up to date, and return the names of the steps that this took."""
    try:
        async with db.connection() as conn, conn.transaction():
            await conn.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")  # in case we freeze
            await conn.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
            if db.schema:
                await _ensure_schema(conn, db.schema)
            await conn.execute(
                "CREATE TABLE IF NOT EXISTS threadgate_migrations"
                " (name text PRIMARY KEY, checksum text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())"
            )
            conn.cursor_factory = _InTransaction
            try:
                await library_setup(conn)
            finally:
                conn.cursor_factory = psycopg.AsyncCursor
            missing = await _missing(conn)
            for file in missing:
                await conn.execute(file.read_bytes(), prepare=False)
                await conn.execute("INSERT INTO threadgate_migrations VALUES (%s, %s)", [file.name, _checksum(file)])
            applied = [file.name for file in missing]
            if await functions.are_installed(conn):
                await functions.make_current(conn)
            else:
                await functions.install(conn)
                applied.append(_FUNCTIONS)
    except psycopg.errors.RaiseException as refusal:
        raise StartupError(f"The database cannot be upgraded yet: {refusal.diag.message_primary}") from None
    except psycopg.Error as error:
        raise StartupError(f"Migrating the database of THREADGATE_DATABASE_URL failed: {error}") from None
    for name in applied:
        log.info("migration_applied", migration=name)
    return applied


async def pending_migrations(db: Database) -> list[str]:
    async with db.connection() as conn:
        try:
            files = [file.name for file in await _missing(conn)]
        except psycopg.errors.UndefinedTable:
            files = [file.name for file in migration_files()]
        return [*files, _FUNCTIONS] if files or not await functions.are_installed(conn) else []


async def _ensure_schema(conn: Connection, schema: str) -> None:
    # Even with IF NOT EXISTS, CREATE SCHEMA needs a privilege that the role may lack.
    cursor = await conn.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema])
    if not await cursor.fetchall():
        await conn.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(schema)))
    cursor = await conn.execute("SELECT 1 WHERE current_schema() = %s", [schema])
    if not await cursor.fetchall():
        raise StartupError(f"The role {conn.info.user} may not use the schema {schema} (THREADGATE_DATABASE_SCHEMA).")


async def _missing(conn: Connection) -> list[Path]:
    cursor = await conn.execute("SELECT name, checksum FROM threadgate_migrations")
    applied = {row["name"]: row["checksum"] for row in await cursor.fetchall()}
    for file in migration_files():
        if applied.get(file.name, _checksum(file)) != _checksum(file):
            raise StartupError(f"The migration {file.name} differs from the one that this database was built with.")
    return [file for file in migration_files() if file.name not in applied]


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_text(encoding="utf-8").encode()).hexdigest()  # whatever its line endings
