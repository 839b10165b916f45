"""Reads how a thread stands, and asks the rules what a run may do to it."""

import dataclasses

from threadgate.approvals.gates import with_current_kind
from threadgate.approvals.position import Position, locate
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.records import ApprovalRecord, Approvals, Pause
from threadgate.approvals.rules import EarlyCheck, Intent, Plan, Starting, StartingPoint, plan_run
from threadgate.assistants.loans import Loans
from threadgate.auth.blocks import BlockList
from threadgate.db.writer import ThreadWriter
from threadgate.errors import AssistantWithdrawn, CheckpointNotFound, InvalidRequest
from threadgate.langgraph_adapter.interrupts import stops_in
from threadgate.langgraph_adapter.topology import first_nodes
from threadgate.logs import current_ids
from threadgate.project.graphs import Graph
from threadgate.project.inputs import check_message_count, check_values, judges_by_state
from threadgate.project.policy import Policy
from threadgate.state_migration.guard import DriftGuard
from threadgate.threads.access import AccessControl, ThreadAccess
from threadgate.worker.spec import RunSpec


class Planner:
    """Gathers what `plan_run` needs, both when a run is accepted and when it starts."""

    def __init__(
        self,
        access: AccessControl,
        blocks: BlockList,
        approvals: Approvals,
        policy: Policy,
        drift: DriftGuard,
        loans: Loans,
    ) -> None:
        self._access, self._blocks, self._approvals = access, blocks, approvals
        self._policy, self._drift, self._loans = policy, drift, loans

    async def with_loan(self, spec: RunSpec) -> RunSpec:
        """The run with what it borrows from a shared assistant. If that is withdrawn, `plan` lets it only leave."""
        if not spec.request.lacks_loan:
            return spec
        request = await self._loans.filled(spec.request)
        current_ids().keep_private(request.values)
        current_ids().keep_private(request.headers)
        current_ids().keep_private(request.config)
        return dataclasses.replace(spec, request=request)

    async def require_assistant(self, spec: RunSpec) -> None:
        """Raise if a queued run has lost its assistant. One that goes on from a pause, or leaves it, is exempt."""
        if not (spec.decisions or spec.edit_ticket_id or spec.abandons):
            await self._loans.require_assistant(spec.request)

    def may_have_drifted(self, spec: RunSpec, stamp: str | None) -> bool:
        return stamp != self._drift.stamps[spec.graph_id] or spec.kwargs.checkpoint is not None

    async def check_drift(self, spec: RunSpec, graph: Graph, writer: ThreadWriter | None = None) -> None:
        resuming = any(not decision.drops for decision in spec.decisions)
        await self._drift.check(
            spec.thread_id, spec.graph_id, graph, spec.kwargs.checkpoint, resuming=resuming, writer=writer
        )

    def require_graph_use(self, access: ThreadAccess, spec: RunSpec) -> None:
        """Enforce the graph's `roles` and `tenants`. Its reviewers may decide without being allowed to use it."""
        reviewing = spec.decisions and spec.graph_id in self._policy.reviewed_by(access.caller)
        if not reviewing:
            self._policy.require_use(access.caller, spec.graph_id)

    async def read(self, access: ThreadAccess, spec: RunSpec, graph: Graph) -> StartingPoint:
        """Read the checkpoint that the run starts from, with its approvals and pause."""
        wanted = spec.kwargs.checkpoint
        start = await locate(graph, spec.thread_id) if access.exists else None
        replays = bool(wanted) and not (start and wanted == {"checkpoint_ns": "", "checkpoint_id": start.checkpoint_id})
        if wanted and replays:
            start = await locate(graph, spec.thread_id, wanted) if start else None
            if start is None:
                raise CheckpointNotFound
            if wanted["checkpoint_ns"] and spec.kwargs.input is not None:
                raise InvalidRequest("input cannot be sent to a subgraph's checkpoint.")
        if start is None:
            return StartingPoint()
        records = await self._approvals.of_thread(spec.thread_id, start.checkpoint_id)
        records = [await self._with_valid_approvers(one, spec) for one in records]
        records = [with_current_kind(one, start, self._policy.graph(one.graph_id)) for one in records]
        pause = await self._approvals.pause_of(spec.thread_id)
        pause = pause if pause and pause.checkpoint_id == start.checkpoint_id else None
        barred = await self._requester_is_barred(access, spec)
        return StartingPoint(
            start=start,
            replays=replays,
            may_skip_new_gate=replays and self._may_lie_behind_new_gate(spec.graph_id, graph, start),
            records=records,
            pause=pause,
            requester_is_barred=barred,
        )

    def _may_lie_behind_new_gate(self, graph_id: str, graph: Graph, start: Position) -> bool:
        """Any change of code may have put an approval in the way, and no checkpoint from before it would say so."""
        if self._drift.is_of_this_deploy(graph_id, start.metadata):
            return False
        if first_nodes(graph).issuperset(task.name for task in start.snapshot.tasks):
            return False  # new input gets there too
        rules = self._policy.graph(graph_id)
        # A breakpoint stops a replay whenever it was added.
        asking = (path for path, is_breakpoint in stops_in(graph) if not is_breakpoint)
        return needs_other_people(rules) or any(set(path).isdisjoint(rules.questions) for path in asking)

    def plan(self, access: ThreadAccess, spec: RunSpec, graph: Graph, thread: StartingPoint, *, starting: bool) -> Plan:
        """Ask the rules, and validate the request. With `starting`, the run holds the fence and its votes are cast."""
        in_subgraph = bool((spec.kwargs.checkpoint or {}).get("checkpoint_ns"))
        intent = Intent(
            graph_id=spec.graph_id,
            has_input=spec.kwargs.input is not None,
            abandons=spec.abandons,
            names_checkpoint=spec.kwargs.checkpoint is not None,
            steers=bool(spec.update or spec.goto) or in_subgraph or _turns_breakpoints_off(graph, spec, thread.pause),
            decisions=spec.decisions,
            edit_ticket_id=spec.edit_ticket_id,
            answers_edit=bool(spec.answers_after_edit),
            inherited=spec.inherited,
        )
        plan = plan_run(access, intent, thread, self._policy, Starting(spec.run_id) if starting else EarlyCheck())
        if spec.request.lacks_loan and plan.action != "leave":
            if not any(decision.status == "rejected" for decision in spec.decisions):
                raise AssistantWithdrawn
            return Plan("leave", decided=plan.decided)  # the other branches cannot go on
        _check_request(graph, spec, thread.start)
        return plan

    async def _with_valid_approvers(self, approval: ApprovalRecord, spec: RunSpec) -> ApprovalRecord:
        """Drop the voters who were blocked, or lost the thread, while the run waited in the queue."""
        if approval.run_id != spec.run_id or len(approval.approved_by) < 2:
            return approval
        needs_grant = not self._policy.graph(approval.graph_id).has_reviewers
        names = await self._approvals.valid_approvers(approval, needs_grant=needs_grant)
        return dataclasses.replace(approval, approved_by=names)

    async def _requester_is_barred(self, access: ThreadAccess, spec: RunSpec) -> bool:
        if (requester := spec.on_behalf_of) is None:
            return False
        blocked = await self._blocks.is_blocked(access.caller.tenant_id, requester, spec.request.session_id)
        return blocked or not await self._access.is_related(access, requester)


