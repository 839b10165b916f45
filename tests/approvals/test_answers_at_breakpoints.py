"""Gates that once asked for ever: around a subgraph's breakpoint, in work that was left, and about odd values."""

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
    go_on: bool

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

def going_on(*nodes, **breakpoints):
    builder = StateGraph(State).add_sequence([*nodes, pay]).add_edge(START, nodes[0][0])
    subgraph = builder.compile(checkpointer=True, **breakpoints)
    return "call", lambda state: subgraph.invoke(None if state.get("go_on") else state)

prepare, confirm = ("prepare", lambda state: None), ("confirm", lambda state: {"result": interrupt("pay?")})
left_before = line(State, going_on(prepare, interrupt_before=["pay"]))
left_after = line(State, going_on(prepare, interrupt_after=["prepare"]))
left_asking = line(State, going_on(confirm))
left_approved = line(State, confirm, going_on(confirm, ("last", lambda state: {"result": interrupt("last?")})))
entered = set()

def changes_its_mind(first, then):
    def call(state):
        subgraph = then if state["tag"] in entered else first
        entered.add(state["tag"])
        subgraph.invoke(state)
        interrupt("last?")
    return line(State, call)

asking = line(State, confirm)
other_waits, other_ended = changes_its_mind(paying, asking), changes_its_mind(line(State, prepare), asking)
large = line(State, ("ask", lambda state: {"result": interrupt({"wei": 10**25, "fees": {-(10**25)}})}), pay)
'''
LEFT = ["left_before", "left_after", "left_asking"]
SHAPES = ["in_node", "in_subgraph", "in_task", "in_tool", "with_own_memory"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, new_database, threadgate_environment):
    folder = tmp_path_factory.mktemp("answers")
    names = [*SHAPES, *LEFT, "left_approved", "large", "other_waits", "other_ended"]
    graphs = {name: f"./asking.py:{name}" for name in names} | {"questioning": "./asking.py:in_node"}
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


@pytest.mark.parametrize("graph", LEFT)
def test_a_subgraph_that_goes_on_from_an_earlier_turn_asks_once_more(office, effects, tag, graph):
    thread = office.request(graph, {"tag": tag})
    thread.wait({"go_on": True})
    assert effects.of(tag) == []
    office.decide(thread)
    assert (kinds(thread), effects.of(tag)) == ([], ["pay"])


def test_another_approval_does_not_revive_the_approved_work_that_it_was_left_in(office, effects, tag):
    thread = office.request("left_approved", {"tag": tag})
    office.decide(thread)
    office.decide(thread)
    thread.wait({"go_on": True})
    office.decide(thread, about="pay?")
    assert kinds(thread) == ["retry"]
    office.decide(thread)
    assert effects.of(tag) == []
    office.decide(thread, about="last?")
    assert (kinds(thread), effects.of(tag)) == ([], ["pay"])


def test_an_integer_over_64_bits_is_asked_about_once(office, effects, tag):
    thread, shown = office.request("large", {"tag": tag}), {"wei": str(10**25), "fees": [str(-(10**25))]}
    assert [one["value"] for one in thread.state()["interrupts"]] == [shown]
    office.decide(thread, about=shown)
    assert (kinds(thread), effects.of(tag)) == ([], ["pay"])


@pytest.mark.parametrize("graph", ["other_waits", "other_ended"])
def test_a_subgraph_does_not_skip_its_gate_on_another_subgraphs_checkpoint(office, tag, graph):
    thread = office.request(graph, {"tag": tag})
    office.decide(thread)
    assert thread.get()["status"] == "error"
    assert "another subgraph" in thread.get()["error"]["message"]


def test_another_graph_that_runs_nothing_leaves_the_thread_interrupted(office, tag):
    thread = office.request("left_asking", {"tag": tag})
    office.steerer_of(thread).wait(assistant_id="large", checkpoint=thread.state()["checkpoint"])
    assert thread.get()["status"] == "interrupted"
