"""A node keeps its answers while a subgraph that it has called waits at a breakpoint."""

import json

import pytest

from tests.approvals.support import kinds
from tests.commands import ForkedGateway
from tests.helpers import PROJECT, ok

GRAPHS = '''
from typing import Any, TypedDict
from effects import line, record
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

class State(TypedDict, total=False):
    tag: str
    result: Any

def pay(state):
    record(state["tag"], "pay")

builder = StateGraph(State).add_node(pay).add_edge(START, "pay")
paying = builder.compile(interrupt_before=["pay"])

def around(state, subgraph=paying):
    first = interrupt("first?")
    subgraph.invoke(state)
    return {"result": [first, interrupt("last?")]}

async def remembering(state):
    first = interrupt("first?")
    await with_memory.ainvoke(state)
    return {"result": [first, interrupt("last?")]}

def by_task(state):
    return task(around)(state).result()

@tool
def paying_tool(tag: str) -> str:
    """Pays."""
    return " ".join(around({"tag": tag})["result"])

@tool
def idle_tool() -> str:
    """Does nothing."""
    return ""

async def by_tool(state):
    calls = [{"id": "1", "name": "paying_tool", "args": state}, {"id": "2", "name": "idle_tool", "args": {}}]
    done = await ToolNode([paying_tool, idle_tool]).ainvoke([AIMessage("", tool_calls=calls)])
    return {"result": done[0].content.split()}

with_memory = builder.compile(checkpointer=True, interrupt_before=["pay"])
in_node = line(State, ("ask", lambda state: around(state)))
in_subgraph = line(State, ("inner", in_node))
in_task, in_tool, with_own_memory = line(State, by_task), line(State, by_tool), line(State, remembering)
'''
SHAPES = ["in_node", "in_subgraph", "in_task", "in_tool", "with_own_memory"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, new_database, threadgate_environment):
    folder = tmp_path_factory.mktemp("answers")
    graphs = {name: f"./asking.py:{name}" for name in SHAPES} | {"questioning": "./asking.py:in_node"}
    policy = "".join(f'[graphs.{name}]\nreviewers = ["finance"]\n' for name in graphs) + 'questions = ["ask"]\n'
    (folder / "asking.py").write_text(GRAPHS)
    (folder / "threadgate.toml").write_text(policy)
    (folder / "langgraph.json").write_text(json.dumps({"dependencies": [".", str(PROJECT)], "graphs": graphs}))
    with ForkedGateway(folder / "langgraph.json", new_database(), threadgate_environment) as process:
        yield process


@pytest.mark.parametrize("graph", SHAPES)
def test_each_gate_is_decided_once(office, effects, tag, graph):
    thread = office.request(graph, {"tag": tag})
    office.decide(thread, value="one", about="first?")
    assert (kinds(thread), effects.of(tag)) == (["breakpoint"], [])
    office.decide(thread)
    office.decide(thread, value="two", about="last?")
    assert (thread.state()["values"]["result"], effects.of(tag)) == (["one", "two"], ["pay"])


def test_a_question_is_not_asked_again(office, effects, tag):
    thread = office.request("questioning", {"tag": tag})
    events = thread.stream(command={"resume": "one"}, stream_mode=["values"])
    assert not [one for one in events if "__interrupt__" in one.data]
    office.decide(thread)
    assert ok(thread.resume("two"))["result"] == ["one", "two"]
    assert effects.of(tag) == ["pay"]
