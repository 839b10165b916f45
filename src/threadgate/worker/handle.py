"""What the code that serves a running graph may know of its run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from langgraph.runtime import RunControl

from threadgate.db.writer import ThreadWriter
from threadgate.worker.spec import RunSpec


@dataclass(slots=True)
class RunHandle:
    order: RunSpec
    lease: ThreadWriter
    control: RunControl
    # Returns when the run is known to be still ours, and not cancelled.
    confirm: Callable[[], Awaitable[None]]
    keeps_checkpoints: bool = True
    # The child threads that nodes have stopped for, by the id of the interrupt that they stopped with.
    awaited: dict[str, str] = field(default_factory=dict)
