"""A request that waited in the queue, or is sent twice, acts only on what its sender saw."""

import threading

import pytest

from tests.helpers import Thread, at_once, eventually, ok, said


def test_an_answer_to_an_edit_does_not_approve_a_later_request(office, effects, tag):
    thread = office.request("waits_then_asks", {"tag": tag, "amount": 900})
    steerer, (approval,) = office.steerer_of(thread), thread.pending()
    ok(steerer.edit({"amount": 100}))
    with effects.holding(f"{tag}-waiting"):
        thread.start({"amount": 99999})
        effects.reach(tag, "waiting", 2)
        late = steerer.start(command={"resume": {approval["interrupt_id"]: True}})
    assert steerer.join(late)["__error__"]["code"] == "approval_closed"
    assert ("pay" in effects.of(tag), thread.pending()[0]["value"]) == (False, {"pay": 99999})


def test_an_answer_to_an_edit_is_used_once(alice, effects, tag):
    thread = alice.thread("payment")
    thread.wait({"tag": tag})
    ok(thread.edit({"amount": 1}))
    with effects.holding(f"{tag}-fails"):
        at_once([lambda: thread.resume(True, route="/runs", after_seconds=0.3)] * 2)
        eventually(lambda: thread.get()["status"] != "busy")
    assert (effects.of(tag), [one["kind"] for one in thread.pending()]) == (["pay"], ["retry"])


def test_cancelling_its_run_does_not_undo_a_rejection(office, effects, tag):
    thread = office.request("waits_beside", {"tag": tag})
    first, second = sorted(thread.pending(), key=lambda one: one["value"] == "b")
    with effects.holding(tag):
        ok(office.reviewer.decide(first))
        effects.reach(tag, "pay")
        rejected = ok(office.reviewer.decide(second, "reject", comment="fraud"))
        thread.cancel(rejected["run_id"])
    eventually(lambda: thread.get()["status"] != "busy")
    record = ok(office.clerk.get(f"/approvals/{second['approval_id']}"))
    assert (record["status"], record["comment"], record["decided_by"]) == ("rejected", "fraud", rejected["decided_by"])
    assert (office.second.decide(second).status_code, effects.of(tag)) == (409, ["pay"])


@pytest.mark.parametrize("method, route", [("GET", "/stream"), ("POST", "/stream/events")])
def test_a_reviewers_feed_ends_with_the_approval(office, tag, method, route):
    thread, lines = office.request("transfer", {"tag": tag}), []
    body = {"channels": ["values"]} if method == "POST" else None
    with office.reviewer.http.stream(method, thread.path + route, json=body) as response:
        listener = threading.Thread(target=lambda: lines.extend(response.iter_lines()))
        listener.start()
        Thread(thread.user, thread.id, "chat").stream(said("the next turn"))
        listener.join(30)
    assert "no longer shared" in str(lines)
    assert "the next turn" not in str(lines)
