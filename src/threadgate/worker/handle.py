"""What the code that serves a running graph may know of its run."""

from dataclasses import dataclass

from threadgate.db.writer import ThreadWriter
from threadgate.worker.door import RunDoor
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog


@dataclass(frozen=True, slots=True)
class RunHandle:
    spec: RunSpec
    writer: ThreadWriter
    watchdog: Watchdog
    door: RunDoor
    keeps_checkpoints: bool
    # The decisions that the run carries, by interrupt id.
    answers: dict[str, object]
    # The child threads that nodes have stopped for, by the id of the interrupt that they stopped with.
    awaited: dict[str, str]
