"""One attempt's work: plan the run under its fence, use up its decisions, call the graph, and return the outcome."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from langgraph_sdk.runtime import AccessContext

from threadgate.approvals.edits import decide_after_edit
from threadgate.approvals.gates import Gate
from threadgate.approvals.leaving import leave
from threadgate.approvals.pausing import ask_retry, pause_again, pause_at
from threadgate.approvals.position import Position, locate
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.rules import Plan, StartingPoint
from threadgate.approvals.settling import Settlement, new_pause, pause_row
from threadgate.approvals.shown import is_reviewed, values_shown
from threadgate.db.changes import Begin
from threadgate.db.pool import until_available
from threadgate.encoding import dumps
from threadgate.errors import AssistantWithdrawn, Blocked, ThreadNotFound
from threadgate.langgraph_adapter.first_edge import with_input_keys_only
from threadgate.langgraph_adapter.pending_work import input_keys
from threadgate.observability import audit
from threadgate.project.graphs import Graph
from threadgate.project.outputs import private_keys
from threadgate.state_migration.waiting_input import renamed_target
from threadgate.threads.access import ThreadAccess
from threadgate.worker.door import Review
from threadgate.worker.graph_call import AttemptIO, CallResult, GraphCall
from threadgate.worker.graph_input import command_for, input_after
from threadgate.worker.outcomes import Outcome, Progress, Settled
from threadgate.worker.planner import is_valid_anywhere, without_ticket
from threadgate.worker.publisher import StreamEnd, closing_events
from threadgate.worker.quotas import require_tokens_left
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.takeover import has_moved, plan_takeover

# Stands in for a thread that a plain message has no need to read.
_UNREAD = StartingPoint()


class Runner:
    """Takes one attempt from its plan to its outcome. Storing that outcome is left to Execution."""

    def __init__(self, services: RunServices, spec: RunSpec, attempt: Attempt, io: AttemptIO) -> None:
        self._services, self._spec, self._attempt, self._io = services, spec, attempt, io
        self._saver = io.saver
        # New input may have stored checkpoints without ever saying that it had begun.
        self._begun = attempt.begun or (attempt.attempt > 1 and spec.kwargs.input is not None)
        self._call: GraphCall | None = None
        self._private_keys: list[str] = []

    def progress(self) -> Progress:
        """How far the run has come, for when it fails or is stopped."""
        if self._call is None:
            return Progress(self._begun, self._attempt.authority is not None)
        return self._call.progress()

    async def run(self) -> Outcome:
        """Plan the run and call its graph. A refusal, or a failure of the graph, is raised and not returned."""
        services, spec, attempt = self._services, self._spec, self._attempt
        if attempt.queued:
            await until_available(self._leave_queue)
            spec = self._spec = await until_available(lambda: services.planner.with_loan(self._spec))
        approves = any(decision.status == "approved" for decision in spec.decisions)
        use = spec.invocation(spec.caller.user_id if approves else None)
        purpose: AccessContext = "threads.read" if spec.request.lacks_loan else "threads.create_run"
        async with services.graphs.open(spec.graph_id, use, purpose, self._saver, patient=True) as graph:
            self._private_keys = private_keys(graph)
            await until_available(lambda: services.drift.record_types(spec.graph_id, graph))
            if services.planner.may_have_drifted(spec, attempt.thread_stamp):
                await until_available(lambda: services.planner.check_drift(spec, graph, self._saver.writer))
            if attempt.queued:
                keys = dict(spec.sent_state)
                await until_available(lambda: services.drift.require_known_keys(spec.run_id, spec.graph_id, keys))
            if attempt.attempt > 1 and (outcome := await self._take_over(graph)):
                return outcome
            # Plain input that was accepted a moment ago needs no second look at the thread.
            as_accepted = spec
            spec = self._spec = self._with_current_names(graph)
            was_checked = services.graphs.fixed(spec.graph_id) is not None and spec is as_accepted
            if spec.is_plain_input and not attempt.queued and (was_checked or is_valid_anywhere(graph, spec)):
                return await self._start_turn(graph, Plan("start_turn", spec.inherited), _UNREAD)
            access = await until_available(self._find_access)
            return await self._follow(
                graph, access, await until_available(lambda: services.planner.read(access, spec, graph))
            )

    def _with_current_names(self, graph: Graph) -> RunSpec:
        """The run with today's field names. A queued run, a cron or a client may be older than a migration."""
        spec, kwargs = self._spec, self._spec.kwargs
        migrations = self._services.drift.migrations[spec.graph_id]
        if migrations.version == 1:
            return spec
        if isinstance(kwargs.input, dict):
            kwargs = replace(kwargs, input=migrations.with_current_names(kwargs.input, graph.channels))
        if kwargs.command and spec.update:
            update = migrations.with_current_names(spec.update, graph.channels)
            kwargs = replace(kwargs, command=kwargs.command | {"update": update})
        if kwargs.command and spec.goto:
            goto = [renamed_target(target, graph, migrations) for target in kwargs.command["goto"]]
            kwargs = replace(kwargs, command=kwargs.command | {"goto": goto})
        return spec if kwargs == spec.kwargs else replace(spec, kwargs=kwargs)

    async def _leave_queue(self) -> None:
        """Check blocks and token budgets again: either may have changed while the run waited in the queue."""
        blocks, caller = self._services.blocks, self._spec.caller
        if not self._attempt.begun:
            await self._services.turnstile.enter(caller.tenant_id, caller.user_id)
            await blocks.check(caller)
        elif await blocks.is_blocked(caller.tenant_id, self._spec.request.actor.identity, None):
            raise Blocked
        if not self._begun:
            await self._services.planner.require_assistant(self._spec)
        if self._attempt.attempt == 1:  # the runs ahead of it may have spent the budget
            await require_tokens_left(self._services.checkpoints.db, self._services.policy, self._spec)

    async def _find_access(self) -> ThreadAccess:
        """Check again that the caller has the thread and may use the graph."""
        spec = self._spec
        interrupt_ids = [decision.interrupt_id for decision in spec.decisions]
        access = await self._services.access.find(spec.caller, spec.thread_id, interrupt_ids=interrupt_ids)
        if access is None:
            raise ThreadNotFound("The thread is no longer shared with this run's caller.")
        self._services.planner.require_graph_use(access, spec)
        return access

    async def _follow(self, graph: Graph, access: ThreadAccess, thread: StartingPoint) -> Outcome:
        """Ask the rules, and do what they say."""
        spec = self._spec
        plan = self._services.planner.plan(access, spec, graph, thread, starting=True)
        match plan.action:
            case "start_turn":
                return await self._start_turn(graph, plan, thread)
            case "report_pause":
                return self._settled(pause_again(thread))
            case "ask_retry":
                return self._settled(ask_retry(thread, spec.request))
        if not await self._begin(plan, thread):
            return await self._follow(graph, access, without_ticket(thread))
        if plan.action == "leave":
            return await self._leave(graph, plan)
        address = spec.kwargs.checkpoint if thread.replays else None
        if spec.goto and thread.start and not (plan.decided or address or thread.start.has_results):
            # A fork stores the command's effect as a checkpoint of its own, which shows the tasks that it starts.
            address = {"checkpoint_id": thread.start.checkpoint_id}
        editor = access if spec.answers_after_edit else None
        return await self._call_graph(graph, plan, command_for(spec, plan), address, thread.start, editor=editor)

    async def _start_turn(self, graph: Graph, plan: Plan, thread: StartingPoint) -> Outcome:
        """Call the graph with new input, which replaces any pause."""
        spec, is_idle = self._spec, self._attempt.thread_status == "idle"
        new_input = spec.kwargs.input
        if thread.replays or not is_idle:  # before it begins: reading the thread may still refuse the run
            new_input = await input_after(graph, thread.start or await locate(graph, spec.thread_id), new_input)
        if plan.authority or not is_idle:
            await self._begin(plan, thread)
        self._begun = True
        return await self._call_graph(graph, plan, new_input, spec.kwargs.checkpoint if thread.replays else None, None)

    async def _begin(self, plan: Plan, thread: StartingPoint) -> bool:
        """Leave the thread's pause. False, with nothing changed, if a copy of the thread has spent its ticket."""
        writer = self._saver.writer
        if plan.action != "go_on":
            await self._services.cancel_children(writer)
        writer.changes.begin = Begin(
            supersede=plan.steering or plan.action == "leave" or not plan.decided,
            ticket_id=thread.pause.ticket_id if thread.pause and plan.action == "go_on" else None,
            needs_ticket=plan.needs_ticket,
            authority=plan.authority.labels() if plan.authority else None,
            approved_retry=plan.approved_retry,
        )
        if plan.steering:
            writer.changes.audit.append(audit.entry("steered", graph_id=self._spec.graph_id))
        self._begun = True  # a cancel may come while the commit is on its way
        await writer.commit()
        self._begun = writer.begun
        return self._begun

    async def _take_over(self, graph: Graph) -> Outcome | None:
        """Go on from where an earlier attempt stopped. None if that left nothing behind."""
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
            return await self._call_graph(graph, plan, None, None, position, repeats=True)
        answers_only = position is not None and position.has_command
        if not answers_only:
            spec = self._spec = self._with_current_names(graph)
        command = command_for(spec, plan, answers_only=answers_only)
        return await self._call_graph(graph, plan, command, spec.kwargs.checkpoint, position, repeats=True)

    async def _call_graph(
        self,
        graph: Graph,
        plan: Plan,
        graph_input: Any,
        address: dict[str, Any] | None,
        start: Position | None,
        *,
        repeats: bool = False,
        editor: ThreadAccess | None = None,
    ) -> Outcome:
        """Call the graph, and work out where that leaves the thread.

        `repeats` says that the graph begins with events that have been published already. `editor` is the caller, if
        they have answers for the gates that an edit replaced.
        """
        spec, saver = self._spec, self._saver
        if spec.request.lacks_loan:  # withdrawn between two attempts
            raise AssistantWithdrawn
        shown = await until_available(lambda: self._values_shown(start)) if start else {}
        keys = input_keys(graph) if needs_other_people(self._services.policy.graph(spec.graph_id)) else None
        if keys is not None:
            graph = with_input_keys_only(graph)
        call = self._call = GraphCall(self._services, spec, plan, self._io, Review(shown, keys))
        result = await call.run(graph, graph_input, address, repeats=repeats)
        if not isinstance(result, CallResult):
            return result
        end = result.end
        if editor and start and end.paused and (answered := await self._answer_edit(editor, plan, result.gates, start)):
            return await self._call_graph(
                graph, answered, command_for(spec, answered, answers_only=True), None, start, repeats=True
            )
        if result.rejected_nodes and not end.paused:
            return await self._leave(graph, plan, start, result.rejected_nodes)
        saver.seal()
        finished = end.saw_values and not end.paused
        # If it has written nothing over another graph's checkpoint, that graph's work may still wait there.
        if finished and (saver.touched or start is None or start.graph_id in (None, spec.graph_id)):
            settlement = Settlement(
                "idle", dumps(end.values), saver.newest_id, spec.graph_id if saver.touched else None
            )
            return Settled(settlement, (), self._private_keys)
        if not finished:
            saver.mark_checkpoint()
        async with self._services.open_last_writer(spec, saver, graph) as last_writer:
            position = await locate(last_writer, spec.thread_id)
        settlement = pause_at(
            position,
            spec.request,
            result.gates,
            has_authority=result.has_authority,
            not_approved=end.not_approved,
            in_child=bool(spec.parents),
        )
        return self._settled(settlement, end)

    async def _values_shown(self, start: Position) -> dict[str, str | None]:
        approvals, spec = self._services.approvals, self._spec
        if not await is_reviewed(approvals, self._services.policy, spec.graph_id, spec.parents.get("parent_thread_id")):
            return {}  # many graphs put a timestamp or a model's words in the value, and would ask for ever
        return await values_shown(approvals, spec.thread_id, start.checkpoint_id)

    async def _answer_edit(
        self, access: ThreadAccess, plan: Plan, gates: Sequence[Gate], start: Position
    ) -> Plan | None:
        """The graph has asked again, with the edited values. Record that, and the caller's answer to it."""
        spec, policy, writer = self._spec, self._services.policy, self._saver.writer
        if self._saver.newest_id != start.checkpoint_id:
            return None  # the graph has gone further, so these are other gates
        answered = decide_after_edit(access, policy, plan, spec.request, start, gates, spec.answers_after_edit)
        if answered is None or answered.authority is None:
            return None
        decisions = [decision for decision, _ in answered.decided]
        asked = [gate for gate in gates if any(gate.interrupt.id == one.interrupt_id for one in decisions)]
        self._saver.write_interrupts()
        changes = writer.changes
        changes.ask = pause_row(new_pause(spec.request, start, asked, with_ticket=False), asked, policy)
        changes.votes = [one.vote(spec.caller.user_id, policy.graph(spec.graph_id)) for one in decisions]
        changes.audit += [one.audit_entry(spec.graph_id, spec.run_id) for one in decisions]
        changes.begin = Begin(authority=answered.authority.labels())
        await writer.commit()
        return answered

    async def _leave(
        self, graph: Graph, plan: Plan, start: Position | None = None, rejected_nodes: Collection[str] = ()
    ) -> Settled:
        """End the turn after a rejection or an abandonment, by clearing the work that waited behind the pause.

        If the run has first carried the other branches on, `start` is where it began, and `rejected_nodes` is what
        the graph then reported.
        """
        rejected = {approval.node for decision, approval in plan.decided if decision.status == "rejected"}
        rejected.update(rejected_nodes)
        async with self._services.open_last_writer(self._spec, self._saver, graph) as last_writer:
            position = await locate(last_writer, self._spec.thread_id)
            if position and (position.has_work_of_any_graph or position.has_open_tool_calls):
                await leave(last_writer, position, sorted(rejected), start.finished_messages() if start else ())
            self._saver.seal()
            position = await locate(last_writer, self._spec.thread_id)
        return self._settled(Settlement.at(position) if position else Settlement("idle", None, None, None))

    def _settled(self, settlement: Settlement, end: StreamEnd | None = None) -> Settled:
        hidden = [] if self._spec.thread_scoped else self._private_keys
        events = closing_events(self._spec.kwargs, settlement, end or StreamEnd(), hidden)
        return Settled(settlement, events, self._private_keys)
