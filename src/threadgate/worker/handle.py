"""What the code that serves a running graph may know of its run."""

import uuid
from collections.abc import Container
from dataclasses import dataclass

from threadgate.db.writer import ThreadWriter
from threadgate.worker.door import RunDoor
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog


class ChildWaits:
    """Collects the child threads that nodes stop for. A node stops by raising an interrupt, which is no gate."""

    def __init__(self) -> None:
        self._by_interrupt: dict[str, str] = {}

    def add(self, thread_id: str) -> str:
        """Returns the id of the interrupt that the node must stop with."""
        interrupt_id = uuid.UUID(thread_id).hex
        self._by_interrupt[interrupt_id] = thread_id
        return interrupt_id

    def has_thread(self, thread_id: str) -> bool:
        return thread_id in self._by_interrupt.values()

    def has_interrupt(self, interrupt_id: str) -> bool:
        return interrupt_id in self._by_interrupt

    def threads_of(self, interrupt_ids: Container[str]) -> list[str]:
        return [thread_id for key, thread_id in self._by_interrupt.items() if key in interrupt_ids]


@dataclass(frozen=True, slots=True)
class RunHandle:
    """The parts of an attempt that `once` and child threads work with."""

    spec: RunSpec
    writer: ThreadWriter
    watchdog: Watchdog
    door: RunDoor
    keeps_checkpoints: bool
    # The decisions that the run carries, by interrupt id.
    answers: dict[str, object]
