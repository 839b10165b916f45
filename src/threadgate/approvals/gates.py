"""Gates: the interrupts, questions, breakpoints and retries that a stopped thread waits at."""

import dataclasses
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from langgraph.constants import START
from langgraph.types import Interrupt

from threadgate.approvals.position import Position
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.records import ApprovalRecord, Kind
from threadgate.db.changes import GateSource
from threadgate.langgraph_adapter.door import Door
from threadgate.langgraph_adapter.internals import NS_SEP, NULL_TASK_ID, recast_checkpoint_ns
from threadgate.project.policy import GraphPolicy


@dataclass(frozen=True, slots=True)
class Gate:
    """One thing that a stopped thread waits for. It is stored as an approval."""

    kind: Kind
    node: str
    interrupt: Interrupt
    # The root graph's task that clients see it under.
    task_id: str
    source: GateSource | None = None

    @property
    def is_question(self) -> bool:
        return self.kind == "question"

    @property
    def is_on_the_wire(self) -> bool:
        """Whether clients get this gate as an interrupt. LangGraph's clients expect none at a breakpoint."""
        return self.kind != "breakpoint"

    @property
    def is_retry(self) -> bool:
        return self.kind == "retry"


def gates_met(door: Door, rules: GraphPolicy) -> list[Gate]:
    """The gates that the graph stopped at in this attempt."""
    gates = []
    for interrupt_id, stop in door.stops.items():
        by_middleware, voids = interrupt_id in door.raised_by_middleware, door.withheld.get(interrupt_id, ())
        source = GateSource(stop.tasks, by_middleware, len(stop.path) > 1, voids=voids)
        if stop.is_breakpoint:
            gates.append(Gate("breakpoint", stop.path[-1], stop.interrupt, NULL_TASK_ID, source))
        elif task_id := door.root_tasks.get(interrupt_id):  # else a node kept it from the root graph
            kind = _kind_of(stop.interrupt, stop.path, _questions_for(source, rules))
            gates.append(Gate(kind, stop.path[-1], stop.interrupt, task_id, source))
    return gates


def gates_stored(
    position: Position, questions: Collection[str], records: Collection[ApprovalRecord] = ()
) -> list[Gate]:
    """The interrupts that unfinished tasks have stored. One that `records` has asked before keeps its source."""
    earlier = {one.interrupt_id: gate_of(one, position) for one in records}
    return [
        earlier.get(one.interrupt.id)
        or Gate(_kind_of(one.interrupt, one.path, questions), one.path[-1], one.interrupt, one.root_task_id)
        for one in position.asking_tasks()
    ]


def gate_of(approval: ApprovalRecord, position: Position) -> Gate:
    """The gate that a record stands for, to ask it again without running anything."""
    interrupt = Interrupt(approval.value, approval.interrupt_id, response_schema=approval.response_schema)
    task_id = position.task_that_asked(approval.interrupt_id)
    return Gate(approval.kind, approval.node, interrupt, task_id, approval.source)


def with_current_kind(approval: ApprovalRecord, position: Position, rules: GraphPolicy) -> ApprovalRecord:
    """The record as an approval, if it was asked as a question and a deploy has since taken it out of `questions`."""
    if not (approval.open and approval.is_question):
        return approval
    # Each knows only part of the path: a record may have no source, and the position sees no subgraph of a tool.
    path = [approval.node]
    for namespace in approval.source.tasks if approval.source else ():
        path += recast_checkpoint_ns(namespace).split(NS_SEP)
    for task in position.asking_tasks():
        path += task.path if task.interrupt.id == approval.interrupt_id else ()
    questions = _questions_for(approval.source, rules)
    return dataclasses.replace(approval, kind="interrupt") if set(path).isdisjoint(questions) else approval


def retry_gate(position: Position) -> Gate:
    reason = "Approved work stopped part-way, and may have taken effect. Approving runs it again."
    return _whole_thread_gate("retry", reason, position)


def unexplained_gate(position: Position) -> Gate:
    """Makes a gate for work that waits with no known cause, in an adopted thread or at a remote graph's breakpoint."""
    return _whole_thread_gate("breakpoint", "The graph stopped at a breakpoint.", position)


def _whole_thread_gate(kind: Kind, reason: str, position: Position) -> Gate:
    nodes = position.next_nodes or [task.name for task in position.snapshot.tasks] or [START]
    interrupt = Interrupt({"reason": reason, "next": nodes}, secrets.token_hex(16))
    return Gate(kind, nodes[0], interrupt, position.first_task_id)


def _questions_for(source: GateSource | None, rules: GraphPolicy) -> Collection[str]:
    """An agent's `tools` node may be listed for a tool that asks the user. The middleware asks from there too."""
    return () if source and source.by_middleware and needs_other_people(rules) else rules.questions


def _kind_of(interrupt: Interrupt, path: tuple[str, ...], questions: Collection[str]) -> Kind:
    is_in_doubt = isinstance(interrupt.value, dict) and interrupt.value.get("type") == "effect_in_doubt"  # from `once`
    return "interrupt" if is_in_doubt or set(path).isdisjoint(questions) else "question"
