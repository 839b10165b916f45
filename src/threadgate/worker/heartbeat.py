"""One lease for the whole process, renewed from a thread so that a node which blocks the loop is not a crash."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psycopg
from psycopg.rows import DictRow
from psycopg.types.json import Jsonb

from threadgate.db.functions import VERSION, versioned
from threadgate.db.pool import Database
from threadgate.logs import log
from threadgate.observability import report

MAX_TRIES = 3
_RETRY_SECONDS = 0.25


@dataclass(slots=True)
class WorkerLease:
    """A worker id, from its registration until others find it expired."""

    worker_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    # By this process's monotonic clock: no other replica can take its runs before then.
    safe_until: float = 0
    expired: bool = False


class Heartbeat:
    """Renews the lease. Its thread calls `on_change` when the lease has expired, or runs are back in the queue."""

    def __init__(
        self, db: Database, lease_seconds: float, state_versions: dict[str, int], on_change: Callable[[], None]
    ) -> None:
        self._state_versions = state_versions
        self.lease = WorkerLease()
        self._db, self._lease_seconds, self._on_change = db, lease_seconds, on_change
        self._registered = False
        self._conn: psycopg.Connection[DictRow] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._beat_forever, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._beat()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2)

    def _beat_forever(self) -> None:
        failures = 0
        while not self._stopping.wait(_RETRY_SECONDS * min(failures - 1, 1) if failures else self._lease_seconds / 10):
            try:
                self._beat()
            except psycopg.Error:
                failures += 1
                self._disconnect()
            else:
                failures = 0
        if self._conn:
            with suppress(psycopg.Error):
                self._conn.execute("DELETE FROM workers WHERE worker_id = %s", [self.lease.worker_id])
        self._disconnect()

    def _beat(self) -> None:
        started = time.monotonic()
        with self._db.health.probing():
            self._conn = conn = self._conn or self._db.connect_blocking()
            lease = self.lease
            if not self._registered:
                conn.execute(
                    "INSERT INTO workers (worker_id, lease, function_version, state_versions)"
                    " VALUES (%s, make_interval(secs => %s), %s, %s) ON CONFLICT DO NOTHING",
                    [lease.worker_id, self._lease_seconds, VERSION, Jsonb(self._state_versions)],
                )
                self._registered = True
            row = conn.execute(
                versioned("SELECT * FROM heartbeat(%s, %s)"), [lease.worker_id, MAX_TRIES - 1]
            ).fetchone()
        if row is None:
            log.warning("worker_expired", worker_id=lease.worker_id)
            lease.expired, self.lease, self._registered = True, WorkerLease(), False
            self._on_change()
            self._beat()
            return
        lease.safe_until = started + self._lease_seconds
        if row["requeued"]:
            report.runs_taken_back(row["requeued"])
            self._on_change()

    def _disconnect(self) -> None:
        if self._conn:
            self._conn.close()
            self._conn = None
