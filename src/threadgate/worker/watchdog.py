"""Knows whether an attempt may go on."""

import asyncio
import time

from langgraph.runtime import RunControl

from threadgate.db.writer import ThreadWriter
from threadgate.errors import TimeLimit
from threadgate.langgraph_adapter.door import DoorClosed
from threadgate.worker.heartbeat import WorkerLease
from threadgate.worker.outcomes import Halted, HandedOver


class Watchdog:
    def __init__(self, writer: ThreadWriter, lease: WorkerLease, limit_seconds: float, seconds_used: float) -> None:
        # LangGraph's own switch, which stops the graph at its next step boundary.
        self.control = RunControl()
        self._writer, self._lease, self._limit_seconds = writer, lease, limit_seconds
        self._deadline = time.monotonic() + limit_seconds - seconds_used
        self._evicted = False

    def evict(self) -> None:
        self._evicted = True
        self.wake()

    def wake(self) -> None:
        self._writer.trouble.fire()

    async def wait(self) -> None:
        """Return when `reason_to_stop` may have changed, or after `wake`."""
        await self._writer.trouble.wait(self._deadline - time.monotonic())

    def reason_to_stop(self) -> Halted | HandedOver | None:
        if self._writer.lost or self._writer.failure:
            return Halted("error", self._writer.failure)
        if self._writer.cancel_action:
            return Halted("interrupted")
        if time.monotonic() >= self._deadline:
            return Halted("timeout", TimeLimit(f"The run reached its limit of {self._limit_seconds:g} seconds."))
        return HandedOver(mid_node=True) if self._evicted else None

    def is_sure(self) -> bool:
        """Whether the run is known to be still ours, and has no reason to stop."""
        return time.monotonic() <= self._lease.safe_until and self.reason_to_stop() is None

    async def confirm(self) -> None:
        """Wait until the lease is certain, or raise DoorClosed if the run must stop.

        A process that was frozen or cut off must learn whether the run is still its own before it does anything.
        """
        while not self.is_sure():
            if self.reason_to_stop():
                raise DoorClosed
            await asyncio.sleep(0.05)
