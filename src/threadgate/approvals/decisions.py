"""Who may decide, and what a request decides. `command.resume` and /decision both end up in `decide`."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import orjson
from pydantic import ConfigDict

from threadgate.approvals import answers
from threadgate.approvals.quorum import Proposal, most_people_required, needs_other_people, people_required
from threadgate.approvals.records import ApprovalRecord
from threadgate.approvals.refusals import refused_calls, with_earlier_refusals
from threadgate.auth.caller import Permission
from threadgate.db.changes import AuditRow, VoteRow
from threadgate.encoding import dumps
from threadgate.errors import ApprovalClosed, DecisionUnclear, Denied, NotAllowed, NothingToResume
from threadgate.fields import BoundedModel, Text
from threadgate.observability import audit
from threadgate.project.invocation import User
from threadgate.project.policy import GraphPolicy, Policy
from threadgate.threads.access import ThreadAccess

_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")


class DecisionRequest(BoundedModel):
    """Approves or rejects. `value` is the answer for the graph: if it is left out, a plain yes. Null is an answer."""

    # A misspelt `value` would approve the request as it stands.
    model_config = ConfigDict(extra="forbid")

    decision: Literal["approve", "reject"]
    value: Any = None
    comment: Text | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """One person's checked answer to one gate, which a run carries."""

    approval_id: str | None
    interrupt_id: str
    status: Literal["approved", "rejected", "answered"]
    answer: Any
    comment: str | None = None
    # The work behind the gate is dropped, and its node gets no answer.
    drops: bool = False
    # How many people must give this answer.
    required: int = 1
    # The tool calls that `answer` refuses: those that this person has, and those that others had before.
    own_refusals: Sequence[int] = ()
    earlier_refusals: Sequence[int] = ()

    def vote(self, user_id: str, rules: GraphPolicy) -> VoteRow:
        answer = orjson.dumps(self.answer, option=orjson.OPT_SORT_KEYS)  # so that equal answers are equal bytes
        outlives_thread = needs_other_people(rules) and self.status != "answered"
        entry = {
            "user_id": user_id,
            "decision": "approve" if self.status == "approved" else "reject",
            "value": self.answer,
            "refused_calls": self.own_refusals,
            "comment": self.comment,
            "created_at": datetime.now(UTC),
        }
        return VoteRow(
            self.interrupt_id,
            self.approval_id,
            user_id,
            self.status,
            answer,
            self.comment,
            self.required,
            outlives_thread,
            refused_calls=sorted({*self.own_refusals, *self.earlier_refusals}),
            needs_grant=not rules.has_reviewers,
            entry=None if self.status == "answered" else dumps(entry),
        )

    def audit_entry(self, graph_id: str, run_id: str) -> AuditRow:
        detail: dict[str, Any] = {"approvals_required": self.required} if self.required > 1 else {}
        detail |= {"refused_calls": self.own_refusals} if self.own_refusals else {}
        entry = audit.entry(self.status, approval_id=self.approval_id, graph_id=graph_id, **detail)
        return dataclasses.replace(entry, run_id=run_id)


def named_interrupts(resume: Any) -> list[str]:
    """The interrupt ids that a `resume` value answers. Any key of 32 hex digits is taken for one."""
    return [key for key in resume if _INTERRUPT_ID.fullmatch(key)] if isinstance(resume, dict) else []


def require_decider(access: ThreadAccess, policy: Policy, approval: ApprovalRecord) -> None:
    """Raises unless the caller may decide this approval, or answer this question."""
    if approval.is_question:
        access.require(Permission.RESUME)
    elif _is_own_edit(access, approval):
        require_steering(access, policy, [approval.graph_id], [])
    else:
        _require_entitled(access, policy, approval.graph_id, approval.requested_by)


def require_steering(
    access: ThreadAccess, policy: Policy, graph_ids: Iterable[str | None], records: Iterable[ApprovalRecord]
) -> None:
    """Steering can step around any gate of these graphs, so it takes what deciding the strictest of them takes."""
    access.require(Permission.APPROVE)  # a reviewer who has no grant decides, but does not steer
    requests = [(graph_id, None) for graph_id in graph_ids]
    for graph_id, requester in (
        *requests,
        *((one.graph_id, one.requested_by) for one in records if one.open and not _is_own_edit(access, one)),
    ):
        _require_entitled(access, policy, graph_id, requester)
        if most_people_required(policy.graph(graph_id)) > 1:
            raise NotAllowed(
                f"Nobody can steer the graph {graph_id}, because its work can take more than one approval."
            )
        if needs_other_people(policy.graph(graph_id)) and access.is_owner:
            raise NotAllowed("Nobody may decide or steer their own request to this graph.")


