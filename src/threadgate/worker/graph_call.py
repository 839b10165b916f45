"""One call of the graph's `astream`, behind the run's door."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphRecursionError

from threadgate.approvals.gates import Gate, gates_met
from threadgate.approvals.rules import Plan
from threadgate.checkpoints.saver import FencedSaver
from threadgate.errors import NotAllowed, StepLimit
from threadgate.graph.host import set_host
from threadgate.langgraph_adapter.door import NotApproved, current_door
from threadgate.logs import log
from threadgate.project.graphs import Graph
from threadgate.streams.feed import Feed
from threadgate.worker.door import Review, RunDoor
from threadgate.worker.handle import ChildWaits, RunHandle
from threadgate.worker.observer import Observer
from threadgate.worker.outcomes import HandedOver, Progress, WaitingForChildren
from threadgate.worker.publisher import Publisher, StreamEnd
from threadgate.worker.services import RunServices
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog

_VALUE_CHANGED = (
    "The node gave interrupt() another value than was shown, so it asks again."
    " If it does so every time, compute the value in an earlier node or in a @task."
)


@dataclass(frozen=True, slots=True)
class AttemptIO:
    """What one attempt writes and reports through."""

    saver: FencedSaver
    feed: Feed
    observer: Observer
    watchdog: Watchdog
    waits: ChildWaits


@dataclass(frozen=True, slots=True)
class CallResult:
    """How the graph stood when it finished or paused by itself."""

    end: StreamEnd
    # The gates that it has paused at.
    gates: Sequence[Gate]
    # The root graph's nodes that have been rejected in this turn.
    rejected_nodes: frozenset[str]
    # Whether it is still inside approved work.
    has_authority: bool


class GraphCall:
    """Calls the graph once, and turns what its door has seen into a result."""

    def __init__(self, services: RunServices, spec: RunSpec, plan: Plan, io: AttemptIO, review: Review) -> None:
        self._services, self._spec, self._io = services, spec, io
        self._door = RunDoor(spec, plan, io.saver, io.watchdog, services.checkpoints.db, review)
        self._waits = io.waits
        keeps_checkpoints = spec.kwargs.durability != "exit" or plan.authority is not None
        self._handle = RunHandle(spec, io.saver.writer, io.watchdog, self._door, keeps_checkpoints, plan.answers)

    def progress(self) -> Progress:
        """How far the graph has come, for a call that fails or is stopped, and so has no result."""
        authority = self._door.authority
        return Progress(begun=True, held_authority=authority is not None and authority.own, gates=self._gates())

    async def run(
        self, graph: Graph, graph_input: Any, address: dict[str, Any] | None, *, repeats: bool
    ) -> CallResult | HandedOver | WaitingForChildren:
        """Run from the checkpoint at `address`, or from the newest. `repeats` is explained at Publisher."""
        io, door = self._io, self._door
        door.hand_authority_to_saver()
        set_host(self._services.host_for(self._handle, self._waits))
        current_door.set(door)
        backlog = self._services.settings.max_event_backlog_bytes
        publisher = Publisher(io.feed, io.saver, self._spec, backlog, repeats)
        try:
            end = await self._stream(graph, publisher, graph_input, address)
        except GraphDrained:
            return HandedOver()
        except NotApproved:
            if address:
                raise NotAllowed("This checkpoint lies inside approved work, so replaying it is steering.") from None
            end = StreamEnd(paused=True, not_approved=True)
        if io.saver.failure:
            raise io.saver.failure
        if door.root_tasks:  # the stream omits the interrupts of START, and of tasks with the tag `langsmith:hidden`
            end = replace(end, paused=True)
        if children := self._waits.threads_of(door.root_tasks):
            return WaitingForChildren(children)  # the step's other interrupts are raised again when it goes on
        if door.drained:
            return HandedOver()  # LangGraph lets an interrupt hide that a subgraph beside it has stopped early
        for interrupt_id in door.withheld.keys() & door.stops.keys():
            log.warning("approval_value_changed", node=door.stops[interrupt_id].path[-1], advice=_VALUE_CHANGED)
        return CallResult(end, self._gates() if end.paused else (), door.rejected_nodes, door.authority is not None)

    def _gates(self) -> list[Gate]:
        """The gates that the graph has met so far. A node that waits for its child has met none."""
        rules = self._services.policy.graph(self._spec.graph_id)
        return [gate for gate in gates_met(self._door, rules) if not self._waits.has_interrupt(gate.interrupt.id)]

    async def _stream(
        self, graph: Graph, publisher: Publisher, graph_input: Any, address: dict[str, Any] | None
    ) -> StreamEnd:
        spec, request, most = self._spec, self._spec.request, self._services.settings.max_steps
        own_limit = (graph.config or {}).get("recursion_limit", most)
        step_limit = min(most, own_limit, request.config.get("recursion_limit", own_limit))
        use = spec.invocation(self._door.approved_by)
        config: dict[str, Any] = use.config() | {
            # The name and id of the root of a trace, and of `events`.
            "run_name": request.config.get("run_name", spec.graph_id),
            "run_id": uuid.UUID(spec.run_id),
            "recursion_limit": step_limit,
            "callbacks": [self._io.observer],
        }
        config["configurable"] |= address or {}
        try:
            return await publisher.stream(
                graph,
                graph_input,
                cast(RunnableConfig, config),
                context=use.context(graph.context_schema),
                interrupt_before=request.interrupt_before,
                interrupt_after=request.interrupt_after,
                # The saver only queues rows, so LangGraph may as well wait for it. The door does the real waiting.
                durability="sync" if self._handle.keeps_checkpoints else "exit",
                control=self._io.watchdog.control,
            )
        except GraphRecursionError as error:
            raise StepLimit(f"The run reached its limit of {step_limit} steps.") from error
