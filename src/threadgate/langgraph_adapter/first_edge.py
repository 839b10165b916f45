"""Keeps input outside a graph's `input_schema` from its conditional edges from START.

LangGraph stores no such input in the state, but it does show it to those edges. Input reaches them through the
writers of the START node, whether it comes with a run, in a state edit, or from a checkpoint that is replayed.
"""

import copy
from typing import Any

from langgraph._internal._runnable import RunnableCallable
from langgraph.constants import START

from threadgate.langgraph_adapter.pending_work import input_keys, state_keys


def with_input_keys_only(graph: Any) -> Any:
    """A copy of the graph whose first edges see only the keys of its input, or the graph if it has no such edge."""
    if state_keys(graph) is None or not graph.builder.branches.get(START):
        return graph
    taken = input_keys(graph)

    def keep_taken(given: Any) -> Any:
        return {key: value for key, value in given.items() if key in taken} if isinstance(given, dict) else given

    narrowed, start = copy.copy(graph), graph.nodes[START]
    writers = [RunnableCallable(keep_taken, trace=False), *start.writers]
    narrowed.nodes = graph.nodes | {START: start.copy({"writers": writers})}
    return narrowed
