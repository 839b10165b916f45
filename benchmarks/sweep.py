"""Retention. Every expired thread is a copy of one that had a real turn."""

import tempfile
import time

import click
from pydantic import SecretStr

from benchmarks.client import said, users_of
from benchmarks.meter import Meter
from benchmarks.rig import COUNT, Rig, benchmark, require, sql, until
from threadgate.db.pool import Database
from threadgate.project.manifest import TtlSection
from threadgate.project.policy import Policy, RetentionWithBudget
from threadgate.retention.archive import Archive
from threadgate.retention.rules import Rules
from threadgate.retention.sweeper import Sweeper, SweepProgress
from threadgate.settings import Settings

SMALL = {"threads": 800, "seconds": 3}
_TABLES = ("threads", "runs", "run_events", "checkpoints", "checkpoint_blobs", "checkpoint_writes")
# Each copy's own values.
_COPIED = {
    "thread_id": "md5(thread_id || number)::uuid::text",
    "run_id": "md5(run_id::text || number)::uuid",
    "user_id": "'idle-' || mod(number, 1000)",
    "updated_at": "now() - interval '1 year'",
    "events_kept": "false",  # or the server would be busy purging them
}


@benchmark("sweep")
@click.option("--threads", type=click.IntRange(8), default=100_000, help="Also an eighth, a quarter and a half of it.")
@click.option("--archive", is_flag=True, help="Archive each thread to a temporary folder first.")
@click.option("--seconds", type=COUNT, default=30, help="Of turns without a sweep, and then again during one.")
async def run(rig: Rig, threads: int, archive: bool, seconds: int) -> None:
    """An unthrottled sweep's rate, and the p99 of turns during a sweep at the default rate."""
    with rig.gateway() as gateway:
        async with users_of(gateway) as people:
            await people.one().stream(await people.one().new_thread(), "chat", said(), "values")
    seed = gateway.database_url
    for count in (threads // 8, threads // 4, threads // 2, threads):
        url = _with_idle_copies(rig, seed, count)
        rows = _rows(url)
        with tempfile.TemporaryDirectory() as folder:
            deleted, took = await _sweep_unthrottled(url, folder if archive else None)
        require(deleted == count and _rows(url) == rows // (count + 1), f"It deleted {deleted} of {count} threads.")
        rig.report("unthrottled", threads=count, rows=rows, archive=archive, seconds=took, per_second=count / took)
    for users in (1, 32):
        with tempfile.TemporaryDirectory() as folder:
            await _turns_beside_a_sweep(rig, seed, folder if archive else None, seconds, users)


async def _sweep_unthrottled(url: str, archive_url: str | None) -> tuple[int, float]:
    settings = Settings.model_construct(database_url=SecretStr(url), sweep_grace_seconds=0, sweep_threads_per_second=0)
    rules = Rules(Policy(retention=RetentionWithBudget(idle_days=30)), TtlSection())
    db = Database(settings)
    await db.open()
    try:
        started = time.perf_counter()
        report = await Sweeper(db, settings, rules, Archive(db, archive_url)).sweep_now(SweepProgress())
        return report.deleted, time.perf_counter() - started
    finally:
        await db.close()


async def _turns_beside_a_sweep(rig: Rig, seed: str, archive_url: str | None, seconds: int, users: int) -> None:
    count = int(Settings.model_fields["sweep_threads_per_second"].default) * (seconds + 10)
    url = _with_idle_copies(rig, seed, count)

    def swept() -> int:
        return int(sql(url, "SELECT threads_deleted FROM sweeps")[0][0])

    with rig.gateway(url, sweep_interval_seconds=2, sweep_grace_seconds=0, archive_url=archive_url or "") as gateway:
        async with users_of(gateway) as people:
            meter, turns = Meter(rig, gateway), [chat.turn for chat in await people.chats(users)]
            alone = await meter.repeat(turns, seconds=seconds)
            sql(url, "UPDATE threads SET ttl_minutes = 1, ttl_strategy = 'delete' WHERE starts_with(user_id, 'idle-')")
            await until(swept)
            at_start = swept()
            beside = await meter.repeat(turns, seconds=seconds)
            at_end = swept()
    require(at_start < at_end < count, "The sweep did not last for as long as the turns.")
    rig.report("turn without a sweep", users=users, **alone)
    ratio, rate = beside["p99_ms"] / alone["p99_ms"], (at_end - at_start) / seconds
    rig.report("turn during a sweep", users=users, **beside, p99_ratio=ratio, swept_per_second=rate)


def _with_idle_copies(rig: Rig, seed: str, count: int) -> str:
    """A new database with the one thread of `seed`, and copies of it that have been idle for a year."""
    url = rig.new_database(seed)
    stored = "SELECT column_name FROM information_schema.columns WHERE table_name = %(t)s AND is_generated = 'NEVER'"
    for table in _TABLES:
        columns = [name for (name,) in sql(url, stored, {"t": table})]
        values = ", ".join(_COPIED.get(column, column) for column in columns)
        sql(
            url,
            f"INSERT INTO {table} ({', '.join(columns)})"
            f" SELECT {values} FROM generate_series(1, {count}) AS number, {table} ORDER BY number",
        )
    sql(url, "VACUUM ANALYZE")
    sql(url, "CHECKPOINT")
    return url


def _rows(url: str) -> int:
    return sum(sql(url, f"SELECT count(*) FROM {table}")[0][0] for table in _TABLES)
