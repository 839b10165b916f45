"""Works out, from a checkpoint, which gates a thread stands at."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Interrupt, PregelTask, StateSnapshot

from threadgate.approvals.decisions import widest
from threadgate.approvals.records import Approval, Approved, Kind
from threadgate.checkpoints.saver import NULL_TASK_ID
from threadgate.project.graphs import Graph
from threadgate.threads.state import config_at, read_snapshot
from threadgate.threads.tool_calls import messages_of, open_tool_calls

Breakpoints = Sequence[str] | None


@dataclass(frozen=True, slots=True)
class Gate:
    kind: Kind
    node: str
    interrupt: Interrupt
    task_id: str
    at_root: bool = True


@dataclass(frozen=True, slots=True)
class Level:
    """The root graph, or one subgraph call that is under way."""

    graph: Any
    snapshot: StateSnapshot
    path: tuple[str, ...]
    root_task_id: str | None

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.snapshot.metadata or {}

    def waiting_tasks(self) -> list[PregelTask]:
        """Unfinished tasks, but for those whose subgraph has tasks of its own."""
        return [task for task in self.snapshot.tasks if task.result is None and not _nested(task)]


def _nested(task: PregelTask) -> StateSnapshot | None:
    return task.state if isinstance(task.state, StateSnapshot) and task.state.tasks and task.result is None else None


@dataclass(frozen=True, slots=True)
class Position:
    graph: Graph
    snapshot: StateSnapshot
    checkpoint_id: str
    # A command's goto or update is stored on this checkpoint, and any continuation from it applies that again.
    has_command: bool
    stored_interrupts: list[tuple[str, Interrupt]]

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.snapshot.metadata or {}

    @property
    def has_work(self) -> bool:
        return bool(self.snapshot.tasks) or self.has_command

    def levels(self) -> Iterator[Level]:
        stack = [Level(self.graph, self.snapshot, (), None)]
        while stack:
            level = stack.pop()
            yield level
            for task in level.snapshot.tasks:
                if nested := _nested(task):
                    subgraph = dict(level.graph.get_subgraphs())[task.name]
                    stack.append(Level(subgraph, nested, (*level.path, task.name), level.root_task_id or task.id))

    def unfinished(self, approved: Approved) -> bool:
        """Whether approved work of this scope would be entered by going on from here."""
        if approved == "tools":
            return self.has_work and bool(open_tool_calls(messages_of(self.snapshot.values)))
        return self.has_work and approved is not None

    def approved_work(self, records: list[Approval] | None = None) -> Approved:
        """The approved work that going on from here would enter, by the checkpoints' marks and their records."""
        scopes: list[Approved] = [level.metadata.get("approved") for level in self.levels()]
        here = [one for one in records or () if one.checkpoint_id == self.checkpoint_id and not one.open]
        if self.has_command or any(one.blocks or one.status == "approved" for one in here):
            scopes.append("work")
        return widest(scope for scope in scopes if self.unfinished(scope))

    def interrupt_gates(self, questions: Collection[str], only: Collection[str] | None = None) -> list[Gate]:
        gates: dict[str, Gate] = {}
        for level in self.levels():
            for task in level.waiting_tasks():
                kind: Kind = "interrupt" if {*level.path, task.name}.isdisjoint(questions) else "question"
                for interrupt in task.interrupts:
                    gates[interrupt.id] = Gate(
                        kind, task.name, interrupt, level.root_task_id or task.id, not level.path
                    )
        if only is None:
            return list(gates.values())
        # A snapshot leaves out a task that a command started, and a node's own interrupt while its subgraph waits.
        for task_id, interrupt in self.stored_interrupts:
            gates.setdefault(interrupt.id, Gate("interrupt", START, interrupt, task_id, at_root=False))
        return [gate for gate in gates.values() if gate.interrupt.id in only]

    def ungated_nodes(self, gates: list[Gate]) -> list[str]:
        gated = {gate.interrupt.id for gate in gates}
        return [
            task.name
            for level in self.levels()
            for task in level.waiting_tasks()
            if gated.isdisjoint(interrupt.id for interrupt in task.interrupts)
        ]

    async def nodes_at_breakpoints(
        self, before: Breakpoints = None, after: Breakpoints = None, written_by: str | None = None
    ) -> list[str]:
        """LangGraph stores nothing about a breakpoint, and going on from its checkpoint passes it."""
        nodes = []
        for level in self.levels():
            if not isinstance(level.graph, Pregel) or written_by not in (None, level.metadata.get("run_id")):
                continue
            stops_before = (not level.path and before) or level.graph.interrupt_before_nodes
            stops_after = (not level.path and after) or level.graph.interrupt_after_nodes
            # A task that has raised an interrupt, or whose subgraph has started, is past its breakpoint.
            waiting = [task.name for task in level.waiting_tasks() if not task.interrupts]
            nodes += _among(waiting, stops_before)
            if waiting and stops_after and level.snapshot.parent_config and level.metadata.get("source") == "loop":
                previous = await self.graph.aget_state(level.snapshot.parent_config)
                if _among([task.name for task in previous.tasks], stops_after):
                    nodes += waiting
        return list(dict.fromkeys(nodes))

    def blocking_gate(self, kind: Kind, nodes: list[str]) -> Gate:
        nodes = nodes or [task.name for task in self.snapshot.tasks] or [START]
        reason = {
            "breakpoint": "The graph stopped at a breakpoint.",
            "retry": "Approved work stopped part-way, and may have taken effect. Approving runs it again.",
        }[kind]
        interrupt = Interrupt({"reason": reason, "next": nodes}, secrets.token_hex(16))
        return Gate(kind, nodes[0], interrupt, self.snapshot.tasks[0].id if self.snapshot.tasks else NULL_TASK_ID)