def without_ticket(thread: StartingPoint) -> StartingPoint:
    """The thread, once its ticket is known to be spent."""
    return dataclasses.replace(thread, pause=thread.pause and dataclasses.replace(thread.pause, ticket_id=None))


def _turns_breakpoints_off(graph: Graph, spec: RunSpec, pause: Pause | None) -> bool:
    """Whether the request leaves out a breakpoint that the graph was compiled with.

    A request's breakpoints replace the graph's own. Those that a decided pause was reached with are not news.
    """
    asked = spec.request.interrupt_before, spec.request.interrupt_after
    if spec.decisions and pause and asked == (pause.request.interrupt_before, pause.request.interrupt_after):
        return False
    return any(
        nodes and nodes != "*" and (own == "*" or not set(own) <= set(nodes))
        for nodes, own in zip(asked, (graph.interrupt_before_nodes, graph.interrupt_after_nodes), strict=True)
    )


def is_valid_anywhere(graph: Graph, spec: RunSpec) -> bool:
    """Whether the request is valid whatever the thread holds."""
    if judges_by_state(graph):
        return False
    try:
        _check_request(graph, spec, None)
    except InvalidRequest:
        return False
    return True


def _check_request(graph: Graph, spec: RunSpec, start: Position | None) -> None:
    kwargs = spec.kwargs
    check_message_count(graph, spec.sent_state)
    state = start.snapshot.values if start and isinstance(start.snapshot.values, dict) else None
    if kwargs.input is not None:
        check_values(graph, "input", kwargs.input, state, starts_turn=True)
    for update in [spec.update] if isinstance(spec.update, dict) else [dict([pair]) for pair in spec.update or ()]:
        check_values(graph, "command.update", update, state)
    named = {
        "command.goto": [target if isinstance(target, str) else target["node"] for target in spec.goto],
        "interrupt_before": kwargs.interrupt_before,
        "interrupt_after": kwargs.interrupt_after,
    }
    for name, nodes in named.items():
        if nodes and nodes != "*" and (unknown := set(nodes) - graph.nodes.keys()):
            raise InvalidRequest(f"{name}: the graph has no node named {min(unknown)}.")
    if spec.request.values and not spec.request.lacks_loan:
        spec.invocation().context(graph.context_schema)
