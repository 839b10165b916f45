"""What is written to a thread's row, with its pause and approvals, when a run or a state edit leaves it."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import orjson

from threadgate.approvals.answers import is_tool_review
from threadgate.approvals.gates import Gate
from threadgate.approvals.position import Position
from threadgate.approvals.quorum import Proposal, people_required
from threadgate.approvals.records import Pause
from threadgate.db.changes import ApprovalRow, PauseRow, ThreadState, ThreadStatus
from threadgate.encoding import dumps
from threadgate.project.invocation import GraphRequest, User
from threadgate.project.policy import GraphPolicy, Policy


def new_pause(
    request: GraphRequest, position: Position, gates: Sequence[Gate], *, with_ticket: bool, in_child: bool = False
) -> Pause:
    """Build the pause at these gates. Ask for a ticket only if approved work stopped with nothing in doubt."""
    pins_config = with_ticket or in_child or not all(gate.is_question for gate in gates)
    return Pause(request, position.checkpoint_id, pins_config, str(uuid.uuid4()) if with_ticket else None, None)


@dataclass(frozen=True, slots=True)
class Settlement:
    status: ThreadStatus
    values: bytes | None
    checkpoint_id: str | None
    graph_id: str | None
    error: dict[str, Any] | None = None
    gates: Sequence[Gate] = ()
    pause: Pause | None = None
    # The pause's ticket was issued earlier, and may have been spent since.
    keeps_ticket: bool = False

    @classmethod
    def at(
        cls,
        position: Position,
        gates: Sequence[Gate] = (),
        pause: Pause | None = None,
        *,
        error: dict[str, Any] | None = None,
        keeps_ticket: bool = False,
    ) -> Self:
        status: ThreadStatus = "error" if error else "interrupted" if position.has_work or gates else "idle"
        values = dumps(position.snapshot.values)
        gates = list({gate.interrupt.id: gate for gate in gates}.values())
        return cls(status, values, position.checkpoint_id, position.graph_id, error, gates, pause, keeps_ticket)

    def interrupts(self) -> dict[str, list[Any]]:
        """By task, as clients see them."""
        by_task: dict[str, list[Any]] = {}
        for gate in self.gates:
            if gate.is_on_the_wire:
                by_task.setdefault(gate.task_id, []).append(gate.interrupt)
        return by_task

    def result(self) -> bytes:
        return result_body(self.values, self.interrupts())

    def thread_state(self, policy: Policy, store: Callable[[bytes], bytes] = bytes) -> ThreadState:
        """`store` gives what the thread's row keeps of the values."""
        values = self.values and store(self.values)
        if self.pause is None:
            return ThreadState(self.status, self.graph_id, values, error=self.error)
        interrupts = dumps(self.interrupts()) if self.gates else None
        pause, new_ticket_id = pause_row(self.pause, self.gates, policy), self.pause.ticket_id
        return ThreadState(
            self.status,
            self.graph_id,
            values,
            interrupts,
            self.error,
            pause,
            None if self.keeps_ticket else new_ticket_id,
        )


def pause_row(pause: Pause, gates: Sequence[Gate], policy: Policy) -> PauseRow:
    request = pause.request
    return PauseRow(
        request.graph_id,
        request.assistant_id,
        request.actor.identity,
        pause.checkpoint_id,
        request.encoded(),
        pause.pins_config,
        pause.ticket_id,
        pause.edit,
        [_approval_row(gate, policy.graph(request.graph_id), request.actor) for gate in gates],
    )


def _approval_row(gate: Gate, rules: GraphPolicy, requester: User) -> ApprovalRow:
    value, schema = dumps(gate.interrupt.value), gate.interrupt.response_schema
    required = 1
    if not gate.is_question:
        shown = orjson.loads(value)
        tools = is_tool_review(gate.source, gate.node, shown, schema)
        required = people_required(rules, Proposal(requester=requester, asked=shown, reviews_tools=tools))
    return ApprovalRow(
        kind=gate.kind,
        node=gate.node,
        interrupt_id=gate.interrupt.id,
        value=value,
        response_schema=dumps(schema),
        source=gate.source,
        approvals_required=required,
        lifetime=None if gate.is_question else rules.approval_expiry_seconds,
        webhook=None if gate.is_question else rules.approval_webhook,
    )


def result_body(values: bytes | None, interrupts: dict[str, list[Any]]) -> bytes:
    """What /wait and /join answer with."""
    if not interrupts:
        return values or b"{}"
    state = orjson.loads(values or b"{}")
    listed = [interrupt for of_task in interrupts.values() for interrupt in of_task]
    return dumps((state if isinstance(state, dict) else {}) | {"__interrupt__": listed})
