"""The rules of the gate: what a run may do to its thread, as one pure function.

`plan_run` is called under the thread's fence when a run starts, and only that call's answer counts. It is also called
when the run is accepted, to give an earlier and clearer refusal. Plain input that starts at once skips the call under
the fence, so runs/checking.py enforces what it takes: `thread:run`, and the graph's `roles` and `tenants`. Such a run
gets no authority of its own, but on a child thread it has its parent's. How many people must approve is in quorum.py.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from threadgate.approvals.answers import reviews_tools
from threadgate.approvals.authority import STEERED, Authority, combined
from threadgate.approvals.decisions import Decision, require_decider, require_steering, undecided_blocker
from threadgate.approvals.position import Position
from threadgate.approvals.quorum import Proposal, people_required
from threadgate.approvals.records import ApprovalRecord, Pause
from threadgate.auth.caller import Permission
from threadgate.errors import ApprovalClosed, Denied, InvalidRequest, NotAllowed
from threadgate.project.policy import Policy
from threadgate.threads.access import ThreadAccess

_OLDER_DEPLOY = (
    "An earlier deploy wrote this checkpoint in the middle of a turn, so replaying it could skip a newer approval."
    " Send the turn's input again."
)


@dataclass(frozen=True, slots=True)
class Intent:
    """What a run asks for."""

    graph_id: str
    has_input: bool
    abandons: bool
    names_checkpoint: bool
    # It has a `goto` or an `update`, names a subgraph's checkpoint, or turns the graph's breakpoints off.
    steers: bool
    decisions: Sequence[Decision]
    # The ticket of the state edit that it goes on from, and whether it also answers the gates that the edit replaced.
    edit_ticket_id: str | None
    answers_edit: bool
    # For a child thread's run: its parent's authority.
    inherited: Authority | None


@dataclass(frozen=True, slots=True, kw_only=True)
class StartingPoint:
    """How the thread stands. The defaults are those of a thread with no checkpoint."""

    # The checkpoint that the run starts from, and whether that is an earlier one than the newest.
    start: Position | None = None
    replays: bool = False
    # An earlier deploy wrote the replayed checkpoint, so it may lie behind an approval that has been added since.
    may_skip_new_gate: bool = False
    # The open approvals, and all that were ever made at `start`.
    records: Sequence[ApprovalRecord] = ()
    pause: Pause | None = None
    # The run would work for someone else, who has been blocked or has lost the thread.
    requester_is_barred: bool = False


@dataclass(frozen=True, slots=True)
class EarlyCheck:
    """The run has not been accepted yet. Its votes are not cast, so each is taken to complete its approval."""


@dataclass(frozen=True, slots=True)
class Starting:
    """The run holds the thread's fence, and its votes have been cast."""

    run_id: str


Stage = EarlyCheck | Starting


@dataclass(frozen=True, slots=True)
class Plan:
    """What the rules let a run do, and with which authority."""

    action: Literal["start_turn", "go_on", "leave", "report_pause", "ask_retry"]
    authority: Authority | None = None
    # The run may begin only if it is the first to spend the pause's ticket.
    needs_ticket: bool = False
    steering: bool = False
    # The decisions that it carries out, each with its approval.
    decided: Sequence[tuple[Decision, ApprovalRecord]] = ()
    # The breakpoints that it may pass.
    passes: frozenset[str] = frozenset()
    passes_all: bool = False
    # It carries out a decision to do work again that had been approved before.
    approved_retry: bool = False

    @property
    def answers(self) -> dict[str, Any]:
        """What the paused nodes get, by interrupt id."""
        return {
            one.interrupt_id: one.answer
            for one, approval in self.decided
            if approval.is_asked_by_node and not one.drops
        }

    @property
    def rejects(self) -> frozenset[str]:
        """The tasks that it drops."""
        sources = [approval.source for decision, approval in self.decided if decision.drops]
        return frozenset(task for source in sources if source for task in source.tasks)

    def passing(self, records: Sequence[ApprovalRecord]) -> Self:
        """This plan, with the breakpoints that it decides. A retry also passes those that its work had passed."""
        decided = [approval for _, approval in self.decided]
        if any(approval.is_retry for approval in decided):
            decided += [one for one in records if one.status == "approved" and not one.open]
        breakpoints = [approval for approval in decided if approval.kind == "breakpoint"]
        edited = any(approval.source and approval.source.by_edit for approval in decided)
        passes_all = self.passes_all or edited or any(approval.holds_whole_thread for approval in breakpoints)
        return dataclasses.replace(
            self, passes=frozenset(one.interrupt_id for one in breakpoints), passes_all=passes_all
        )


