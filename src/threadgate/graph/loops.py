"""Ends a loop in a node of the author's choice, where the recursion limit would fail the run."""

from collections.abc import Collection
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from threadgate.langgraph_adapter import edges

VISITS = "loop_visits"
_LIMIT_LABEL = "loop limit"


def guard_loop(
    builder: StateGraph[Any, Any, Any, Any], source: str, *, limit: int, on_limit: str, exits: Collection[str] = ()
) -> None:
    """Call it after `add_conditional_edges(source, ...)`.

    Once `source` has run `limit` times in a turn, its edge leads to the node `on_limit`, unless it chose END or one of
    the nodes in `exits`. The counts are stored with each step, so they last through pauses and crashes.
    """
    found = edges.conditional_edges(builder, source)
    if len(found) != 1:
        raise ValueError(f"guard_loop needs one conditional edge from {source!r}, and there are {len(found)}.")
    if limit < 1:
        raise ValueError("limit must be at least 1.")
    leaving = {END, *([exits] if isinstance(exits, str) else exits)}
    if unknown := {on_limit, *leaving} - {END, *builder.nodes}:
        raise ValueError(f"The graph has no node named {min(unknown)!r}. Add it before calling guard_loop.")
    [edge] = found
    if edge.name == VISITS:
        raise ValueError(f"The edge from {source!r} already has a guard.")
    _count_visits_in(builder)
    ends = edge.ends

    def guarded(choice: Any, config: RunnableConfig) -> Any:
        visits = edges.read_from_edge(config, VISITS).get(source, 0) + 1
        edges.write_from_edge(config, VISITS, source)
        chosen = choice if isinstance(choice, list | tuple) else [choice]
        nodes = (one.node if isinstance(one, Send) else ends[one] if ends else one for one in chosen)
        if visits < limit or leaving.issuperset(nodes):
            return choice
        return _LIMIT_LABEL if ends else on_limit

    edge.redirect(VISITS, guarded, ends and ends | {_LIMIT_LABEL: on_limit})


def _count_visits_in(builder: StateGraph[Any, Any, Any, Any]) -> None:
    if not edges.state_has_keys(builder):
        raise ValueError("guard_loop needs a state with keys: a TypedDict, a dataclass or a pydantic model.")
    if edges.has_key(builder, VISITS):
        if not edges.has_key(builder, VISITS, reduced_by=_count):
            raise ValueError(f"guard_loop keeps its counts in the state key {VISITS!r}, which this graph already uses.")
        return
    edges.add_hidden_key(builder, VISITS, dict, _count)
    # Only new input passes through START: a resume or a retry does not.
    builder.add_conditional_edges(START, _begin_turn, {})


class _Visits(TypedDict):
    """Given the whole state, the edge would validate it before any node had filled it."""

    loop_visits: dict[str, int]


def _begin_turn(_: _Visits, config: RunnableConfig) -> list[str]:
    edges.write_from_edge(config, VISITS, START)
    return []


def _count(visits: dict[str, int], node: str) -> dict[str, int]:
    return {} if node == START else visits | {node: visits.get(node, 0) + 1}