def _among(nodes: list[str], breakpoints: Sequence[str]) -> list[str]:
    return [node for node in nodes if (node != START if breakpoints == "*" else node in breakpoints)]


async def locate(graph: Graph, thread_id: str, place: Mapping[str, Any] | None = None) -> Position | None:
    """The newest checkpoint, or the one that `place` names."""
    config = config_at(thread_id, place)
    saved = await cast(BaseCheckpointSaver[Any], graph.checkpointer).aget_tuple(config)
    if saved is None:
        return None
    writes = saved.pending_writes or []
    return Position(
        graph,
        await read_snapshot(graph, config, subgraphs=True),
        saved.checkpoint["id"],
        any(task_id == NULL_TASK_ID for task_id, _, _ in writes),
        [(task_id, one) for task_id, channel, value in writes if channel == "__interrupt__" for one in value],
    )


def gates_of_pause(position: Position, questions: Collection[str], raised: Collection[str]) -> list[Gate]:
    """After a run that stopped by itself. Whatever waits without having asked anything is at a breakpoint."""
    gates = position.interrupt_gates(questions, raised)
    if (nodes := position.ungated_nodes(gates)) or (position.snapshot.tasks and not gates):
        gates.append(position.blocking_gate("breakpoint", nodes))
    return gates


async def gates_of_halt(
    position: Position, questions: Collection[str], approved: Approved, before: Breakpoints, after: Breakpoints
) -> list[Gate]:
    """After anything else: an error, a cancel, a crash, a rollback or a state edit."""
    gates = position.interrupt_gates(questions)
    asking_again = [gate for gate in gates if gate.kind == "interrupt"]
    nodes = position.ungated_nodes(asking_again)
    if position.unfinished(approved) and (nodes or not asking_again):
        gates.append(position.blocking_gate("retry", nodes))
    elif nodes := await position.nodes_at_breakpoints(before, after):
        gates.append(position.blocking_gate("breakpoint", nodes))
    return gates


def gate_of(approval: Approval, position: Position) -> Gate:
    """The gate that a record stands for, to ask it again without running anything."""
    asked_by = {interrupt.id: task_id for task_id, interrupt in position.stored_interrupts}
    interrupt = Interrupt(approval.value, approval.interrupt_id, response_schema=approval.response_schema)
    task_id = asked_by.get(approval.interrupt_id, NULL_TASK_ID)
    return Gate(approval.kind, approval.node, interrupt, task_id, approval.pinned["at_root"])
