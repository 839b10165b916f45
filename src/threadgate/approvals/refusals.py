"""One answer to the middleware can approve some tool calls and refuse others. No later vote undoes such a refusal."""

from typing import Any

from threadgate.approvals.answers import rejecting, reviews_tools
from threadgate.approvals.records import ApprovalRecord


def refused_calls(approval: ApprovalRecord, answer: Any) -> list[int]:
    """The positions of the calls that this answer, which fits the approval, keeps from running."""
    if not (reviews_tools(approval) and "action_requests" in approval.value and isinstance(answer, dict)):
        return []
    return [position for position, one in enumerate(answer["decisions"]) if one["type"] in ("reject", "respond")]


def with_earlier_refusals(approval: ApprovalRecord, answer: Any) -> Any:
    """The answer, for the calls that nobody has refused yet."""
    if not approval.refused_calls:
        return answer
    # A copy, an erasure and a cancelled decision keep which calls were refused, but not the words.
    earlier = approval.decision_value or rejecting(approval, None)
    decisions = list(answer["decisions"])
    for position in approval.refused_calls:
        decisions[position] = earlier["decisions"][position] if earlier else {"type": "reject"}
    return answer | {"decisions": decisions}
