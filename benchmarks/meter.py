"""Times, and what the gateway and PostgreSQL spend meanwhile."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress

import psutil

from benchmarks.rig import Rig, sql
from threadgate.testing.process import GatewayProcess

Operation = Callable[[], Awaitable[object]]
Figures = dict[str, float]


class Meter:
    def __init__(self, rig: Rig, *gateways: GatewayProcess) -> None:
        self._url = gateways[0].database_url
        self._spenders = {
            "gateway": [psutil.Process(gateway.process.pid) for gateway in gateways],
            "postgres": [rig.postmaster],
        }

    async def repeat(self, operations: Sequence[Operation], times: int = 0, seconds: float = 0) -> Figures:
        """All operations at once, each again and again: at least `times`, and for at least `seconds`."""
        wal_before, cpu_before = self._wal_bytes(), self.cpu_seconds()
        own_before, began = time.process_time(), time.perf_counter()
        taken = await asyncio.gather(*(durations(operation, times, seconds) for operation in operations))
        own, elapsed = time.process_time() - own_before, time.perf_counter() - began
        cpu, samples = self.cpu_seconds(), [one for some in taken for one in some]
        return {
            "per_second": len(samples) / elapsed,
            **percentiles(samples),
            **{f"{who}_cpu_ms": 1000 * (cpu[who] - cpu_before[who]) / len(samples) for who in cpu},
            "client_cpu_ms": 1000 * own / len(samples),
            "wal_bytes": (self._wal_bytes() - wal_before) // len(samples),
        }

    def cpu_seconds(self) -> Figures:
        return {who: sum(map(_cpu_with_descendants, roots)) for who, roots in self._spenders.items()}

    def gateway_megabytes(self) -> float:
        return sum(root.memory_info().rss for root in self._spenders["gateway"]) / 1e6

    def _wal_bytes(self) -> int:
        return int(sql(self._url, "SELECT pg_current_wal_insert_lsn() - '0/0'")[0][0])


async def timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def durations(operation: Operation, times: int = 0, seconds: float = 0, pause: float = 0) -> list[float]:
    samples, deadline = list[float](), time.perf_counter() + seconds
    while len(samples) < times or time.perf_counter() < deadline:
        samples.append(await timed(operation()))
        if pause:
            await asyncio.sleep(pause)
    return samples


def percentiles(seconds: Iterable[float]) -> Figures:
    ranked = sorted(seconds)
    return {"samples": len(ranked)} | {
        f"p{rank}_ms": 1000 * ranked[math.ceil(len(ranked) * rank / 100) - 1] for rank in (50, 99)
    }


def _cpu_with_descendants(root: psutil.Process) -> float:
    seconds = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # the last two are those of children that have ended
    return seconds
