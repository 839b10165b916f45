"""One attempt's work on the graph: plan the run under its fence, use up its decisions, and run the nodes."""

import uuid
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.types import Command, Send

from threadgate.approvals.edits import decide_after_edit
from threadgate.approvals.gates import Gate, gate_of, gates_met, retry_gate, unexplained_gate
from threadgate.approvals.leaving import leave
from threadgate.approvals.position import Position, locate
from threadgate.approvals.rules import Plan, Standing
from threadgate.approvals.settling import Settlement, new_pause, pause_row
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import Begin
from threadgate.db.pool import until_available
from threadgate.encoding import dumps
from threadgate.errors import NotAllowed, StepLimit, ThreadNotFound
from threadgate.graph.host import set_host
from threadgate.langgraph_adapter.door import NotApproved, current_door
from threadgate.observability import audit
from threadgate.project.graphs import Graph
from threadgate.project.invocation import client_keys
from threadgate.streams.feed import Feed
from threadgate.threads.access import ThreadAccess
from threadgate.threads.tool_calls import closing_results, messages_of, with_results_first
from threadgate.worker.door import RunDoor
from threadgate.worker.handle import RunHandle
from threadgate.worker.observer import Observer
from threadgate.worker.outcomes import HandedOver, Outcome, Progress, Settled, WaitingForChildren
from threadgate.worker.planner import is_valid_anywhere, without_ticket
from threadgate.worker.publisher import Publisher, StreamEnd, closing_events
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.takeover import has_moved, plan_takeover
from threadgate.worker.watchdog import Watchdog

_CANCELLED = "This tool call was cancelled before it gave a result."
_UNREAD = Standing(None, False, [], None, False)


