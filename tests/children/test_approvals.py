"""An approval in a child, or around one, is decided by the right people and used once."""

import pytest

from tests.approvals.support import copy_of
from tests.children.support import children_of, is_parked
from tests.helpers import APPROVE, CLERK, User, eventually, ok, refused, unique

GRAPHS = """
from typing import Any, TypedDict
from effects import line
from langgraph.types import interrupt
from threadgate.graph import child_thread

class State(TypedDict, total=False):
    tag: str
    result: Any

async def around_a_child(state):
    first = interrupt("first?")
    await child_thread("payment", "w", {"tag": state["tag"]})
    return {"result": [first, interrupt("second?")]}

async def two_before_a_child(state):
    answers = [interrupt("first?"), interrupt("second?")]
    await child_thread("payment", "w", {"tag": state["tag"]})
    return {"result": [*answers, interrupt("third?")]}

async def ask(state):
    interrupt("pay?")

async def hand_down(state):
    await child_thread("steps", "w", {"tag": state["tag"]})

delegating = line(State, ask, hand_down)
asking = line(State, around_a_child)
asking_more = line(State, two_before_a_child)
nested = line(State, ("inner", asking))
"""


@pytest.fixture
def kit_user(launch, project):
    graphs = {name: f"./parents.py:{name}" for name in ("delegating", "asking", "asking_more", "nested")}
    return User(launch(config=project("payment", "steps", graphs=graphs, files={"parents.py": GRAPHS})))


@pytest.mark.parametrize("way", ["abandon", "edit", "another graph"])
def test_a_parent_does_not_go_on_when_its_childs_approval_was_never_decided(office, tag, way):
    clerk, reviewer = office.clerk, office.reviewer
    parent = clerk.thread("boss")
    run_id = parent.start({"tag": tag, "calls": [[["transfer", "w", {"tag": tag}]]]})
    eventually(lambda: is_parked(parent))
    child = children_of(parent)["w"]
    if way == "abandon":
        refused(child.send(command={"goto": "__end__"}), 403)
    elif way == "edit":
        refused(child.by(clerk.but(permissions=[*CLERK, APPROVE])).edit({"log": ["paid:100"]}), 403)
    else:
        refused(child.send({"tag": tag, "log": ["paid:100"]}, assistant_id="steps"), 403)
    ok(reviewer.decide(reviewer.inbox(status="pending")[0], "reject"))
    assert "__error__" in parent.join(run_id)


@pytest.mark.parametrize("way", ["delete the run", "erase the reviewer"])
def test_a_childs_rejection_cannot_be_undone(office, tag, way):
    clerk, reviewer, admin = office.clerk, office.reviewer, office.admin
    parent = clerk.thread("boss")
    run_id = parent.start({"tag": tag, "calls": [[["transfer", "w", {"tag": tag}]]]})
    eventually(lambda: is_parked(parent))
    rejection = ok(reviewer.decide(reviewer.inbox(status="pending")[0], "reject"))
    assert "rejected" in parent.join(run_id)["__error__"]["message"]
    if way == "delete the run":
        clerk.delete(f"/threads/{rejection['thread_id']}/runs/{rejection['run_id']}")
    else:
        ok(admin.delete(f"/admin/users/{reviewer.name}"))
    retry = parent.start()
    eventually(lambda: is_parked(parent) or parent.get()["status"] != "busy")
    assert parent.run(retry)["status"] != "success"


def test_a_copy_of_a_parent_does_not_inherit_its_childs_approved_result(office, effects, tag):
    clerk, reviewer = office.clerk, office.reviewer
    parent, later = clerk.thread("boss"), unique()
    with effects.holding(later):
        calls = [[["transfer", "w", {"tag": unique()}]], [["steps", "x", {"tag": later}]]]
        run_id = parent.start({"tag": tag, "calls": calls})
        ok(reviewer.decide(eventually(lambda: reviewer.inbox(status="pending"))[0]))
        effects.reach(later, "second")
        parent.cancel(run_id)
    copy = copy_of(parent)
    copy.wait()
    assert [one["kind"] for one in copy.pending()] == ["retry"]
    (retry,) = copy.pending()
    run_id = ok(clerk.but(permissions=[APPROVE]).decide(retry))["run_id"]
    eventually(lambda: is_parked(copy) or copy.get()["status"] != "busy")
    assert "w" in children_of(copy), copy.join(run_id)


def test_waiting_for_a_child_does_not_use_a_decision_twice(kit_user, tag):
    for graph, before, last in (("asking", 0, "second?"), ("asking_more", 1, "third?"), ("nested", 0, "second?")):
        thread = kit_user.thread(graph)
        thread.wait({"tag": tag})
        for _ in range(before):
            ok(thread.resume("early"))
        run_id = ok(kit_user.decide(thread.pending()[0]))["run_id"]
        eventually(lambda: is_parked(thread))  # noqa: B023
        ok(kit_user.decide(children_of(thread)["w"].pending()[0]))
        result = thread.join(run_id)
        assert [one["value"] for one in thread.pending()] == [last], (graph, result)


def test_approved_work_in_a_child_is_not_repeated_after_a_crash(kit_user, effects, tag):
    thread = kit_user.thread("delegating")
    thread.wait({"tag": tag})
    with effects.holding(tag):
        run_id = ok(kit_user.decide(thread.pending()[0]))["run_id"]
        effects.reach(tag, "second")
        kit_user.gateway.kill()
    kit_user.gateway.start()
    assert thread.join(run_id)["__error__"]["code"] == "outcome_unknown"
    eventually(lambda: children_of(thread)["w"].get()["status"] != "busy")
    assert effects.of(tag).count("second") == 1


def test_a_parent_that_fails_while_it_waits_for_a_child_asks_for_no_approval(office, tag):
    parent = office.clerk.thread("boss_of_each")
    calls = [["transfer", key, {"tag": tag, "amount": amount}] for key, amount in (("a", 1), ("b", 2))]
    run_id = parent.start({"tag": tag, "calls": calls})
    eventually(lambda: is_parked(parent) and len(office.reviewer.inbox(status="pending")) == 2)
    children = children_of(parent)
    office.decide(children["a"], "reject")
    assert parent.join(run_id)["__error__"]["code"] == "child_failed"
    assert (parent.pending(), parent.state()["interrupts"]) == ([], [])

    office.decide(children["b"])
    run_id = parent.start()
    office.decide(children["a"])
    assert "__error__" not in parent.join(run_id)
    assert (parent.get()["status"], parent.pending()) == ("idle", [])
