"""Keeps vector search working on a private PostgreSQL whose pgvector was built for another processor.

The `local` extra's uses AVX-512 for all but the shortest vectors. Without that, a search kills the whole server.
"""

from typing import Any

import psycopg

_DISTANCES = {
    "<=>": "coalesce(1 - sum(a * b) / nullif(sqrt(sum(a * a) * sum(b * b)), 0), 'NaN')",
    "<->": "sqrt(sum((a - b) * (a - b)))",
    "<#>": "-sum(a * b)",
}
_TYPES = ("vector", "halfvec")


def distances_work(url: str) -> bool:
    """Tries each, and leaves the database as it was. After False, the server is restarting itself."""
    vector = str([1] * 255)  # long and odd, so that it passes through the loops of every width
    with psycopg.connect(url, autocommit=True) as conn:
        conn.execute("BEGIN")
        try:
            for operator, kind, _ in _operators(conn):
                conn.execute(f"SELECT %s::{kind} {operator} %s::{kind}".encode(), (vector, vector))
        except psycopg.OperationalError:
            return False
        conn.execute("ROLLBACK")
    return True


def compute_distances_in_sql(url: str) -> None:
    with psycopg.connect(url) as conn:
        for operator, _, function in _operators(conn):
            conn.execute(
                f"""
                CREATE OR REPLACE FUNCTION {function} RETURNS float8 LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE AS $$
                    SELECT {_DISTANCES[operator]} FROM unnest($1::real[]::float8[], $2::real[]::float8[]) AS pair (a, b)
                $$
                """.encode()
            )


def _operators(conn: psycopg.Connection[Any]) -> list[tuple[str, str, str]]:
    """Each with its type and function, once the extension is installed and its schema is the only one on the path."""
    conn.execute("CREATE EXTENSION IF NOT EXISTS vector")
    conn.execute(
        "SELECT set_config('search_path', extnamespace::regnamespace::text, true)"
        " FROM pg_extension WHERE extname = 'vector'"
    )
    return conn.execute(
        "SELECT oprname, oprleft::regtype::text, oprcode::regprocedure::text FROM pg_operator"
        " WHERE oprname = ANY(%s) AND oprleft::regtype::text = ANY(%s)",
        (list(_DISTANCES), list(_TYPES)),
    ).fetchall()
