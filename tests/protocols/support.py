"""A local graph that calls a remote one."""

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph


def around(child, state):
    return StateGraph(state).add_node("remote", child).add_edge(START, "remote").compile(InMemorySaver())
