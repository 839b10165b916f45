"""Finds the approval that Agent Inbox means. It answers someone else's request without naming the interrupt.

A requester can replace their request while a reviewer reads it. So such an answer counts only if the reviewer cannot
have been looking at another one.
"""

from typing import Any

from threadgate.approvals import agent_inbox, answers
from threadgate.approvals.decisions import require_decider
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.records import ApprovalRecord, Approvals
from threadgate.errors import DecisionUnclear
from threadgate.project.policy import Policy
from threadgate.threads.access import ThreadAccess


async def name_interrupt(
    approvals: Approvals, access: ThreadAccess, policy: Policy, records: list[ApprovalRecord], resume: Any
) -> Any:
    """`resume` as `{interrupt_id: resume}`, if it is Agent Inbox's answer to the one pending request. Else as it is."""
    pending = [one for one in records if one.is_pending]
    if not agent_inbox.is_answer(resume) or len(pending) != 1:
        return resume
    (approval,) = pending
    require_decider(access, policy, approval)
    if approval.kind != "interrupt":  # Agent Inbox shows only what a node has asked
        return resume
    unclear = DecisionUnclear(f"This answer may be meant for an earlier request. {DecisionUnclear.__doc__}")
    if not agent_inbox.could_answer(resume, approval.value):  # also to one's own request, from a page left open
        raise unclear
    stops_the_work = answers.is_no(resume) and needs_other_people(policy.graph(approval.graph_id))
    if approval.requested_by != access.caller.user_id and not stops_the_work:
        earlier = await approvals.unanswered_by(access.caller, approval)
        if earlier is None or any(agent_inbox.could_answer(resume, asked) for asked in earlier):
            raise unclear
    return {approval.interrupt_id: resume}
