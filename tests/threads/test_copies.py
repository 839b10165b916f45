"""Thread copies, supersteps, batches and run deletion."""

import uuid

import pytest

from tests.approvals.support import copy_of
from tests.helpers import APPROVE, CLERK, READ, RUN, Thread, User, ok, refused, said, tables_holding, texts, unique


def test_a_copy_has_the_history_and_goes_its_own_way(alice):
    original = alice.thread(metadata={"title": "plans"})
    original.wait(said("one"))
    copy = copy_of(original)
    assert [(s["values"], s["checkpoint_id"]) for s in copy.history()] == [
        (s["values"], s["checkpoint_id"]) for s in original.history()
    ]
    assert copy.get()["metadata"] == original.get()["metadata"]
    assert texts(copy.wait(said("two")))[-1] == "one | two"
    assert texts(original.wait(said("three")))[-1] == "one | three"
    for permission in (READ, RUN):
        refused(alice.but(permissions=[permission]).post(f"{original.path}/copy"), 403)
    again = [ok(alice.post(f"{original.path}/copy", headers={"Idempotency-Key": copy.id})) for _ in range(2)]
    assert again[0] == again[1]
    original.start(said("later"), after_seconds=600)
    refused(alice.post(f"{original.path}/copy"), 409, "thread_busy")


def test_a_grantees_copy_has_none_of_the_requesters_config(alice, bob, tag):
    original = alice.thread("payment")
    original.wait({"tag": tag}, context={"account": "hers"})
    original.share(bob, "read")
    assert ok(copy_of(original).resume(True))["paid_as"]["account"] == "hers"
    paid_as = ok(copy_of(original.by(bob)).resume(True))["paid_as"]
    assert paid_as == {"user_id": bob.name, "approved_by": bob.name, "account": None}
    assert len(original.pending()) == 1


@pytest.mark.parametrize("graph", ["transfer", "gated_transfer"])
def test_a_copy_keeps_the_policy_and_inherits_no_decision(gateway, alice, effects, tag, graph):
    reviewer = User(gateway, roles=["finance"])
    original = alice.thread(graph)
    original.wait({"tag": tag})
    refused(reviewer.post(f"{original.path}/copy"), 403)
    paused = copy_of(original)
    refused(paused.resume(True), 403)
    with effects.holding(f"{tag}-fails"):
        original.join(ok(reviewer.decide(original.pending()[0]))["run_id"])
    for copy in (paused, copy_of(original)):
        copy.send()
        for state in copy.history():
            copy.send(checkpoint=state["checkpoint"])
    assert effects.of(tag) == ["pay"]
    assert [one["thread_id"] for one in reviewer.inbox(status="approved")] == [original.id]


def test_a_state_edit_cannot_be_multiplied_by_copying(alice, effects, tag):
    original = alice.thread("payment")
    original.wait({"tag": tag})
    ok(original.edit({"answer": True}, as_node="ask"))
    clerks = original.by(alice.but(permissions=CLERK))
    copy = copy_of(clerks)
    for thread in (copy, copy_of(copy), clerks):
        thread.send()
    assert effects.of(tag) == ["pay"]
    assert [approval["kind"] for approval in copy.pending()] == ["retry"]


def test_supersteps_seed_a_thread_for_those_who_may_steer(alice, tag):
    def body(graph="chat", node="reply"):
        steps = [{"updates": [{"values": said(tag), "as_node": name}]} for name in ("__start__", node)]
        return {"thread_id": str(uuid.uuid4()), "metadata": {"graph_id": graph}, "supersteps": steps}

    refused(alice.but(permissions=CLERK).post("/threads", json=body()), 403)
    refused(alice.post("/threads", json=body("transfer", "ask")), 403)
    assert "nowhere" in refused(alice.post("/threads", json=body(node="nowhere")), 400)
    refused(alice.post("/threads", json=body("missing")), 400)
    assert ok(alice.post("/threads/count", json={})) == 0
    assert not tables_holding(alice.gateway.database_url, tag)

    created = ok(alice.but(permissions=[READ, RUN, APPROVE]).post("/threads", json=body()))
    assert (texts(created["values"]), created["status"]) == ([tag, tag], "idle")
    assert texts(Thread(alice, created["thread_id"], "chat").wait(said("more")))[-1] == f"{tag} | {tag} | more"


def test_a_batch_is_accepted_whole_and_once_or_not_at_all(alice, effects, tag):
    thread, busy = alice.thread("steps"), alice.thread()
    busy.start(said("later"), after_seconds=600)
    good = [{"assistant_id": "steps", "input": {"tag": tag}, **where} for where in ({}, {"thread_id": thread.id})]
    rejected = {"assistant_id": "chat", "input": said("x"), "thread_id": busy.id, "multitask_strategy": "reject"}
    refused(alice.post("/runs/batch", json=[*good, rejected]), 409, "thread_busy")
    refused(alice.post("/runs/batch", json=[*good, {"assistant_id": "restricted", "input": {}}]), 403)
    assert (thread.runs(), ok(alice.post("/runs/batch", json=[]))) == ([], [])

    first, second = (ok(alice.post("/runs/batch", json=good, headers={"Idempotency-Key": tag})) for _ in range(2))
    assert [run["run_id"] for run in first] == [run["run_id"] for run in second]
    for run in first:
        assert Thread(alice, run["thread_id"], "steps").join(run["run_id"])["log"][-1] == f"third:{tag}"
    assert effects.of(tag).count("first") == 2


def test_deleting_a_run_keeps_what_it_did(alice, effects, tag):
    thread, note = alice.thread("steps"), unique()
    with effects.holding(tag):
        running = thread.start({"tag": tag}, metadata={"nested": {"note": note}})
        waiting = thread.start({"tag": "never"})
        refused(alice.delete(f"{thread.path}/runs/{running}"), 409)
        ok(alice.delete(f"{thread.path}/runs/{waiting}"), 204)
    values = thread.join(running)
    ok(alice.delete(f"{thread.path}/runs/{running}"), 204)
    refused(alice.delete(f"{thread.path}/runs/{running}"), 404)
    assert (thread.runs(), thread.state()["values"], thread.get()["status"]) == ([], values, "idle")
    assert not tables_holding(alice.gateway.database_url, note)
