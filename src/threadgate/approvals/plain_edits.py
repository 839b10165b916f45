"""The state edits that steer nothing, and that `get_client()` may therefore make for a user who can edit."""

from collections.abc import Sequence
from typing import Any

from threadgate.approvals.position import Position
from threadgate.approvals.records import ApprovalRecord
from threadgate.errors import NotAllowed
from threadgate.langgraph_adapter.pending_work import arrivals_at_joins, input_keys
from threadgate.project.graphs import Graph


def require_plain_edit(
    graph: Graph, values: Any, records: Sequence[ApprovalRecord], before: Sequence[Position | None], after: Position
) -> None:
    """Refuses an edit unless it sets only what input can set, and no work waits either before or after it."""
    if any(one.open for one in records) or any(one and one.has_work_of_any_graph for one in before):
        raise _refusal("the thread has work that waits")
    # An edit counts as a node's result, so at a join it could stand in for a gate.
    if after.has_work_of_any_graph or arrivals_at_joins(after.saved.checkpoint):
        raise _refusal("it would lead to another node")
    if not isinstance(values, dict) or not values.keys() <= input_keys(graph):
        raise _refusal("it sets more than the keys of the graph's input")


def _refusal(reason: str) -> NotAllowed:
    return NotAllowed(f"get_client() cannot steer, and this edit could step around an approval: {reason}.")