def plan_run(access: ThreadAccess, intent: Intent, thread: StartingPoint, policy: Policy, stage: Stage) -> Plan:
    """Work out what the run does and with which authority. Raises if the caller may not do this."""
    start = thread.start
    if intent.abandons:
        access.require(Permission.RUN)
        return Plan("leave")
    steering = _is_steering(intent, thread)
    at_edit = bool(thread.pause and intent.edit_ticket_id and intent.edit_ticket_id == thread.pause.ticket_id)
    if steering:
        _require_steering(access, intent, thread, policy)
    if intent.has_input:
        access.require(Permission.RUN)
        return Plan("start_turn", STEERED if steering else intent.inherited, steering=steering)

    needed = start.authority(forking=thread.replays) if start else None
    if _answers_an_approval(intent.decisions, thread.records):
        return Plan("report_pause")
    decided = _decided(access, intent.decisions, thread, policy, stage)
    if steering:
        if any(decision.drops for decision, _ in decided):
            raise InvalidRequest("A rejection cannot come with command.update or command.goto.")
        if intent.answers_edit and not at_edit:
            raise ApprovalClosed("The thread has moved on since the edit that this answer was sent for.")
        return Plan(
            "go_on",
            granted(access, decided, STEERED),
            needs_ticket=intent.answers_edit,
            steering=True,
            decided=decided,
            passes_all=not intent.answers_edit,
        )
    if intent.decisions:
        return _carry_out(access, decided, thread, needed) if decided else Plan("report_pause")
    if thread.replays:
        access.require(Permission.RUN)
        return Plan("go_on")

    # Empty input. Naming the newest checkpoint is how frontends regenerate a turn that failed.
    access.require(*([Permission.RESUME, Permission.RUN] if intent.names_checkpoint else [Permission.RESUME]))
    if start is None:
        raise InvalidRequest("input is required: the thread has nothing to continue from.")
    if thread.pause and thread.pause.pins_config and any(one.open for one in thread.records):
        return Plan("report_pause")
    if needed is None or (intent.inherited and not needed.own):
        return Plan("go_on", intent.inherited)
    return Plan("go_on", needed, needs_ticket=True) if at_edit else Plan("ask_retry")


def _is_steering(intent: Intent, thread: StartingPoint) -> bool:
    """Whether the run could step around a gate."""
    start = thread.start
    if intent.steers or intent.answers_edit:
        return True
    if intent.has_input or start is None:
        return False
    if start.graph_id not in (None, intent.graph_id):  # this graph's gates say nothing about another one's work
        return start.has_work_of_any_graph
    if thread.may_skip_new_gate:
        return True
    passed_here = any(one.checkpoint_id == start.checkpoint_id and not one.is_asked_by_node for one in thread.records)
    return thread.replays and start.has_work and (passed_here or start.authority(forking=True) is not None)


def _require_steering(access: ThreadAccess, intent: Intent, thread: StartingPoint, policy: Policy) -> None:
    graph_ids = {intent.graph_id, thread.start.graph_id if thread.start else None}
    try:
        require_steering(access, policy, graph_ids, thread.records)
    except Denied as denial:
        if thread.may_skip_new_gate and not intent.steers:
            raise type(denial)(f"{_OLDER_DEPLOY} {denial.detail}") from None
        raise
    policy.require_use(access.caller, intent.graph_id)


def _answers_an_approval(decisions: Sequence[Decision], records: Sequence[ApprovalRecord]) -> bool:
    """Whether an answer is for a question that policy has since made an approval, which has to be asked as one."""
    answered = {one.approval_id for one in decisions if one.status == "answered"}
    return any(one.approval_id in answered and not one.is_question for one in records)


