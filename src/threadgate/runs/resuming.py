"""What a request with no input says to a stopped thread: which gates it decides, and whose work then goes on."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from threadgate.approvals.decisions import (
    Decision,
    DecisionRequest,
    decide,
    decide_by_resume,
    decide_with,
    may_steer,
    require_decider,
    undecided_blocker,
)
from threadgate.approvals.edits import answers_for
from threadgate.approvals.records import ApprovalRecord, Approvals, Pause
from threadgate.approvals.unnamed import name_interrupt
from threadgate.assistants.defaults import default_assistant_id
from threadgate.errors import ApprovalClosed, DecisionUnclear, NothingToResume
from threadgate.project.invocation import GraphRequest
from threadgate.project.policy import Policy
from threadgate.runs.pinned_config import with_new_credentials
from threadgate.threads.access import ThreadAccess
from threadgate.worker.spec import RunSpec


@dataclass(frozen=True, slots=True)
class DirectDecision:
    """A decision that was sent to /approvals/{id}/decision, and not as a run's `command.resume`."""

    approval: ApprovalRecord
    request: DecisionRequest


async def resume_pause(
    approvals: Approvals,
    policy: Policy,
    access: ThreadAccess,
    spec: RunSpec,
    own_values: dict[str, Any],
    own_config: dict[str, Any],
    direct: DirectDecision | None,
) -> RunSpec:
    """`spec`, with its decisions and with the request that it goes on with. The sender's own config is given apart."""
    records = await approvals.of_thread(spec.thread_id) if access.exists else []
    pause = await approvals.pause_of(spec.thread_id) if access.exists else None
    sender, steers = spec.request, bool(spec.update or spec.goto)

    def as_pinned(pinned: GraphRequest) -> GraphRequest:
        if pinned.actor.identity == access.caller.user_id:
            pinned = with_new_credentials(pinned, spec, own_values, policy.graph(spec.graph_id).credentials)
        return with_breakpoints(pinned)

    def with_breakpoints(pinned: GraphRequest) -> GraphRequest:
        if direct:  # /decision has no breakpoints of its own to send
            return pinned
        return dataclasses.replace(
            pinned, interrupt_before=sender.interrupt_before, interrupt_after=sender.interrupt_after
        )

    def with_own_config(pinned: GraphRequest) -> GraphRequest:
        return dataclasses.replace(
            with_breakpoints(pinned).with_own(own_values, access.caller.headers, access.caller),
            actor=sender.actor,
            session_id=sender.session_id,
            config=pinned.config | own_config,
            metadata=pinned.metadata | sender.metadata,
        )

    is_own = pause is not None and pause.request.actor.identity == access.caller.user_id
    if pause and pause.edit is not None and not direct and not spec.abandons and _goes_on_from(pause, spec):
        # Whoever continues an edit does so as themselves: the requester has not asked for what it made of their work.
        if may_steer(access, policy, spec.graph_id):
            request = with_own_config(pause.request) if is_own else sender
        else:  # the editor has not seen any other config
            blank = GraphRequest.blank(access.caller, spec.graph_id, default_assistant_id(spec.graph_id))
            request = as_pinned(pause.request) if is_own else with_breakpoints(blank)
        answers = {} if spec.resume is None else answers_for(pause.edit, spec.resume)
        kwargs = dataclasses.replace(spec.kwargs, checkpoint=None)
        return dataclasses.replace(
            spec, kwargs=kwargs, request=request, edit_ticket_id=pause.ticket_id, answers_after_edit=answers
        )

    resume = await name_interrupt(approvals, access, policy, records, spec.resume)
    decisions = _decisions(access, policy, spec, resume, records, pause, direct)
    if not decisions:
        return spec
    decided = [one for one in records if any(one.approval_id == d.approval_id for d in decisions)]
    if pause is None or len(decided) < len(decisions):
        raise ApprovalClosed
    _check_decidable(spec, records, decided, decisions)
    if steers:  # more than an answer: the sender's own work, with nothing of another's
        request = with_own_config(pause.request) if is_own else sender
    elif is_own and not access.parent_id and not (pause.pins_config and all(one.is_question for one in decided)):
        request = with_own_config(pause.request)
    else:
        request = as_pinned(pause.request)
    kwargs = dataclasses.replace(spec.kwargs, checkpoint=None)
    return dataclasses.replace(spec, kwargs=kwargs, request=request, decisions=decisions)


def _decisions(
    access: ThreadAccess,
    policy: Policy,
    spec: RunSpec,
    resume: Any,
    records: list[ApprovalRecord],
    pause: Pause | None,
    direct: DirectDecision | None,
) -> list[Decision]:
    requester = pause.request.actor if pause else None
    if direct:
        return [decide(access, policy, direct.approval, requester, direct.request)]
    if resume is not None:
        return decide_by_resume(access, policy, records, requester, resume)
    if spec.kwargs.command:
        return []
    # Empty input is how LangGraph's clients pass a breakpoint. It never repeats approved work.
    waiting = [
        one for one in records if one.is_pending and not one.is_asked_by_node and _starts_at(spec, one.checkpoint_id)
    ]
    if any(approval.is_retry for approval in waiting):
        return []
    for approval in waiting:
        require_decider(access, policy, approval)
    if any(approval.requested_by != access.caller.user_id for approval in waiting):  # they may have replaced it since
        raise DecisionUnclear(f"Someone else made this request. {DecisionUnclear.__doc__}")
    return [decide_with(access, policy, approval, requester, True) for approval in waiting]


def _check_decidable(
    spec: RunSpec, records: list[ApprovalRecord], decided: list[ApprovalRecord], decisions: list[Decision]
) -> None:
    blocker = undecided_blocker(records, decisions)
    if blocker and not any(decision.status == "rejected" for decision in decisions):
        raise DecisionUnclear(f"Going on would also pass the approval {blocker.approval_id}. Decide that one first.")
    for approval in decided:
        if approval.graph_id != spec.graph_id:
            raise NothingToResume(f"The thread is paused in the graph {approval.graph_id}, not in {spec.graph_id}.")
        if not _starts_at(spec, approval.checkpoint_id):
            raise NothingToResume("The pending interrupt is not at this checkpoint.")


def _goes_on_from(pause: Pause, spec: RunSpec) -> bool:
    return pause.request.graph_id == spec.graph_id and _starts_at(spec, pause.checkpoint_id)


def _starts_at(spec: RunSpec, checkpoint_id: str) -> bool:
    """Whether the run names no checkpoint, or this root checkpoint, or a subgraph's under it."""
    address = spec.kwargs.checkpoint
    if address is None:
        return True
    root = address.get("checkpoint_map", {}).get("") if address["checkpoint_ns"] else address["checkpoint_id"]
    return bool(root == checkpoint_id)
