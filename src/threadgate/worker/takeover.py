"""How a run goes on from where an earlier attempt stopped."""

from threadgate.approvals.authority import Authority
from threadgate.approvals.position import Position
from threadgate.approvals.records import ApprovalRecord
from threadgate.approvals.rules import Plan
from threadgate.errors import OutcomeUnknown
from threadgate.project.policy import Policy
from threadgate.worker.spec import Attempt, RunSpec


def has_moved(spec: RunSpec, position: Position | None) -> bool:
    """Whether the thread's newest checkpoint is this run's."""
    return position is not None and position.metadata.get("run_id") == spec.run_id


def plan_takeover(
    spec: RunSpec, attempt: Attempt, position: Position | None, records: list[ApprovalRecord], policy: Policy
) -> Plan | None:
    """Plan how a later attempt goes on. None if the earlier ones left nothing behind, so that it starts afresh."""
    moved, authority = has_moved(spec, position), Authority.from_labels(attempt.authority)
    if moved and position and position.authority() is None:
        authority = None  # the approved work has ended
    if attempt.broken and authority and not _may_repeat(authority, spec.graph_id, policy):
        raise OutcomeUnknown
    if not (moved or (attempt.begun and spec.kwargs.input is None)):
        return None
    by_id = {approval.approval_id: approval for approval in records}
    decided = [(one, by_id[one.approval_id]) for one in spec.decisions if one.approval_id in by_id and not moved]
    # Nothing says whether a rejection that broke off meant to keep the other branches, so it keeps none.
    if spec.abandons or (attempt.broken and any(decision.status == "rejected" for decision, _ in decided)):
        return Plan("leave", decided=decided)
    steering = bool(spec.update or spec.goto or spec.kwargs.checkpoint) and authority is not None and not moved
    return Plan("go_on", authority, steering=steering, decided=decided, passes_all=steering).passing(records)


def _may_repeat(authority: Authority, graph_id: str, policy: Policy) -> bool:
    deciding_graphs = (*authority.inherited_from, *[graph_id] * authority.own)
    return all(policy.graph(one).repeat_approved_work for one in deciding_graphs)
