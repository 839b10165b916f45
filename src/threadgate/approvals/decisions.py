"""Who may decide, and what a request decides. `command.resume` and /decision both end up in `decide`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from threadgate.approvals import answers
from threadgate.approvals.records import Approval, Approved
from threadgate.auth.caller import Permission
from threadgate.errors import ApprovalClosed, DecisionUnclear, NotAllowed, NothingToResume
from threadgate.fields import Text
from threadgate.project.policy import Policy
from threadgate.threads.access import ThreadAccess

_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")


class DecisionRequest(BaseModel):
    """An explicit null `value` is the answer null."""

    decision: Literal["approve", "reject"]
    value: Any = None
    comment: Text | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    approval_id: str
    interrupt_id: str
    status: Literal["approved", "rejected", "answered"]
    answer: Any
    comment: str | None = None
    # The paused work is dropped, since its node cannot be told of a rejection.
    drops: bool = False


def named_interrupts(resume: Any) -> list[str]:
    """Keys that look like interrupt ids always are."""
    return [key for key in resume if _INTERRUPT_ID.fullmatch(key)] if isinstance(resume, dict) else []


def require_authority(access: ThreadAccess, policy: Policy, graph_id: str | None, requester: str | None = None) -> None:
    """What deciding a graph's approvals takes. Steering a thread takes the same."""
    caller, reviewers = access.caller, policy.graph(graph_id).reviewers
    caller.require(Permission.APPROVE)
    if not reviewers:
        access.require(Permission.APPROVE)
    elif reviewers.isdisjoint(caller.roles):
        raise NotAllowed(f"For the graph {graph_id}, this takes one of the roles: {', '.join(sorted(reviewers))}.")
    elif access.is_owner or caller.user_id == requester:
        raise NotAllowed("A reviewer may not decide or steer their own request.")


def require_decider(access: ThreadAccess, policy: Policy, approval: Approval) -> None:
    if approval.kind == "question":
        access.require(Permission.RESUME)
    else:
        require_authority(access, policy, approval.graph_id, approval.requested_by)


def require_steering(
    access: ThreadAccess, policy: Policy, graph_ids: Iterable[str | None], records: list[Approval]
) -> None:
    access.require(Permission.APPROVE)  # a reviewer who has no grant decides, but does not steer
    for graph_id in graph_ids:
        require_authority(access, policy, graph_id)
    for approval in records:
        if approval.open:
            require_authority(access, policy, approval.graph_id, approval.requested_by)


def decide(access: ThreadAccess, policy: Policy, approval: Approval, request: DecisionRequest) -> Decision:
    require_decider(access, policy, approval)
    if not approval.is_pending:
        raise ApprovalClosed(f"This approval is no longer pending: it is {approval.status}.")
    status: Any = "rejected"
    if request.decision == "reject":
        answer = answers.rejecting(approval, request.comment)
        return Decision(approval.approval_id, approval.interrupt_id, status, answer, request.comment, answer is None)
    answer = request.value if "value" in request.model_fields_set else answers.approving(approval)
    answers.check_fit(approval, answer)
    if not answers.rejects_every_call(approval, answer):
        status = "answered" if approval.kind == "question" else "approved"
    return Decision(approval.approval_id, approval.interrupt_id, status, answer, request.comment)


def decide_by_resume(access: ThreadAccess, policy: Policy, records: list[Approval], resume: Any) -> list[Decision]:
    pending = {approval.interrupt_id: approval for approval in records if approval.is_pending}
    if named_interrupts(resume):
        if unknown := resume.keys() - pending.keys():
            raise NothingToResume(f"The interrupt {min(unknown)[:64]} is unknown, or has been answered or replaced.")
    elif not pending:
        raise NothingToResume("The thread has no pending interrupt.")
    else:
        (only, *others) = pending.values()
        if others:
            raise DecisionUnclear(f"Several interrupts are pending. {DecisionUnclear.__doc__}")
        require_decider(access, policy, only)
        if only.requested_by != access.caller.user_id:
            raise DecisionUnclear(f"Someone else made this request. {DecisionUnclear.__doc__}")
        resume = {only.interrupt_id: resume}
    return [
        decide(access, policy, pending[interrupt_id], DecisionRequest.model_construct(decision="approve", value=answer))
        for interrupt_id, answer in resume.items()
    ]


def undecided_blocker(records: list[Approval], decisions: list[Decision]) -> Approval | None:
    """A gate that these decisions would pass without having decided it."""
    if any(decision.drops for decision in decisions):
        return None
    decided = {decision.approval_id for decision in decisions}
    return next((one for one in records if one.open and one.blocks and one.approval_id not in decided), None)


def approved_by(records: list[Approval], decisions: list[Decision]) -> Approved:
    """The approved work that a run with these decisions carries."""
    by_id = {approval.approval_id: approval for approval in records}
    scopes = {by_id[decision.approval_id].carries for decision in decisions}
    for decision in decisions:
        approval = by_id[decision.approval_id]
        if decision.status == "approved":
            at_root = approval.pinned["at_root"]
            scopes.add("tools" if at_root and answers.is_tool_review(approval.value) else "work")
    return widest(scopes)


def widest(scopes: Iterable[Approved]) -> Approved:
    present = set(scopes)
    return "work" if "work" in present else "tools" if "tools" in present else None
