"""The page that Prometheus scrapes."""

import asyncio
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from threadgate.db.pool import Database
from threadgate.errors import StartupError
from threadgate.logs.registry import FOLDER_VARIABLE, REGISTRY, SHARED_FOLDER
from threadgate.observability import counters
from threadgate.observability.gauges import Gauges

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The page needs no token, so making it may take only a tenth of the process's time.
_REST_FACTOR = 9


@contextmanager
def shared_by_workers() -> Iterator[None]:
    """Makes the processes spawned inside share their counters, so a scrape of any one counts all, even dead ones."""
    if SHARED_FOLDER:
        yield
        return
    try:
        folder = tempfile.TemporaryDirectory(prefix="threadgate-metrics-")
    except OSError:
        raise StartupError("Several workers need a folder for their metrics. Set TMPDIR to a writable one.") from None
    os.environ[FOLDER_VARIABLE] = folder.name
    with folder:
        yield


class Metrics:
    def __init__(self, db: Database, graph_ids: Iterable[str]) -> None:
        counters.expect_graphs(graph_ids)
        self.gauges = Gauges(db)
        self._lock = asyncio.Lock()
        self._counted, self._counted_at, self._rest_until = b"", 0.0, 0.0

    async def page(self) -> bytes:
        gauges = generate_latest(_Families(await self.gauges.collect()))
        asked_at = time.monotonic()
        async with self._lock:
            if self._counted_at <= asked_at:  # otherwise a scrape that waited with this one has counted since
                await asyncio.sleep(self._rest_until - time.monotonic())
                started = time.monotonic()
                self._counted, cost = await asyncio.to_thread(_render_counters)
                self._counted_at, self._rest_until = started, time.monotonic() + _REST_FACTOR * cost
            return self._counted + gauges


@dataclass(slots=True)
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _render_counters() -> tuple[bytes, float]:
    """Renders the counters, and returns the text with the processor time that this took."""
    started = time.thread_time()
    families = list(REGISTRY.collect())
    if SHARED_FOLDER:  # which also holds whatever the project's own code counts
        shared = {one.name: one for one in MultiProcessCollector(None, SHARED_FOLDER).collect()}  # type: ignore[no-untyped-call]
        families = [shared.get(family.name, family) for family in families]
    for family in families:
        family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
    return generate_latest(_Families(families)), time.thread_time() - started