class Runner:
    def __init__(
        self,
        services: RunServices,
        spec: RunSpec,
        attempt: Attempt,
        saver: FencedSaver,
        feed: Feed,
        observer: Observer,
        watchdog: Watchdog,
    ) -> None:
        self._services, self._spec, self._attempt = services, spec, attempt
        self._saver, self._feed, self._observer, self._watchdog = saver, feed, observer, watchdog
        self._questions = services.policy.graph(spec.graph_id).questions
        # New input may have stored checkpoints without ever saying that it had begun.
        self._begun = attempt.begun or (attempt.attempt > 1 and spec.kwargs.input is not None)
        self._door: RunDoor | None = None
        self._awaited: dict[str, str] = {}

    def progress(self) -> Progress:
        if self._door is None:
            return Progress(self._begun, self._attempt.authority is not None)
        authority = self._door.authority
        return Progress(True, authority is not None and authority.own, self._gates(self._door))

    async def run(self) -> Outcome:
        """Raises whatever refuses or fails the run."""
        services, spec, attempt = self._services, self._spec, self._attempt
        if attempt.queued and not attempt.begun:
            await services.turnstile.enter(spec.caller.tenant_id)
            await until_available(lambda: services.blocks.check(spec.caller))
        approves = any(decision.status == "approved" for decision in spec.decisions)
        use = spec.invocation(spec.caller.user_id if approves else None)
        async with services.graphs.open(spec.graph_id, use, "threads.create_run", self._saver) as graph:
            if services.planner.may_have_drifted(spec, attempt.thread_stamp):
                await until_available(lambda: services.planner.check_drift(spec, graph, self._saver.writer))
            if attempt.attempt > 1 and (outcome := await self._take_over(graph)):
                return outcome
            was_checked = not attempt.queued and services.graphs.fixed(spec.graph_id) is not None
            if spec.is_plain_input and not attempt.queued and (was_checked or is_valid_anywhere(graph, spec)):
                return await self._follow(graph, Plan("start_turn", spec.inherited), _UNREAD, None)
            access = await until_available(self._find_access)
            thread = await until_available(lambda: services.planner.read(access, spec, graph))
            return await self._follow(
                graph, services.planner.plan(access, spec, graph, thread, starting=True), thread, access
            )

    def _gates(self, door: RunDoor) -> list[Gate]:
        return [gate for gate in gates_met(door, self._questions) if gate.interrupt.id not in self._awaited]

    async def _find_access(self) -> ThreadAccess:
        spec = self._spec
        interrupt_ids = [decision.interrupt_id for decision in spec.decisions]
        access = await self._services.access.find(spec.caller, spec.thread_id, interrupt_ids=interrupt_ids)
        if access is None:
            raise ThreadNotFound("The thread is no longer shared with this run's caller.")
        self._services.planner.require_graph_use(access, spec)
        return access

    async def _follow(self, graph: Graph, plan: Plan, thread: Standing, access: ThreadAccess | None) -> Outcome:
        spec = self._spec
        if plan.action in ("report_pause", "ask_retry"):
            return self._settled(self._report(plan, thread))
        first_input = await self._first_input(graph, plan, thread)  # it reads the thread, which may refuse the run
        if not await self._begin(plan, thread):
            assert access is not None
            thread = without_ticket(thread)
            return await self._follow(
                graph, self._services.planner.plan(access, spec, graph, thread, starting=True), thread, access
            )
        if plan.action == "leave":
            return await self._leave(graph, plan)
        address = spec.kwargs.checkpoint if thread.replays else None
        if spec.goto and thread.start and not plan.decided and not address:
            # A fork stores the command's effect as a checkpoint of its own, which shows the tasks that it starts.
            address = {"checkpoint_id": thread.start.checkpoint_id}
        return await self._stream(graph, plan, first_input, address, thread.start, access)

    async def _begin(self, plan: Plan, thread: Standing) -> bool:
        """Leave the thread's pause. False, with nothing changed, if a copy of the thread has spent its ticket."""
        writer = self._saver.writer
        if plan.authority or plan.action != "start_turn" or self._attempt.thread_status != "idle":
            ticket_id = thread.pause.ticket_id if thread.pause and plan.action == "go_on" else None
            supersede = plan.steering or plan.action == "leave" or not plan.decided
            writer.changes.begin = Begin(
                supersede, ticket_id, plan.needs_ticket, plan.authority and plan.authority.labels()
            )
            if plan.steering:
                writer.changes.audit.append(audit.entry("steered", graph_id=self._spec.graph_id))
            self._begun = True  # a cancel may come while the commit is on its way
            await writer.commit()
            if not writer.begun:
                self._begun = False
                return False
        self._begun = True
        return True

    async def _take_over(self, graph: Graph) -> Outcome | None:
        spec = self._spec
        position = await locate(graph, spec.thread_id)
        here = position.checkpoint_id if position else None
        records = await until_available(lambda: self._services.approvals.of_thread(spec.thread_id, here))
        plan = plan_takeover(spec, self._attempt, position, records, self._services.policy)
        if plan is None:
            return None
        self._begun = True
        if plan.action == "leave":
            return await self._leave(graph, plan)
        if has_moved(spec, position):
            return await self._stream(graph, plan, None, None, position, None, repeats=True)
        command = self._command(plan, stored=position is not None and position.has_command)
        return await self._stream(graph, plan, command, spec.kwargs.checkpoint, position, None, repeats=True)

    async def _first_input(self, graph: Graph, plan: Plan, thread: Standing) -> Any:
        new_input = self._spec.kwargs.input
        if new_input is None:
            return self._command(plan)
        if self._attempt.thread_status == "idle" and not thread.replays:
            return new_input
        start = thread.start or await locate(graph, self._spec.thread_id)
        if start is None or not (finished := start.finished_messages()):
            return new_input
        # New input starts from the checkpoint itself, without the results of tasks that finished after it.
        stored = await graph.aget_state(start.snapshot.config)
        return with_results_first(new_input, closing_results(messages_of(stored.values), finished, _CANCELLED))

    def _command(self, plan: Plan, *, stored: bool = False) -> Command[Any] | None:
        spec = self._spec
        # Always by id: LangGraph would hand a bare value to whichever interrupt comes next.
        resume = plan.answers or None
        if stored or not (spec.update or spec.goto):
            return Command(resume=resume) if resume else None
        update = [tuple(pair) for pair in spec.update] if isinstance(spec.update, list) else spec.update
        goto = [target if isinstance(target, str) else Send(target["node"], target["input"]) for target in spec.goto]
        return Command(resume=resume, update=update, goto=goto)

    async def _stream(
        self,
        graph: Graph,
        plan: Plan,
        run_input: Any,
        address: dict[str, Any] | None,
        start: Position | None,
        access: ThreadAccess | None,
        *,
        repeats: bool = False,
    ) -> Outcome:
        """With `repeats`, LangGraph begins with events that have been published already."""
        spec, saver = self._spec, self._saver
        door = self._door = RunDoor(spec, plan, saver, self._watchdog)
        keeps_checkpoints = spec.kwargs.durability != "exit" or plan.authority is not None
        handle = RunHandle(spec, saver.writer, self._watchdog, door, keeps_checkpoints, plan.answers, self._awaited)
        set_host(self._services.host_for(handle))
        current_door.set(door)
        publisher = Publisher(self._feed, saver, spec.kwargs, self._services.settings.max_event_backlog_bytes, repeats)
        refused = False
        try:
            end = await self._invoke(graph, publisher, run_input, address, handle)
        except GraphDrained:
            return HandedOver()
        except NotApproved:
            if address:
                raise NotAllowed("This checkpoint lies inside approved work, so replaying it is steering.") from None
            end, refused = StreamEnd(paused=True), True
        if saver.failure:
            raise saver.failure
        if children := [thread_id for key, thread_id in handle.awaited.items() if key in door.root_tasks]:
            return WaitingForChildren(children)  # the step's other interrupts are raised again when it goes on
        if door.drained:  # LangGraph lets an interrupt hide that a subgraph beside it has stopped early
            return HandedOver()
        gates = self._gates(door) if end.paused else []
        if access and start and (answered := await self._answer_after_edit(access, plan, gates, start)):
            return await self._stream(graph, answered, self._command(answered), None, start, access, repeats=True)
        if door.rejected_nodes and not end.paused:
            return await self._leave(graph, plan, start)
        saver.seal()
        if end.saw_values and not end.paused:
            graph_id = spec.graph_id if saver.touched else None
            return Settled(Settlement("idle", dumps(end.values), saver.newest_id, graph_id))
        return self._settled(await self._settle(graph, door, gates, refused), end)

    async def _invoke(
        self, graph: Graph, publisher: Publisher, run_input: Any, address: dict[str, Any] | None, handle: RunHandle
    ) -> StreamEnd:
        spec, request, most = self._spec, self._spec.request, self._services.settings.max_steps
        own_limit = (graph.config or {}).get("recursion_limit", most)
        step_limit = min(most, own_limit, request.config.get("recursion_limit", own_limit))
        use = spec.invocation(handle.door.approved_by)
        config = request.config | {
            # The name and id of the root of a trace, and of `events`.
            "run_name": request.config.get("run_name", spec.graph_id),
            "run_id": uuid.UUID(spec.run_id),
            "configurable": use.configurable() | (address or {}),
            "metadata": client_keys(request.config.get("metadata", {}) | spec.metadata),
            "recursion_limit": step_limit,
            "callbacks": [self._observer],
        }
        try:
            return await publisher.stream(
                graph,
                run_input,
                cast(RunnableConfig, config),
                context=use.context(graph.context_schema),
                interrupt_before=request.interrupt_before,
                interrupt_after=request.interrupt_after,
                # The saver only queues rows, so LangGraph may as well wait for it. The door does the real waiting.
                durability="sync" if handle.keeps_checkpoints else "exit",
                control=self._watchdog.control,
            )
        except GraphRecursionError as error:
            raise StepLimit(f"The run reached its limit of {step_limit} steps.") from error

    async def _answer_after_edit(
        self, access: ThreadAccess, plan: Plan, gates: list[Gate], start: Position
    ) -> Plan | None:
        """The graph has asked again, with the edited values. Record that, and the caller's answer to it."""
        spec, policy, writer = self._spec, self._services.policy, self._saver.writer
        if not spec.answers_after_edit or plan.decided or self._saver.newest_id != start.checkpoint_id:
            return None
        answered = decide_after_edit(access, policy, plan, spec.request, start, gates, spec.answers_after_edit)
        if answered is None or answered.authority is None:
            return None
        decisions = [decision for decision, _ in answered.decided]
        asked = [gate for gate in gates if any(gate.interrupt.id == one.interrupt_id for one in decisions)]
        self._saver.write_pauses()
        changes = writer.changes
        changes.ask = pause_row(new_pause(spec.request, start, asked, with_ticket=False), asked, policy)
        changes.votes = [one.vote(spec.caller.user_id, policy.graph(spec.graph_id)) for one in decisions]
        changes.audit += [one.audit_entry(spec.graph_id, spec.run_id) for one in decisions]
        changes.begin = Begin(authority=answered.authority.labels())
        await writer.commit()
        return answered

    async def _leave(self, graph: Graph, plan: Plan, start: Position | None = None) -> Settled:
        """`start` is where a run began that has carried the other branches on after a rejection."""
        spec = self._spec
        rejected = [approval.node for decision, approval in plan.decided if decision.status == "rejected"]
        rejected = sorted({*rejected, *(self._door.rejected_nodes if self._door else ())})
        async with self._services.open_last_writer(spec, self._saver, graph) as own_graph:
            position = await locate(own_graph, spec.thread_id)
            if position and (position.has_work_of_any_graph or position.has_open_tool_calls):
                await leave(own_graph, position, rejected, start.finished_messages() if start else ())
            self._saver.seal()
            position = await locate(own_graph, spec.thread_id)
        return self._settled(Settlement.at(position) if position else Settlement("idle", None, None, None))

    def _report(self, plan: Plan, thread: Standing) -> Settlement:
        """Say again what the thread waits for, and run nothing."""
        start, pause = thread.start, thread.pause
        assert start is not None
        gates = [gate_of(one, start) for one in thread.records if one.open and one.checkpoint_id == start.checkpoint_id]
        if plan.action == "report_pause":
            return Settlement.at(start, gates, pause, keeps_ticket=True)
        gates += [] if any(gate.is_retry for gate in gates) else [retry_gate(start)]
        request = pause.request if pause and len(gates) > 1 else self._spec.request
        return Settlement.at(start, gates, new_pause(request, start, gates, with_ticket=False))

    async def _settle(self, graph: Graph, door: RunDoor, gates: list[Gate], refused: bool) -> Settlement:
        """Where the graph has stopped by itself. With `refused`, the door would not let it go on."""
        spec = self._spec
        self._saver.mark_checkpoint()
        async with self._services.open_last_writer(spec, self._saver, graph) as own_graph:
            position = await locate(own_graph, spec.thread_id)
        if position is None:
            return Settlement("idle", None, None, None)
        if not position.has_work or position.graph_id not in (None, spec.graph_id):
            return Settlement.at(position)
        gates = [*gates, retry_gate(position)] if refused else gates or [unexplained_gate(position)]
        with_ticket = door.authority is not None and not refused
        pause = new_pause(spec.request, position, gates, with_ticket=with_ticket, in_child=bool(spec.parents))
        return Settlement.at(position, gates, pause)

    def _settled(self, settlement: Settlement, end: StreamEnd | None = None) -> Settled:
        return Settled(settlement, closing_events(self._spec.kwargs, settlement, end or StreamEnd()))
