"""A deploy adds approvals to graphs whose threads exist already."""

import pytest

from tests.approvals.support import Office, before, copy_of, kinds
from tests.helpers import ok, refused

GRAPHS = """
from typing import TypedDict
from effects import line
from langgraph.types import interrupt

class State(TypedDict, total=False):
    amount: int
    paid: bool

def ask(state):
    interrupt(state["amount"])

def nothing(state):
    pass

def ask_for_much(state):
    if state["amount"] > {limit}:
        interrupt(state["amount"])

PAY = ("pay", lambda _: {{"paid": True}})
asking = line(State, ("ask", ask), PAY)
nested = line(State, ("inner", asking))
new_node = line(State, ("prepare", nothing), *[("ask", ask)] * {is_new}, PAY)
new_call = line(State, ("ask", ask if {is_new} else nothing), PAY)
new_limit = line(State, ("ask", ask_for_much), PAY)

def new_in_factory():
    return new_node
"""
QUESTIONS = {"unlisted": "ask", "unlisted_subgraph": "inner", "listed": "inner"}
SOURCES = {
    "unlisted": "asking",
    "unlisted_subgraph": "nested",
    "listed": "nested",
    "new_node": "new_node",
    "new_call": "new_call",
    "new_limit": "new_limit",
    "new_in_factory": "new_in_factory",
    "without_reviewers": "new_node",
    "without_approvals": "new_call",
}


def policy(questions):
    return "".join(
        f"[graphs.{name}]\nquestions = {[questions[name]] if name in questions else []}\n"
        + ("" if name.startswith("without") else 'reviewers = ["finance"]\n')
        for name in SOURCES
    )


@pytest.fixture
def deploy(launch, project, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def start(is_new):
        files = {
            "graphs.py": GRAPHS.format(is_new=is_new, limit=1 if is_new else 10),
            "threadgate.toml": policy({"listed": "inner", "without_approvals": "ask"} if is_new else QUESTIONS),
        }
        return launch(config=project(graphs={name: f"./graphs.py:{one}" for name, one in SOURCES.items()}, files=files))

    return start


def test_old_threads_do_not_lead_around_a_new_approval(deploy):
    old = deploy(is_new=False)
    office = Office(old)
    paused = {name: office.request(name, {"amount": 5}) for name in QUESTIONS}
    finished = {name: office.request(name, {"amount": 5}) for name in SOURCES.keys() - QUESTIONS.keys()}
    finished["unlisted"] = office.request("unlisted", {"amount": 5})
    ok(finished["unlisted"].resume("yes"))
    old.stop()
    new = deploy(is_new=True)
    clerk, reviewer = office.clerk.but(new), office.reviewer.but(new)

    assert ok(paused.pop("listed").by(clerk).resume("yes"))["paid"]
    for thread in (one.by(clerk) for one in paused.values()):
        for one in (copy_of(thread), thread):
            assert "paid" not in ok(one.resume("yes"))
            assert (kinds(one), one.pending(kind="question")) == (["interrupt"], [])
            refused(one.resume("yes"), 403)
        office.decide(thread, by=reviewer)
        assert thread.state()["values"]["paid"]

    thread = finished.pop("without_approvals").by(clerk)
    assert thread.wait(checkpoint=before(thread, "pay"))["paid"]
    for thread in (one.by(clerk) for one in finished.values()):
        for one in (copy_of(thread), thread):
            assert "earlier deploy" in refused(one.send(checkpoint=before(one, "pay")), 403)
        assert "paid" not in thread.wait(checkpoint=before(thread, "__start__"))
        assert kinds(thread) == ["interrupt"]

    thread = finished["new_node"].by(clerk)
    oldest = [one for one in thread.history() if one["next"] == ["prepare"]][-1]
    assert "__interrupt__" in thread.wait(checkpoint=oldest["checkpoint"])
