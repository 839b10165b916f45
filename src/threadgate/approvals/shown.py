"""What a thread's approvals have shown, where an answer counts for that value alone."""

from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.records import Approvals
from threadgate.encoding import fingerprint
from threadgate.project.policy import Policy


async def is_reviewed(approvals: Approvals, policy: Policy, graph_id: str, parent_id: str | None) -> bool:
    """Whether policy has other people decide for this graph, or for one that it works for as a child."""
    if needs_other_people(policy.graph(graph_id)):
        return True
    above = await approvals.graphs_up_from(parent_id) if parent_id else []
    return any(needs_other_people(policy.graph(one)) for one in above)


async def values_shown(approvals: Approvals, thread_id: str, checkpoint_id: str) -> dict[str, str | None]:
    """Returns a fingerprint of what each approval at this checkpoint showed, by interrupt id, for `Door.shown`.

    A rejection has None, because it stands whatever the node asks now. Questions are left out.
    """
    return {
        one.interrupt_id: None if one.status == "rejected" else fingerprint(one.value)
        for one in await approvals.of_thread(thread_id, checkpoint_id)
        if one.kind == "interrupt"
    }
