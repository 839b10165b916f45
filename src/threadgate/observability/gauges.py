"""The metrics of what the database holds now. Every replica reports the same figures."""

import asyncio
import time
from contextlib import suppress

import psycopg
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from threadgate.db.pool import Database, Row
from threadgate.db.thread_tables import THREAD_TABLES
from threadgate.errors import Unavailable
from threadgate.logs.faults import Fault, report_fault
from threadgate.waiting import detached, stop

_FRESH_SECONDS = 2
# A reading is also kept for this many times as long as it took, which bounds what scrapers can cost the database.
_REST_FACTOR = 50
_LONGEST_REST_SECONDS = 30
_PATIENCE_SECONDS = 3
_TABLES = ("threads", "audit", "store", "store_vectors", *(table.name for table in THREAD_TABLES))

# Open work is counted through partial indexes and sizes come from the catalogue, so history costs nothing.
QUERY = f"""
WITH running AS (SELECT thread_id FROM runs WHERE status = 'running'),
due AS (SELECT thread_id, start_at, waiting_for FROM runs WHERE status = 'pending' AND start_at <= now())
SELECT
    (SELECT count(*) FROM running) AS running_runs,
    (SELECT count(*) FROM due WHERE waiting_for IS NULL) AS waiting_runs,
    (SELECT extract(epoch FROM now() - min(start_at)) FROM (
        SELECT thread_id, min(start_at) AS start_at FROM due GROUP BY thread_id HAVING every(waiting_for IS NULL)
    ) AS heads WHERE NOT EXISTS (
        SELECT FROM runs WHERE status = 'running' AND thread_id = heads.thread_id
    )) AS longest_wait_seconds,
    (SELECT count(*) FROM (SELECT thread_id FROM running UNION SELECT thread_id FROM due) AS busy) AS active_threads,
    pg_stat_get_live_tuples('threads'::regclass) AS stored_threads,
    (SELECT count(*) FROM workers WHERE seen_at + lease > now()) AS workers,
    pending.*,
    pg_database_size(current_database()) AS database_bytes,
    (SELECT jsonb_object_agg(name, pg_total_relation_size(to_regclass(name)))
     FROM unnest('{{{",".join(_TABLES)}}}'::text[]) AS name WHERE to_regclass(name) IS NOT NULL) AS stored_bytes,
    extract(epoch FROM succeeded_at) AS sweep_last_success_timestamp_seconds,
    duration_seconds AS sweep_duration_seconds,
    failed_at IS NOT NULL AS sweep_failing,
    threads_deleted
FROM sweeps, (
    SELECT count(*) AS pending_approvals, extract(epoch FROM now() - min(created_at)) AS oldest_approval_seconds
    FROM approvals
    WHERE status = 'pending' AND NOT is_question(kind) AND approval_status(status, expires_at) = 'pending'
) AS pending
"""
_MEANINGS = {
    "running_runs": "Runs that a worker holds.",
    "waiting_runs": "Runs that are due and have no worker, unless they wait for child threads.",
    "longest_wait_seconds": "How long a run has been due whose thread is free.",
    "active_threads": "Threads with a running or waiting run.",
    "stored_threads": "All threads, by PostgreSQL's estimate.",
    "workers": "Processes with a live lease.",
    "pending_approvals": "Approvals that wait for a decision.",
    "oldest_approval_seconds": "Age of the oldest pending approval.",
    "database_bytes": "Size of the whole database.",
    "sweep_last_success_timestamp_seconds": "When a sweep last finished, or 0.",
    "sweep_duration_seconds": "How long that sweep took.",
    "sweep_failing": "1 if a sweep has failed since then.",
}


class Gauges:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._reading: asyncio.Task[Row | None] | None = None
        self._keep_until = 0.0

    async def collect(self) -> list[Metric]:
        """Reads the gauges with one statement for all waiting scrapes. Without an answer they are left out."""
        if self._reading is None or (self._reading.done() and time.monotonic() > self._keep_until):
            self._reading = detached(self._read())
        row = None
        with suppress(TimeoutError):
            row = await asyncio.wait_for(asyncio.shield(self._reading), _PATIENCE_SECONDS)
        up = GaugeMetricFamily("threadgate_database_up", "1 if the database answered.", value=int(row is not None))
        return [up] if row is None else [up, *_families(row)]

    async def close(self) -> None:
        if self._reading:
            await stop(self._reading)

    async def _read(self) -> Row | None:
        started, row = time.monotonic(), None
        try:
            with suppress(Unavailable):
                row = await self._db.fetch_one(QUERY)
        except psycopg.Error:
            report_fault(Fault.GAUGES_FAILED, exc_info=True)
        rest = _REST_FACTOR * (time.monotonic() - started) if row else 0
        self._keep_until = time.monotonic() + min(max(rest, _FRESH_SECONDS), _LONGEST_REST_SECONDS)
        return row


def _families(row: Row) -> list[Metric]:
    stored = GaugeMetricFamily("threadgate_stored_bytes", "Size of a table, with its indexes.", labels=["table"])
    for table, size in row["stored_bytes"].items():
        stored.add_metric([table], size)
    swept = CounterMetricFamily("threadgate_swept_threads", "Threads that retention deleted.", row["threads_deleted"])
    plain = [GaugeMetricFamily(f"threadgate_{name}", text, float(row[name] or 0)) for name, text in _MEANINGS.items()]
    return [*plain, stored, swept]