def _decided(
    access: ThreadAccess, decisions: Sequence[Decision], thread: StartingPoint, policy: Policy, stage: Stage
) -> list[tuple[Decision, ApprovalRecord]]:
    """The decisions that are complete. One that still needs other people is only a vote."""
    if not decisions:
        return []
    here = thread.start and thread.start.checkpoint_id
    open_here = {one.approval_id: one for one in thread.records if one.open and one.checkpoint_id == here}
    if thread.pause is None or any(one.approval_id not in open_here for one in decisions):
        raise ApprovalClosed("The thread has moved on since this approval was requested.")
    decided = [(one, open_here[one.approval_id]) for one in decisions]
    if isinstance(stage, Starting):  # the vote that completes an approval puts its run's id there
        decided = [(one, approval) for one, approval in decided if approval.run_id == stage.run_id]
    requester = thread.pause.request.actor
    for decision, approval in decided:
        require_decider(access, policy, approval)
        tools = reviews_tools(approval)
        proposal = Proposal(requester=requester, asked=approval.value, reviews_tools=tools, answer=decision.answer)
        required = people_required(policy.graph(approval.graph_id), proposal)
        if isinstance(stage, Starting) and decision.status == "approved" and len(approval.approved_by) < required:
            raise ApprovalClosed(
                f"This takes {required} approvals. Policy has changed, or an earlier vote no longer counts."
            )
    return decided


def _carry_out(
    access: ThreadAccess,
    decided: Sequence[tuple[Decision, ApprovalRecord]],
    thread: StartingPoint,
    needed: Authority | None,
) -> Plan:
    """Plan a run that adds nothing but its decisions, so that the work goes on as its requester."""
    decisions = [decision for decision, _ in decided]
    retried = any(approval.is_retry and decision.status == "approved" for decision, approval in decided)
    blocker = undecided_blocker(thread.records, decisions)
    needs_ticket = needed is not None and not retried
    no_ticket = needs_ticket and not (thread.pause and thread.pause.ticket_id)
    if any(decision.status == "rejected" for decision in decisions):
        untraceable = any(one.drops and not (approval.source and approval.source.tasks) for one, approval in decided)
        if untraceable or blocker or no_ticket or thread.requester_is_barred:  # the other branches cannot go on
            return Plan("leave", decided=decided)
    if thread.requester_is_barred:
        raise NotAllowed("Whoever made this request is blocked or no longer has the thread. It can only be rejected.")
    if blocker:
        raise ApprovalClosed(f"Going on would also pass the approval {blocker.approval_id}. Decide that one first.")
    if no_ticket:
        return Plan("ask_retry")
    used = {one.interrupt_id for one in thread.records if one.status == "approved" and not one.open}
    authority = granted(access, decided, needed, keeps_decider=bool(used))
    approved_retry = retried or any(one.status == "approved" and one.interrupt_id in used for one in decisions)
    return Plan("go_on", authority, needs_ticket, decided=decided, approved_retry=approved_retry).passing(
        thread.records
    )


def granted(
    access: ThreadAccess,
    decided: Sequence[tuple[Decision, ApprovalRecord]],
    earlier: Authority | None,
    *,
    keeps_decider: bool = False,
) -> Authority | None:
    """The authority of a run that carries these decisions out, on top of what it goes on with.

    A no clears the earlier decider's name, unless `keeps_decider` says that they approved a branch beside this one.
    """
    authorities = [earlier]
    for decision, approval in decided:
        if decision.status == "approved":
            # What follows a subgraph or a child thread may rest on the approval too.
            at_root = approval.source is not None and not approval.source.in_subgraph and not access.parent_id
            authorities.append(
                Authority("tools" if at_root and reviews_tools(approval) else "work", access.caller.user_id)
            )
        elif decision.status == "rejected" and not decision.drops and not reviews_tools(approval):
            # The graph has to act on this no. What it then does is still not for anyone to replay.
            widened = combined([authorities[0], STEERED]) or STEERED
            authorities[0] = widened if keeps_decider else dataclasses.replace(widened, approved_by=None)
    return combined(authorities)
