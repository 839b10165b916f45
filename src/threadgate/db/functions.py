"""The SQL functions in the .sql files beside each feature, and the names that this release calls them by.

A function `f` is installed as `f_<version>`, where the version is a digest of all the files. Two releases can so share
a database, each calling its own. A trigger function keeps its name, because its trigger belongs to the table.
A `{{placeholder}}` in a file stands for SQL that follows from the declarations in db/thread_tables.py.
"""

import hashlib
import re
from functools import lru_cache
from pathlib import Path

import psycopg
from psycopg.rows import DictRow

from threadgate.db.table_rules import copy_statements, size_query, versions_query
from threadgate.db.thread_tables import THREAD_TABLES

_PACKAGE = Path(__file__).parents[1]
# A wheel has the migrations inside the package.
_FILES = [
    file for file in sorted(_PACKAGE.glob("*/*.sql")) if file.name != "schema.sql" and file.parent.name != "migrations"
]
_SOURCE = (
    "\n".join(file.read_text(encoding="utf-8") for file in _FILES)
    .replace("{{copy_statements}}", copy_statements(THREAD_TABLES))
    .replace("{{size_query}}", size_query(THREAD_TABLES))
    .replace("{{versions_query}}", versions_query(THREAD_TABLES))
)
_CALL = re.compile(rf"\b({'|'.join(re.findall(r'^CREATE FUNCTION ([a-z_]+)', _SOURCE, re.MULTILINE))})\(")
_TRIGGERS = "\n".join(re.findall(r"^CREATE OR REPLACE FUNCTION .*?^END \$\$;", _SOURCE, re.MULTILINE | re.DOTALL))
# Commands such as `threadgate sweep` register no worker, so a few versions stay even if no replica uses them.
_KEPT_VERSIONS = 5

VERSION = hashlib.sha256(_SOURCE.encode()).hexdigest()[:10]


@lru_cache(maxsize=1024)
def versioned(statement: str) -> bytes:
    """The statement, with each call of one of our functions under its installed name."""
    return _CALL.sub(rf"\1_{VERSION}(", statement).encode()


async def are_installed(conn: psycopg.AsyncConnection[DictRow]) -> bool:
    cursor = await conn.execute("SELECT 1 FROM function_versions WHERE version = %s", [VERSION])
    return bool(await cursor.fetchall())


async def make_current(conn: psycopg.AsyncConnection[DictRow]) -> None:
    """After a rollback, put this release's trigger functions back, and make its version the last to be dropped."""
    overtaken = await conn.execute(
        "UPDATE function_versions SET installed_at = clock_timestamp()"
        " WHERE version = %s AND installed_at < (SELECT max(installed_at) FROM function_versions)",
        [VERSION],
    )
    if overtaken.rowcount:
        await conn.execute(versioned(_TRIGGERS), prepare=False)


async def install(conn: psycopg.AsyncConnection[DictRow]) -> None:
    """Install this release's functions, and drop those of old releases. The caller holds the migration lock."""
    await conn.execute("SET LOCAL check_function_bodies = off")  # the files call each other, in no order
    await conn.execute(versioned(_SOURCE), prepare=False)
    await conn.execute("INSERT INTO function_versions VALUES (%s)", [VERSION])
    unused = await conn.execute(
        """
        WITH forgotten AS (
            DELETE FROM function_versions
            WHERE version IN (SELECT version FROM function_versions ORDER BY installed_at DESC OFFSET %s)
              AND version NOT IN (SELECT function_version FROM workers)
            RETURNING version
        )
        SELECT oid::regprocedure::text AS signature FROM pg_proc, forgotten
        WHERE pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
          AND right(proname, length(version) + 1) = '_' || version
        """,
        [_KEPT_VERSIONS],
    )
    for function in await unused.fetchall():
        await conn.execute(f"DROP FUNCTION {function['signature']}".encode())
