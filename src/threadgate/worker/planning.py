"""What a run would do to its thread, and whether its caller may do that.

The same examination is made when the run is accepted, for a clear refusal, and under the fence when it starts, since
the thread may have moved by then. Only the second one protects anything.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from threadgate.approvals.decisions import (
    DecisionRequest,
    approved_by,
    decide,
    decide_by_resume,
    require_decider,
    require_steering,
    undecided_blocker,
)
from threadgate.approvals.gates import Position, locate
from threadgate.approvals.records import Approval, Approvals, Approved
from threadgate.auth.caller import Permission
from threadgate.db.writer import ThreadWriter
from threadgate.errors import ApprovalClosed, CheckpointNotFound, DecisionUnclear, InvalidRequest, NothingToResume
from threadgate.project.graphs import Graph, Graphs
from threadgate.project.inputs import check_values
from threadgate.project.policy import Policy
from threadgate.state_migration.guard import DriftGuard
from threadgate.threads.access import ThreadAccess
from threadgate.threads.state import States
from threadgate.worker.spec import RunSpec


@dataclass(slots=True)
class Plan:
    action: Literal["run", "drop", "ask_again"] = "run"
    approved: Approved = None
    steering: bool = False
    # The checkpoint that the run starts from, and whether LangGraph must be told of it.
    start: Position | None = None
    addressed: bool = False
    records: list[Approval] = field(default_factory=list)


def is_plain_input(order: RunSpec) -> bool:
    """New input at the newest checkpoint, which takes `thread:run` whatever the thread has been through."""
    kwargs = order.kwargs
    return kwargs.input is not None and not (kwargs.checkpoint or kwargs.interrupt_before or kwargs.interrupt_after)


class Planner:
    def __init__(self, graphs: Graphs, states: States, approvals: Approvals, policy: Policy, drift: DriftGuard) -> None:
        self._drift = drift
        self._graphs, self._states, self._approvals, self._policy = graphs, states, approvals, policy

    async def accept(
        self, access: ThreadAccess, order: RunSpec, verdict: tuple[Approval, DecisionRequest] | None = None
    ) -> None:
        """Refuse the order, or fill in the decisions that it makes."""
        if verdict:
            order.private.decisions = [decide(access, self._policy, *verdict)]
        if order.kwargs.input is not None:
            access.require(Permission.RUN)
        else:
            await self._find_decisions(access, order)
        self.require_graph_use(access, order)
        if access.graph_id and self.may_have_drifted(order, access.stamp):
            async with self._graphs.open(order.graph_id, order.invocation(), "threads.read") as graph:
                await self.check_drift(order, graph)
        fixed = self._graphs.fixed(order.graph_id)
        if is_plain_input(order) and (passes_quick_check(fixed, order) if fixed else access.status == "idle"):
            return  # a factory's input is checked when the run starts: building a graph may be costly
        if access.busy and order.private.decisions and not (order.update or order.goto):
            return  # the thread is on the move, so only its run's start can tell
        async with self._states.open(access, order.graph_id) as graph:
            await self.examine(access, order, graph, settled=not access.busy)

    def may_have_drifted(self, order: RunSpec, stamp: str | None) -> bool:
        return stamp != self._drift.stamps[order.graph_id] or order.kwargs.checkpoint is not None

    async def check_drift(self, order: RunSpec, graph: Graph, lease: ThreadWriter | None = None) -> None:
        resuming = any(not decision.drops for decision in order.private.decisions)
        await self._drift.check(
            order.thread_id, order.graph_id, graph, order.kwargs.checkpoint, resuming=resuming, lease=lease
        )

    def require_graph_use(self, access: ThreadAccess, order: RunSpec) -> None:
        reviewing = order.private.decisions and order.graph_id in self._policy.reviewed_by(access.caller)
        if not reviewing:
            self._policy.require_use(access.caller, order.graph_id)

    async def examine(self, access: ThreadAccess, order: RunSpec, graph: Graph, *, settled: bool = True) -> Plan:
        """With `settled` false, the thread has other runs, and its newest checkpoint says nothing about this one."""
        plan = await self._find_start(access, order, graph)
        start, kwargs = plan.start, order.kwargs
        written_by = start.metadata.get("graph_id") if start else None
        plan.steering = _turns_breakpoints_off(graph, order)
        if kwargs.input is not None:
            access.require(Permission.RUN)
        elif order.private.decisions:
            self._check_decisions(order, plan)
        elif order.abandons:
            access.require(Permission.RUN)
            plan.action, plan.addressed = "drop", False
        elif kwargs.command or (kwargs.checkpoint or {}).get("checkpoint_ns"):
            plan.steering = True
            # A fork stores the command's effect as a checkpoint of its own, which shows the tasks that it starts.
            plan.addressed = plan.addressed or bool(order.goto and start)
        elif start and (plan.addressed or settled) and start.has_work and written_by not in (None, order.graph_id):
            plan.steering = True  # this graph's gates say nothing about the work that another one left
        elif start and plan.addressed:
            plan.steering |= await self._replays_gated_work(start, plan.records)
            if not plan.steering:
                access.require(Permission.RUN)
        else:
            # Naming the newest checkpoint is how frontends regenerate a turn that failed.
            access.require(*([Permission.RESUME, Permission.RUN] if kwargs.checkpoint else [Permission.RESUME]))
            if settled:
                await self._plan_continuation(plan)
        if plan.steering or order.update or order.goto:
            plan.steering, plan.approved = True, "work"
            require_steering(access, self._policy, {order.graph_id, written_by}, plan.records)
            self._policy.require_use(access.caller, order.graph_id)
        _check_request(graph, order, start)
        return plan

    async def _find_decisions(self, access: ThreadAccess, order: RunSpec) -> None:
        records = await self._approvals.of_thread(order.thread_id) if access.exists else []
        private, checkpoint = order.private, order.kwargs.checkpoint
        if order.resume is not None:
            private.decisions = decide_by_resume(access, self._policy, records, order.resume)
        elif not private.decisions and not order.kwargs.command:
            for approval in records:
                if approval.blocks and approval.is_pending and _starts_at(checkpoint, approval):
                    require_decider(access, self._policy, approval)
                    # Empty input is how LangGraph's clients pass a breakpoint. It never repeats approved work.
                    if approval.kind == "breakpoint":
                        private.decisions = decide_by_resume(access, self._policy, [approval], True)
        decided = [one for one in records if one.approval_id in {d.approval_id for d in private.decisions}]
        if len(decided) < len(private.decisions):
            raise ApprovalClosed
        if blocker := decided and undecided_blocker(records, private.decisions):
            raise DecisionUnclear(
                f"Going on would also pass the approval {blocker.approval_id}. Decide that one first."
            )
        for approval in decided:
            if approval.graph_id != order.graph_id:
                raise NothingToResume(
                    f"The thread is paused in the graph {approval.graph_id}, not in {order.graph_id}."
                )
            if not _starts_at(checkpoint, approval):
                raise NothingToResume("The pending interrupt is not at this checkpoint.")
            if approval.kind != "question" or approval.carries:
                order.pin_to(approval)
            order.kwargs.checkpoint = None

    async def _find_start(self, access: ThreadAccess, order: RunSpec, graph: Graph) -> Plan:
        wanted = order.kwargs.checkpoint
        start = await locate(graph, order.thread_id) if access.exists else None
        is_newest = start and wanted == {"checkpoint_ns": "", "checkpoint_id": start.checkpoint_id}
        if wanted and not is_newest:
            start = await locate(graph, order.thread_id, wanted) if start else None
            if start is None:
                raise CheckpointNotFound
            if wanted["checkpoint_ns"] and order.kwargs.input is not None:
                raise InvalidRequest("input cannot be sent to a subgraph's checkpoint.")
        records = await self._approvals.of_thread(order.thread_id, start.checkpoint_id) if start else []
        return Plan(start=start, addressed=bool(wanted and not is_newest), records=records)

    def _check_decisions(self, order: RunSpec, plan: Plan) -> None:
        decisions = order.private.decisions
        standing = {
            one.approval_id
            for one in plan.records
            if one.open and plan.start and one.checkpoint_id == plan.start.checkpoint_id
        }
        if any(one.approval_id not in standing for one in decisions) or undecided_blocker(plan.records, decisions):
            raise ApprovalClosed("The thread has moved on since this approval was requested.")
        if any(decision.drops for decision in decisions):
            plan.action = "drop"
        else:
            plan.approved = approved_by(plan.records, decisions)

    async def _replays_gated_work(self, start: Position, records: list[Approval]) -> bool:
        # A replay asks the interrupts of its checkpoint anew, so the decisions made there do not count against it.
        here = [one for one in records if one.checkpoint_id == start.checkpoint_id]
        return start.has_work and (
            start.approved_work() is not None
            or start.metadata.get("source") == "update"
            or any(one.blocks for one in here)
            or bool(await start.nodes_at_breakpoints())
        )

    async def _plan_continuation(self, plan: Plan) -> None:
        """Empty input at the newest checkpoint, with no decision."""
        start = plan.start
        if start is None:
            raise InvalidRequest("input is required: the thread has nothing to continue from.")
        open_records = [one for one in plan.records if one.open]
        asked = [
            gate for gate in start.interrupt_gates(()) if all(gate.interrupt.id != r.interrupt_id for r in open_records)
        ]
        if (
            any(one.kind != "question" or one.carries for one in open_records)
            or asked
            or start.approved_work(plan.records)
            or await start.nodes_at_breakpoints()
        ):
            plan.action = "ask_again"
        elif start.has_work and start.metadata.get("source") == "update":
            plan.approved = "work"  # whoever edited the state was entitled to, and the edit is good for one go


def _starts_at(checkpoint: dict[str, Any] | None, approval: Approval) -> bool:
    if checkpoint is None:
        return True
    root = checkpoint.get("checkpoint_map", {}).get("") if checkpoint["checkpoint_ns"] else checkpoint["checkpoint_id"]
    return bool(root == approval.checkpoint_id)


def _turns_breakpoints_off(graph: Graph, order: RunSpec) -> bool:
    """A request's breakpoints replace the graph's own."""
    return any(
        asked and asked != "*" and (own == "*" or not set(own) <= set(asked))
        for asked, own in (
            (order.kwargs.interrupt_before, graph.interrupt_before_nodes),
            (order.kwargs.interrupt_after, graph.interrupt_after_nodes),
        )
    )


def passes_quick_check(graph: Graph, order: RunSpec) -> bool:
    """Whether the request is valid whatever the thread holds."""
    try:
        _check_request(graph, order, None)
    except InvalidRequest:
        return False
    return True


def _check_request(graph: Graph, order: RunSpec, start: Position | None) -> None:
    kwargs = order.kwargs
    state = start.snapshot.values if start and isinstance(start.snapshot.values, dict) else None
    if kwargs.input is not None:
        check_values(graph, "input", kwargs.input, state)
    for key, value in order.update.items() if isinstance(order.update, dict) else order.update or ():
        check_values(graph, "command.update", {key: value}, state)
    named = {
        "command.goto": [target if isinstance(target, str) else target["node"] for target in order.goto],
        "interrupt_before": kwargs.interrupt_before,
        "interrupt_after": kwargs.interrupt_after,
    }
    for name, nodes in named.items():
        if nodes and nodes != "*" and (unknown := set(nodes) - graph.nodes.keys()):
            raise InvalidRequest(f"{name}: the graph has no node named {min(unknown)}.")
    if order.private.values:
        order.invocation().context(graph.context_schema)