def may_steer(access: ThreadAccess, policy: Policy, graph_id: str | None) -> bool:
    try:
        require_steering(access, policy, [graph_id], [])
    except Denied:
        return False
    return True


def _is_own_edit(access: ThreadAccess, approval: ApprovalRecord) -> bool:
    return bool(approval.source and approval.source.by_edit) and approval.requested_by == access.caller.user_id


def _require_entitled(access: ThreadAccess, policy: Policy, graph_id: str | None, requester: str | None) -> None:
    caller, rules = access.caller, policy.graph(graph_id)
    caller.require(Permission.APPROVE)
    if not rules.has_reviewers:
        access.require(Permission.APPROVE)
    elif not rules.is_reviewer(caller):
        roles = ", ".join(sorted(rules.reviewers))
        raise NotAllowed(f"For the graph {graph_id}, this takes one of the roles: {roles}.")
    if (rules.has_reviewers and access.is_owner) or (needs_other_people(rules) and caller.user_id == requester):
        raise NotAllowed("Nobody may decide or steer their own request to this graph.")


def decide(
    access: ThreadAccess, policy: Policy, approval: ApprovalRecord, requester: User | None, request: DecisionRequest
) -> Decision:
    """Check that the caller may decide this approval, and work out what their request means. It stores nothing.

    `requester` is the actor of the thread's pause, or None if the thread has no pause any more.
    """
    require_decider(access, policy, approval)
    if not approval.is_pending:
        raise ApprovalClosed(f"This approval is no longer pending: it is {approval.status}.")
    rules, ids, comment = (
        policy.graph(approval.graph_id),
        (approval.approval_id, approval.interrupt_id),
        request.comment,
    )
    is_plain_yes = request.decision == "approve" and "value" not in request.model_fields_set
    answer = answers.approving(approval) if is_plain_yes else answers.as_read_by_node(approval, request.value)
    reviews_tools = answers.reviews_tools(approval)
    if request.decision == "reject" or (
        reviews_tools and answers.means_no(approval, answer) and answers.misfit(approval, answer)
    ):
        answer = answers.rejecting(approval, comment)
        return Decision(*ids, "rejected", answer, comment, drops=answer is None)
    is_no = not approval.is_question and answers.means_no(approval, answer)
    if is_no and needs_other_people(rules) and not reviews_tools:
        return Decision(*ids, "rejected", answer, comment, drops=True)  # a graph that ignores its answer must not pay
    answers.check_fit(approval, answer)
    if is_no or approval.is_question:
        return Decision(*ids, "rejected" if is_no else "answered", answer, comment)
    own, answer = refused_calls(approval, answer), with_earlier_refusals(approval, answer)
    if answers.means_no(approval, answer):  # between them, the voters have refused every call
        return Decision(*ids, "rejected", answer, comment, own_refusals=own)
    if requester is None:
        raise ApprovalClosed
    answer = answers.as_voted_before(approval, answer)
    proposal = Proposal(requester=requester, asked=approval.value, reviews_tools=reviews_tools, answer=answer)
    required, earlier = people_required(rules, proposal), approval.refused_calls
    return Decision(*ids, "approved", answer, comment, required=required, own_refusals=own, earlier_refusals=earlier)


def decide_with(
    access: ThreadAccess, policy: Policy, approval: ApprovalRecord, requester: User | None, answer: Any
) -> Decision:
    """`decide`, for a bare answer such as `command.resume` carries."""
    return decide(
        access, policy, approval, requester, DecisionRequest.model_construct(decision="approve", value=answer)
    )


def decide_by_resume(
    access: ThreadAccess, policy: Policy, records: list[ApprovalRecord], requester: User | None, resume: Any
) -> list[Decision]:
    """The decisions in `command.resume`: answers by interrupt id, or one answer to the caller's only request."""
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
        decide_with(access, policy, pending[interrupt_id], requester, answer) for interrupt_id, answer in resume.items()
    ]


def undecided_blocker(records: Iterable[ApprovalRecord], decisions: Iterable[Decision]) -> ApprovalRecord | None:
    """An approval that holds the whole thread, and that these decisions leave undecided.

    A retry goes first and stands for all the waiting work, or it and such a breakpoint would wait for each other.
    """
    decided = {decision.interrupt_id for decision in decisions}
    holding = [one for one in records if one.open and one.holds_whole_thread]
    retries = [one for one in holding if one.is_retry]
    return next((one for one in retries or holding if one.interrupt_id not in decided), None)
