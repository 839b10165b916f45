"""One call of the graph's `astream`, behind the run's door."""

import uuid
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphRecursionError

from threadgate.approvals.gates import Gate, gates_met
from threadgate.approvals.rules import Plan
from threadgate.checkpoints.saver import FencedSaver
from threadgate.errors import NotAllowed, StepLimit
from threadgate.graph.host import set_host
from threadgate.langgraph_adapter.door import NotApproved, current_door
from threadgate.project.graphs import Graph
from threadgate.project.invocation import client_keys
from threadgate.streams.feed import Feed
from threadgate.worker.door import RunDoor
from threadgate.worker.handle import RunHandle
from threadgate.worker.observer import Observer
from threadgate.worker.outcomes import HandedOver, WaitingForChildren
from threadgate.worker.publisher import Publisher, StreamEnd
from threadgate.worker.services import RunServices
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog


@dataclass(frozen=True, slots=True)
class AttemptIO:
    """What one attempt writes and reports through."""

    saver: FencedSaver
    feed: Feed
    observer: Observer
    watchdog: Watchdog


class GraphCall:
    def __init__(self, services: RunServices, spec: RunSpec, plan: Plan, io: AttemptIO) -> None:
        self._services, self._spec, self._io = services, spec, io
        self.door = RunDoor(spec, plan, io.saver, io.watchdog, services.checkpoints.db)
        keeps_checkpoints = spec.kwargs.durability != "exit" or plan.authority is not None
        self._handle = RunHandle(spec, io.saver.writer, io.watchdog, self.door, keeps_checkpoints, plan.answers, {})

    def gates(self) -> list[Gate]:
        """The gates that the graph has met so far. A node that waits for its child has met none."""
        questions = self._services.policy.graph(self._spec.graph_id).questions
        return [gate for gate in gates_met(self.door, questions) if gate.interrupt.id not in self._handle.awaited]

    async def run(
        self, graph: Graph, graph_input: Any, address: dict[str, Any] | None, *, repeats: bool
    ) -> StreamEnd | HandedOver | WaitingForChildren:
        """Run from the checkpoint at `address`, or from the newest. `repeats` is explained at Publisher."""
        io, door = self._io, self.door
        set_host(self._services.host_for(self._handle))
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
        if children := [thread_id for key, thread_id in self._handle.awaited.items() if key in door.root_tasks]:
            return WaitingForChildren(children)  # the step's other interrupts are raised again when it goes on
        # LangGraph lets an interrupt hide that a subgraph beside it has stopped early.
        return HandedOver() if door.drained else end

    async def _stream(
        self, graph: Graph, publisher: Publisher, graph_input: Any, address: dict[str, Any] | None
    ) -> StreamEnd:
        spec, request, most = self._spec, self._spec.request, self._services.settings.max_steps
        own_limit = (graph.config or {}).get("recursion_limit", most)
        step_limit = min(most, own_limit, request.config.get("recursion_limit", own_limit))
        use = spec.invocation(self.door.approved_by)
        config = request.config | {
            # The name and id of the root of a trace, and of `events`.
            "run_name": request.config.get("run_name", spec.graph_id),
            "run_id": uuid.UUID(spec.run_id),
            "configurable": use.configurable() | (address or {}),
            "metadata": client_keys(request.config.get("metadata", {}) | request.metadata),
            "recursion_limit": step_limit,
            "callbacks": [self._io.observer],
        }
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
