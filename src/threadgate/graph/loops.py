"""Ends a loop in a node of the author's choice, where the recursion limit would fail the run."""

from collections.abc import Collection
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from threadgate.langgraph_adapter.internals import CONFIG_KEY_READ, CONFIG_KEY_SEND, ROOT_CHANNEL, RunnableCallable

VISITS = "loop_visits"
_LIMIT_LABEL = "loop limit"


def guard_loop(
    builder: StateGraph[Any, Any, Any, Any], source: str, *, limit: int, on_limit: str, exits: Collection[str] = ()
) -> None:
    """Call it after `add_conditional_edges(source, ...)`.

    Once `source` has run `limit` times in a turn, its edge leads to the node `on_limit`, unless it chose END or one of
    the nodes in `exits`. The counts are stored with each step, so they last through pauses and crashes.
    """
    branches = builder.branches.get(source, {})
    if len(branches) != 1:
        raise ValueError(f"guard_loop needs one conditional edge from {source!r}, and there are {len(branches)}.")
    if limit < 1:
        raise ValueError("limit must be at least 1.")
    leaving = {END, *([exits] if isinstance(exits, str) else exits)}
    if unknown := {on_limit, *leaving} - {END, *builder.nodes}:
        raise ValueError(f"The graph has no node named {min(unknown)!r}. Add it before calling guard_loop.")
    [(name, branch)] = branches.items()
    if branch.path.name == VISITS:
        raise ValueError(f"The edge from {source!r} already has a guard.")
    _count_visits_in(builder)
    ends = branch.ends

    def guarded(choice: Any, config: RunnableConfig) -> Any:
        # An edge has no public way to write. This write is stored together with those of its node.
        visits = config["configurable"][CONFIG_KEY_READ](VISITS).get(source, 0) + 1
        config["configurable"][CONFIG_KEY_SEND]([(VISITS, source)])
        chosen = choice if isinstance(choice, list | tuple) else [choice]
        nodes = (one.node if isinstance(one, Send) else ends[one] if ends else one for one in chosen)
        if visits < limit or leaving.issuperset(nodes):
            return choice
        return _LIMIT_LABEL if ends else on_limit

    def route(state: Any, config: RunnableConfig) -> Any:
        return guarded(branch.path.invoke(state, config), config)

    async def aroute(state: Any, config: RunnableConfig) -> Any:
        return guarded(await branch.path.ainvoke(state, config), config)

    path = RunnableCallable(route, aroute, name=VISITS, trace=False)
    branches[name] = branch._replace(path=path, ends=ends and ends | {_LIMIT_LABEL: on_limit})


def _count_visits_in(builder: StateGraph[Any, Any, Any, Any]) -> None:
    if ROOT_CHANNEL in builder.channels:
        raise ValueError("guard_loop needs a state with keys: a TypedDict, a dataclass or a pydantic model.")
    if channel := builder.channels.get(VISITS):
        if getattr(channel, "operator", None) is not _count:
            raise ValueError(f"guard_loop keeps its counts in the state key {VISITS!r}, which this graph already uses.")
        return
    builder.channels[VISITS] = BinaryOperatorAggregate(dict, _count)
    # Only new input passes through START: a resume or a retry does not.
    builder.add_conditional_edges(START, _begin_turn, {})


class _Visits(TypedDict):
    """Given the whole state, the edge would validate it before any node had filled it."""

    loop_visits: dict[str, int]


def _begin_turn(_: _Visits, config: RunnableConfig) -> list[str]:
    config["configurable"][CONFIG_KEY_SEND]([(VISITS, START)])
    return []


def _count(visits: dict[str, int], node: str) -> dict[str, int]:
    return {} if node == START else visits | {node: visits.get(node, 0) + 1}
