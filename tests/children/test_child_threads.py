import pytest

from tests.children.support import children_of, is_parked
from tests.helpers import User, eventually, ok, refused, said, tables_holding, texts, unique


def test_each_key_has_a_thread_that_remembers_and_goes_with_its_parent(gateway, alice, bob, tag):
    parent, secret = alice.thread("boss"), unique()
    parent.wait({"tag": tag, "calls": [[["chat", "a", said(secret)], ["chat", "b", said("other")]]]})
    parent.share(bob, "run")
    rounds = [[["chat", "a", said(text)]] for text in ("two", "three")]
    results = parent.by(bob).wait({"calls": rounds})["result"]
    assert [texts(values)[-1] for values in results] == [f"{secret} | two", f"{secret} | two | three"]
    assert [one["thread_id"] for one in ok(alice.post("/threads/search", json={}))] == [parent.id]

    children = children_of(parent)
    assert children.keys() == {"a", "b"}
    refused(User(gateway).get(children["a"].path), 404)
    line = gateway.logs(event="node_finished", thread_id=children["a"].id)[-1]
    assert (line["user_id"], line["parent_thread_id"]) == (bob.name, parent.id)
    assert line["parent_run_id"] == parent.runs()[0]["run_id"]
    ok(alice.delete(parent.path), 204)
    assert not tables_holding(gateway.database_url, secret)


@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_childs_approval_follows_its_own_policy_while_the_parent_waits(gateway, effects, tag, decision):
    tenant = unique()
    owner, reviewer = User(gateway, tenant=tenant), User(gateway, tenant=tenant, roles=["finance"])
    parent, paying = owner.thread("boss"), unique()
    run_id = parent.start({"tag": tag, "calls": [[["chat", "w", said("one")]], [["transfer", "w", {"tag": paying}]]]})
    eventually(lambda: is_parked(parent))
    (approval,) = reviewer.inbox(status="pending")
    assert (approval["thread_id"], approval["requested_by"]) == (children_of(parent)["w"].id, owner.name)
    assert (parent.get()["status"], parent.pending()) == ("busy", [])
    refused(owner.decide(approval), 403)
    ok(reviewer.decide(approval, decision))

    result = parent.join(run_id)
    if decision == "approve":
        chatted, paid = result["result"]
        assert (texts(chatted), paid["paid_as"]["approved_by"]) == (["one", "one"], reviewer.name)
    else:
        assert result["__error__"]["code"] == "child_failed"
        assert "rejected" in result["__error__"]["message"]
    assert (effects.of(paying), effects.of(tag)) == (["pay"] * (decision == "approve"), ["delegate"] * 2)
    assert len(children_of(parent)["w"].runs()) == 3


def test_cancelling_the_parent_cancels_its_children_and_going_on_resumes_them(alice, effects, tag):
    parent, working, paying = alice.thread("boss"), unique(), unique()
    inner = {"tag": tag, "calls": [[["steps", "grandchild", {"tag": working}]]]}
    with effects.holding(working):
        run_id = parent.start({"tag": tag, "calls": [[["boss", "a", inner], ["payment", "b", {"tag": paying}]]]})
        effects.reach(working, "second")
        eventually(lambda: is_parked(parent))
        parent.cancel(run_id)
        grandchild = children_of(children_of(parent)["a"])["grandchild"]
        eventually(lambda: grandchild.runs()[0]["status"] == "interrupted")
        eventually(lambda: children_of(parent)["a"].get()["status"] != "busy")
        assert alice.inbox(status="pending") == []

    run_id = parent.start()
    ok(alice.decide(eventually(lambda: alice.inbox(status="pending"))[0]))
    assert parent.join(run_id)["result"][1]["log"] == ["paid:100"]
    assert (effects.of(working), effects.of(paying)) == (["first", "second", "second", "third"], ["pay"])


def test_policy_depth_and_failure_end_the_parent_with_their_cause(alice, tag):
    def failure(*call):
        return alice.thread("boss").wait({"tag": tag, "calls": [[call]]})["__error__"]

    assert failure("restricted", "k", {"tag": tag})["code"] == "graph_not_allowed"
    assert "graph_failed" in failure("odd", "k", {"how": "raise"})["message"]
    nested = {"tag": tag, "calls": []}
    for _ in range(3):
        nested = {"tag": tag, "calls": [[["boss", "k", nested]]]}
    assert "result" in alice.thread("boss").wait(nested)
    assert failure("boss", "k", nested)["code"] == "child_failed"
    assert alice.gateway.logs(code="child_depth", user_id=alice.name)


def test_waiting_parents_use_up_neither_the_slots_nor_the_quota(launch, project, tag):
    config = project("boss", "steps", files={"threadgate.toml": "[limits]\nconcurrent_runs = 1\n"})
    gateway = launch(config=config, max_runs_per_process=2)
    parents = [User(gateway).thread("boss") for _ in range(3)]
    calls = [[["steps", key, {"tag": tag}] for key in "ab"]]
    runs = [parent.start({"tag": tag, "calls": calls}, after_seconds=0.3) for parent in parents]
    assert [len(parent.join(run_id)["result"]) for parent, run_id in zip(parents, runs, strict=True)] == [2, 2, 2]
