"""How one attempt at a run can end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from threadgate.approvals.gates import Gate
from threadgate.approvals.settling import Settlement


@dataclass(frozen=True, slots=True)
class Settled:
    """The graph finished or paused by itself."""

    settlement: Settlement
    # The stream events that announce it. They are committed with it, so that a client can answer at once.
    events: Sequence[tuple[str, Any]] = ()
    # The keys of the state that the graph's `output_schema` leaves out of the run's result.
    private_keys: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Halted:
    """The run failed, ran out of time or was cancelled."""

    status: Literal["error", "timeout", "interrupted"]
    error: BaseException | None = None


@dataclass(frozen=True, slots=True)
class HandedOver:
    """The run goes back to the queue, because this replica is stopping."""

    mid_node: bool = False


@dataclass(frozen=True, slots=True)
class WaitingForChildren:
    """The run goes back to the queue until one of these threads has settled."""

    thread_ids: list[str]


Outcome = Settled | Halted | HandedOver | WaitingForChildren


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a halted run had come."""

    # False if the run left the thread as it found it.
    begun: bool
    held_authority: bool = False
    gates: Sequence[Gate] = ()
