"""Time of an unthrottled sweep against the number of expired threads, as JSON.

    python -m benchmarks.sweep --threads 100000

It sweeps an eighth, a quarter, a half and all of that number, each in a new database on a private PostgreSQL with
fsync on. Every thread is a copy of one that had a real turn of the demo's `chat` graph.
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import click
import psycopg
from psycopg import sql
from pydantic import SecretStr

import threadgate
from threadgate.db.local import LocalPostgres
from threadgate.db.pool import Database
from threadgate.lifecycle.archive import Archive
from threadgate.lifecycle.rules import Rules
from threadgate.lifecycle.sweeper import Sweeper, Watcher
from threadgate.policy import Policy, RetentionWithBudget
from threadgate.registry.manifest import TtlSection
from threadgate.settings import Settings
from threadgate.testing.process import GatewayProcess

DEMO = Path(threadgate.__file__).parent / "demo/langgraph.json"
TABLES = ("threads", "runs", "run_events", "checkpoints", "checkpoint_blobs", "checkpoint_writes")
# Each copy's own values.
_COPIED = {
    "thread_id": "md5(%(original)s || number)::uuid::text",
    "run_id": "md5(run_id::text || number)::uuid",
    "user_id": "'user-' || number %% 1000",
    "updated_at": "now() - interval '1 year'",
}


def have_one_turn(url: str) -> str:
    with GatewayProcess(DEMO, url) as gateway:
        http = gateway.client()
        thread_id: str = http.post("/threads", json={}).json()["thread_id"]
        turn = {"assistant_id": "chat", "input": {"messages": [{"type": "human", "content": "Hello. " * 30}]}}
        http.post(f"/threads/{thread_id}/runs/stream", json=turn).raise_for_status()
    return thread_id


def add_idle_copies(url: str, original: str, count: int) -> int:
    """Copies of a thread that have been idle for a year. Returns the number of rows."""
    rows = 0
    with psycopg.connect(url, autocommit=True) as conn:
        for table in TABLES:
            columns = [column.name for column in conn.execute(f"SELECT * FROM {table} LIMIT 0").description or ()]
            values = ", ".join(_COPIED.get(column, column) for column in columns)
            source = "run_id IN (SELECT run_id FROM runs WHERE thread_id = %(original)s)"
            rows += conn.execute(
                f"INSERT INTO {table} SELECT {values} FROM generate_series(1, %(count)s) AS number, {table}"
                f" WHERE {'thread_id = %(original)s' if 'thread_id' in columns else source} ORDER BY number",
                {"original": original, "count": count},
            ).rowcount
        conn.execute("VACUUM ANALYZE")
        conn.execute("CHECKPOINT")
    return rows


async def timed_sweep(url: str, archive_url: str | None) -> tuple[int, float]:
    settings = Settings.model_construct(database_url=SecretStr(url), sweep_grace_seconds=0, sweep_threads_per_second=0)
    rules = Rules(Policy(retention=RetentionWithBudget(idle_days=30)), TtlSection())
    db = Database(settings)
    await db.open()
    try:
        started = time.perf_counter()
        report = await Sweeper(db, settings, rules, Archive(db, archive_url)).sweep_now(Watcher())
        return report.deleted, time.perf_counter() - started
    finally:
        await db.close()


@click.command(help=__doc__)
@click.option("--threads", type=click.IntRange(8), default=100_000, show_default=True)
@click.option("--archive", is_flag=True, help="Archive each thread to a temporary folder first.")
def main(threads: int, archive: bool) -> None:
    results = []
    with (
        tempfile.TemporaryDirectory(prefix="threadgate-") as home,
        LocalPostgres(Path(home)) as postgres,
        psycopg.connect(postgres.url(), autocommit=True) as admin,
    ):
        admin.execute("CREATE DATABASE seed")
        original = have_one_turn(postgres.url("seed"))
        for count in (threads // 8, threads // 4, threads // 2, threads):
            admin.execute("CREATE DATABASE swept TEMPLATE seed")
            url = postgres.url("swept")
            rows = add_idle_copies(url, original, count)
            with tempfile.TemporaryDirectory() as folder:
                deleted, seconds = asyncio.run(timed_sweep(url, folder if archive else None))
            with psycopg.connect(url) as conn:
                counts = (conn.execute(sql.SQL("SELECT count(*) FROM {}").format(sql.Identifier(t))) for t in TABLES)
                left = sum(found for cursor in counts for (found,) in cursor)
            if deleted != count or left != rows // count:
                raise click.ClickException(f"The sweep deleted {deleted} of {count} threads, and left {left} rows.")
            results.append(
                {"threads": count, "rows": rows, "seconds": round(seconds, 2), "per_second": round(count / seconds)}
            )
            admin.execute("DROP DATABASE swept WITH (FORCE)")
    click.echo(json.dumps({"benchmark": "sweep", "archive": archive, "results": results}, indent=2))


if __name__ == "__main__":
    main()
