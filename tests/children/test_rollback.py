"""A turn that is rolled back leaves nothing in the child threads that worked for it."""

import pytest

from tests.children.support import children_of, is_parked
from tests.helpers import eventually, ok, said, tables_holding, texts, unique


def telling(tag, text):
    """Calls a child, and through another one a grandchild."""
    call = ["chat", "a", said(text)]
    return [call, ["boss", "b", {"tag": tag, "calls": [[call]]}]]


@pytest.mark.parametrize("waits_for", ["steps", "payment"])
def test_children_forget_the_turn_and_keep_the_earlier_ones(gateway, alice, effects, tag, waits_for):
    parent, secret, working = alice.thread("boss"), unique("secret"), unique()
    parent.wait({"tag": tag, "calls": [telling(tag, "one " * 1000)]})
    family = [*children_of(parent).values(), children_of(children_of(parent)["b"])["a"]]

    def look():
        return [(one.get()["values"], one.get()["status"], one.history(), one.runs()) for one in family]

    before = look()
    with effects.holding(working):
        rounds = [telling(tag, secret * 200), [[waits_for, "c", {"tag": working}]]]
        run_id = parent.start({"calls": rounds})
        eventually(lambda: is_parked(parent) if waits_for == "payment" else "second" in effects.of(working))
        parent.cancel(run_id, "rollback")
    assert look() == before
    assert tables_holding(gateway.database_url, secret) == set()
    unfinished = children_of(parent)["c"]
    assert (unfinished.get()["status"], unfinished.history(), unfinished.runs()) == ("idle", [], [])
    assert alice.inbox(status="pending") == []

    child, middle = parent.wait({"calls": [telling(tag, "two")]})["result"]
    assert texts(child)[-1] == texts(middle["result"][0])[-1] == "one " * 1000 + " | two"


def test_a_child_that_was_pruned_meanwhile_keeps_its_state(alice, tag):
    parent = alice.thread("boss")
    parent.wait({"tag": tag, "calls": [[["chat", "a", said("one")]]]})
    run_id = parent.start({"calls": [[["chat", "a", said("two")]], [["payment", "b", {"tag": unique()}]]]})
    eventually(lambda: is_parked(parent))
    child = children_of(parent)["a"]
    ok(alice.post("/threads/prune", json={"thread_ids": [child.id], "strategy": "keep_latest"}))
    parent.cancel(run_id, "rollback")
    assert texts(child.state()["values"])[-1] == "one | two"


def test_rolling_back_a_retry_does_not_repeat_a_childs_work(alice, effects, tag):
    parent, working = alice.thread("boss"), unique()
    with effects.holding(working):
        run_id = parent.start(
            {"tag": tag, "calls": [[["steps", "a", {"tag": working}]], [["payment", "b", {"tag": tag}]]]}
        )
        effects.reach(working, "second")
        parent.cancel(run_id)
        eventually(lambda: children_of(parent)["a"].get()["status"] != "busy")
    run_id = parent.start()
    eventually(lambda: is_parked(parent) and alice.inbox(status="pending"))
    parent.cancel(run_id, "rollback")

    run_id = parent.start()
    ok(alice.decide(eventually(lambda: alice.inbox(status="pending"))[0]))
    assert parent.join(run_id)["result"][1]["log"] == ["paid:100"]
    assert effects.of(working) == ["first", "second", "second", "third"]
