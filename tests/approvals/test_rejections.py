"""A no is a no, and stops only the work behind it."""

import pytest

from tests.approvals.support import before
from tests.helpers import CLERK, ok, refused, said

IGNORE = [{"type": "ignore", "args": None}]


@pytest.mark.parametrize("graph", ["transfer", "gated_transfer"])
@pytest.mark.parametrize("no", [False, IGNORE, {"decisions": [{"type": "reject"}]}], ids=repr)
def test_where_reviewers_decide_the_work_does_not_run(office, effects, tag, graph, no):
    thread = office.request(graph, {"tag": tag})
    ok(thread.by(office.reviewer).resume({thread.pending()[0]["interrupt_id"]: no}))
    (record,) = office.clerk.inbox(thread_id=thread.id)
    assert (record["status"], record["approved_by"], thread.get()["status"], effects.of(tag)) == (
        "rejected",
        [],
        "idle",
        [],
    )


@pytest.mark.parametrize("no", [False, IGNORE], ids=repr)
def test_elsewhere_the_graph_gets_the_answer(alice, tag, no):
    thread = alice.thread("payment")
    thread.wait({"tag": tag})
    result = ok(thread.resume(no))
    assert (result["answer"], result["paid_as"]["approved_by"]) == (no, None)
    assert alice.inbox(thread_id=thread.id)[0]["status"] == "rejected"
    refused(thread.by(alice.but(permissions=CLERK)).send(checkpoint=before(thread, "pay")), 403)


def test_false_is_the_middlewares_reject(alice, effects, tag):
    thread = alice.thread("reviewed_agent")
    thread.wait(said(f"send {tag}"))
    assert "rejected" in ok(thread.resume(False))["messages"][-1]["content"]
    assert (alice.inbox(thread_id=thread.id)[0]["status"], effects.of(tag)) == ("rejected", [])


@pytest.mark.parametrize(
    "shape", [{"type": "tool_approval"}, {"action_requests": [{}], "review_configs": [{}]}], ids=repr
)
def test_a_client_cannot_make_an_interrupt_pass_for_the_middlewares(office, effects, tag, shape):
    office.decide(office.request("asks_as_told", {"tag": tag, "request": shape}), "reject")
    assert effects.of(tag) == []
    thread = office.request("asks_as_told", {"tag": tag, "request": shape})
    office.decide(thread)
    refused(thread.send(checkpoint=before(thread, "pay")), 403)
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("graph", ["two_branches", "nested_branches"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_rejection_leaves_the_other_branch_and_drops_all_behind_it(office, effects, tag, graph, order):
    thread = office.request(graph, {"tag": tag})
    for about, decision in [("a", "reject"), ("b", "approve")][::order]:
        office.decide(thread, decision, about=about)
    assert (effects.of(tag), thread.get()["status"]) == ([f"b:{office.reviewer.name}"], "idle")
    for state in thread.history():
        thread.send(checkpoint=state["checkpoint"])
    assert len(effects.of(tag)) == 1


def test_steering_can_still_reach_what_was_rejected(alice, effects, tag):
    thread = alice.thread("payment")
    thread.wait({"tag": tag})
    thread.join(ok(alice.decide(thread.pending()[0], "reject"))["run_id"])
    thread.wait(command={"goto": "pay"})
    assert effects.of(tag) == ["pay"]
