"""Pruning a child leaves what its parent has yet to read."""

from tests.children.support import children_of
from tests.helpers import User, ok

PARENT = """
from typing import Any, TypedDict
from effects import line
from langgraph.types import interrupt
from threadgate.graph import child_thread

class State(TypedDict, total=False):
    result: Any

async def consult(state):
    answers = [await child_thread("chat", "w", {"messages": [{"type": "human", "content": text}]}) for text in "ab"]
    interrupt("go on?")
    return {"result": [len(answer["messages"]) for answer in answers]}

graph = line(State, consult)
"""


def test_a_paused_parent_goes_on_after_its_child_was_pruned(launch, project):
    user = User(launch(config=project("chat", graphs={"parent": "./parent.py:graph"}, files={"parent.py": PARENT})))
    parent = user.thread("parent")
    parent.wait({"result": None})
    child = children_of(parent)["w"]
    prune = {"thread_ids": [child.id], "strategy": "keep_latest"}
    assert ok(user.post("/threads/prune", json=prune)) == {"pruned_count": 1}
    assert ok(parent.resume(True)) == {"result": [2, 4]}
    assert ok(user.post("/threads/prune", json=prune)) == {"pruned_count": 1}
    assert len(child.history()) == 1
