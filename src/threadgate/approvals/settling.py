"""What is written to a thread's row, with its approvals, when a run or a state edit leaves it."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from threadgate.approvals.gates import Gate
from threadgate.approvals.records import Approved
from threadgate.db.writer import Changes
from threadgate.encoding import dumps
from threadgate.project.policy import Policy


@dataclass(frozen=True, slots=True)
class Origin:
    """The request that an approval is bound to. Its decision goes on with exactly this."""

    graph_id: str
    assistant_id: str
    requested_by: str
    pinned: dict[str, Any]
    carries: Approved


@dataclass(slots=True)
class Settlement:
    status: str
    values: bytes | None
    checkpoint_id: str | None
    graph_id: str | None
    gates: list[Gate] = field(default_factory=list)
    origin: Origin | None = None
    error: dict[str, Any] | None = None

    def interrupts(self) -> dict[str, list[Any]]:
        """By task. A breakpoint has none on the wire."""
        by_task: dict[str, list[Any]] = {}
        for gate in self.gates:
            if gate.kind != "breakpoint":
                by_task.setdefault(gate.task_id, []).append(gate.interrupt)
        return by_task

    def result(self) -> bytes:
        return result_body(self.values, self.interrupts())

    def fields(self, changes: Changes, policy: Policy) -> dict[str, Any]:
        """The `state` of `settle_thread`."""
        state: dict[str, Any] = {
            "status": self.status,
            "error": self.error,
            "graph_id": self.graph_id,
            "values": changes.attach(self.values),
        }
        if self.gates and (origin := self.origin):
            rules = policy.graph(origin.graph_id)
            state["interrupts"] = changes.attach(dumps(self.interrupts()))
            state["gates"] = [
                {
                    "graph_id": origin.graph_id,
                    "assistant_id": origin.assistant_id,
                    "requested_by": origin.requested_by,
                    "carries": origin.carries,
                    "checkpoint_id": self.checkpoint_id,
                    "kind": gate.kind,
                    "node": gate.node,
                    "interrupt_id": gate.interrupt.id,
                    "value": changes.attach(dumps(gate.interrupt.value)),
                    "response_schema": changes.attach(dumps(gate.interrupt.response_schema)),
                    "pinned": changes.attach(dumps(origin.pinned | {"at_root": gate.at_root})),
                    "lifetime": None if gate.kind == "question" else rules.approval_expiry_seconds,
                    "webhook": None if gate.kind == "question" else rules.approval_webhook,
                }
                for gate in self.gates
            ]
        return state


def result_body(values: bytes | None, interrupts: dict[str, list[Any]]) -> bytes:
    """What /wait and /join answer with."""
    if not interrupts:
        return values or b"{}"
    state = orjson.loads(values or b"{}")
    listed = [interrupt for of_task in interrupts.values() for interrupt in of_task]
    return dumps((state if isinstance(state, dict) else {}) | {"__interrupt__": listed})
