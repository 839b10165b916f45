"""One decision on a parent starts each of its children once."""

import pytest

from tests.approvals.support import copy_of, kinds
from tests.children.support import children_of, is_parked
from tests.helpers import APPROVE, CLERK, eventually, ok, said, texts


def approved(office, graph, tag, child):
    thread = office.request(graph, {"tag": tag, "request": child})
    ok(office.reviewer.decide(thread.pending()[0]))
    return thread


def question_of(thread):
    return eventually(lambda: thread.pending(kind="question"))[0]


def child_of(thread, key="worker"):
    return eventually(lambda: children_of(thread).get(key))


def test_a_copy_of_the_parent_asks_before_it_starts_the_child_again(office, effects, tag):
    thread = approved(office, "child_then_question", tag, "just_pay")
    question_of(thread)
    copy = copy_of(thread)
    ok(copy.resume("yes"))
    assert (effects.of(tag), kinds(copy)) == (["pay"], ["retry"])
    office.decide(copy)
    assert effects.of(tag) == ["pay", "pay"]


def test_a_copy_of_the_child_does_not_take_its_continuation(office, effects, tag):
    thread = approved(office, "retries_child", tag, "question_then_pay")
    question, child = question_of(child_of(thread)), child_of(thread)
    copy = copy_of(child)
    copy.graph = "question_then_pay"
    ok(copy.resume("this one"))
    assert (effects.of(tag), kinds(copy)) == ([], ["retry"])
    ok(office.clerk.decide(question, value="this one"))
    eventually(lambda: thread.get()["status"] == "idle")
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("action", ["interrupt", "rollback"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_retry_policy_does_not_restart_a_cancelled_child(office, effects, tag, action, depth):
    with effects.holding(tag):
        thread = payer = approved(office, "retries_child", tag, "just_pay" if depth == 1 else "relays")
        effects.reach(tag, "pay")
        for _ in range(depth):
            payer = child_of(payer)
        payer.cancel(payer.runs()[0]["run_id"], action)
        assert (eventually(lambda: kinds(thread)), effects.of(tag)) == (["retry"], ["pay"])
    office.decide(thread)
    assert (thread.get()["status"], effects.of(tag)) == ("idle", ["pay", "pay"])


def test_rolling_a_child_back_while_its_parent_waits_does_not_restart_it(office, effects, tag):
    with effects.holding(tag):
        thread = approved(office, "two_children", tag, "just_pay")
        effects.reach(tag, "pay")
        eventually(lambda: is_parked(thread))
        payer = child_of(thread)
        payer.cancel(payer.runs()[0]["run_id"], "rollback")
    ok(office.clerk.decide(question_of(child_of(thread, "other")), value="this one"))
    assert (eventually(lambda: kinds(thread)), effects.of(tag)) == (["retry"], ["pay"])


@pytest.mark.parametrize("way", ["reject", "abandon", "input", "edit"])
def test_leaving_a_failed_parent_closes_what_its_child_waits_for(office, effects, tag, way):
    with effects.holding(f"{tag}-waiting"):
        thread = approved(office, "fails_beside_child", tag, "question_then_pay")
        question = question_of(child_of(thread))
    assert eventually(lambda: kinds(thread)) == ["retry"]
    {
        "reject": lambda: office.decide(thread, "reject"),
        "abandon": lambda: thread.wait(command={"goto": "__end__"}),
        "input": lambda: thread.wait({"amount": 1}),
        "edit": lambda: ok(office.steerer_of(thread).edit({"amount": 1})),
    }[way]()
    assert (office.clerk.decide(question, value="this one").status_code, "pay" in effects.of(tag)) == (409, False)


def test_an_effect_in_doubt_is_an_approval_even_in_a_question(office, effects, tag):
    thread = office.request("doubt_in_question", {"tag": tag})
    thread.resume("this one")
    thread.resume("this one")
    assert [one["value"]["type"] for one in thread.pending()] == ["effect_in_doubt"]
    assert (thread.resume(True).status_code, effects.of(tag)) == (403, ["charge"])


def test_a_childs_own_approval_does_not_let_it_repeat_its_parents_work(office, effects, tag):
    owner = office.clerk.but(permissions=[*CLERK, APPROVE])
    with effects.holding(tag):
        thread = approved(office, "retries_child", tag, "payment")
        child = child_of(thread)
        run_id = ok(owner.decide(eventually(child.pending)[0]))["run_id"]
        effects.reach(tag, "pay")
        child.cancel(run_id)
        assert (eventually(lambda: kinds(thread)), kinds(child)) == (["retry"], [])
    ok(office.reviewer.decide(thread.pending()[0]))
    ok(owner.decide(eventually(child.pending)[0]))
    eventually(lambda: thread.get()["status"] == "idle")
    assert effects.of(tag) == ["pay", "pay"]


def test_an_effect_in_doubt_in_a_child_goes_to_the_parents_reviewers_first(office, effects, tag):
    with effects.holding(tag):
        thread = approved(office, "retries_child", tag, "retries_charge")
        assert (eventually(lambda: kinds(thread)), kinds(child_of(thread))) == (["retry"], [])
    ok(office.reviewer.decide(thread.pending()[0]))
    owner = office.clerk.but(permissions=[*CLERK, APPROVE])
    ok(owner.decide(eventually(child_of(thread).pending)[0], value={"result": None}))
    eventually(lambda: thread.get()["status"] == "idle")
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("tool", ["pay_in_child", "pay_once"])
def test_each_call_of_a_tool_node_has_its_own_child_call_and_effect(alice, tag, tool):
    thread = alice.thread("three_calls")
    thread.start(said(f"{tool} {tag}"))
    for _ in range(3):
        ok(alice.decide(eventually(lambda: alice.inbox(status="pending"))[0]))
    eventually(lambda: thread.get()["status"] == "idle")
    assert texts(thread.get()["values"])[2:] == ["paid:1", "paid:2", "paid:3"]
