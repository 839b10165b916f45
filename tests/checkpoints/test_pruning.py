import pytest

from tests.approvals.support import copy_of
from tests.checkpoints.support import hang, hoarding, storage_of
from tests.helpers import ok, refused, said, texts
from threadgate.checkpoints import pruning


@pytest.fixture(scope="module")
def storage(gateway):
    with storage_of(gateway.database_url) as storage:
        yield storage


def without_parents(state):
    tasks = [task | {"state": task["state"] and without_parents(task["state"])} for task in state["tasks"]]
    return state | {"parent_checkpoint": None, "parent_checkpoint_id": None, "tasks": tasks}


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_one_checkpoint_remains_and_the_chat_goes_on(alice, storage, durability):
    thread, neighbour = alice.thread("nested_talk"), alice.thread("talk")
    for text in "abc":
        thread.wait(said(text), durability=durability)
        neighbour.wait(said(text))
    before, untouched = thread.state(), storage.rows(neighbour)
    assert storage.prune(thread)
    assert thread.history() == [without_parents(before)]
    checkpoints, blobs, writes = storage.rows(thread)
    assert (len(checkpoints), [blob["channel"] for blob in blobs], writes) == (1, ["messages"], [])
    assert texts(thread.wait(said("d")))[::2] == list("abcd")
    assert storage.rows(neighbour) == untouched


@pytest.mark.parametrize("pause", ["ask", "child ask"])
@pytest.mark.parametrize("turns", [2, 3, 4])  # before, at and after a snapshot of the DeltaChannel
def test_a_paused_thread_with_a_delta_channel_keeps_its_state_and_resumes(alice, storage, turns, pause):
    thread, twin = (hoarding(alice, "file child", "file", *[""] * turns, pause) for _ in range(2))
    before, count = thread.state(subgraphs=True), len(thread.history())
    assert storage.prune(thread) and storage.prune(thread)
    assert without_parents(thread.state(subgraphs=True)) == without_parents(before)
    assert len(thread.history()) == 1 < count
    storage.assert_stock_saver_agrees(thread)
    assert ok(thread.resume("yes")) == ok(twin.resume("yes"))
    assert thread.wait({"steps": "child"}) == twin.wait({"steps": "child"})
    for one in (thread, twin):
        storage.assert_stock_saver_agrees(one)
    diaries = [
        storage.stock.get({"configurable": {"thread_id": one.id, "checkpoint_ns": "diary"}}) for one in (thread, twin)
    ]
    assert diaries[0]["channel_values"]["entries"] == diaries[1]["channel_values"]["entries"]


def test_checkpoints_that_stay_for_a_delta_channel_are_not_history(alice, storage):
    thread = alice.thread("ledger")
    for _ in range(7):
        thread.wait({})
    newest, *older = thread.history()
    assert storage.prune(thread)
    assert len(storage.rows(thread)[0]) > 1
    for one in (thread, copy_of(thread)):
        assert [(state["values"], state["parent_checkpoint"]) for state in one.history()] == [(newest["values"], None)]
    for state in older[:6]:
        assert thread.history(before=state["checkpoint"]) == []
        assert not ok(alice.post(f"{thread.path}/state/checkpoint", json={"checkpoint": state["checkpoint"]}))["values"]
        refused(thread.send({}, checkpoint=state["checkpoint"]), 404, "checkpoint_not_found")
        refused(thread.edit({"debits": [0]}, checkpoint=state["checkpoint"]), 404, "checkpoint_not_found")
    ok(thread.edit(None, as_node="__copy__"))
    assert thread.get()["values"] == thread.state()["values"] == newest["values"]
    assert thread.wait({}) == {"debits": list(range(8)), "credits": list(range(8))}


def test_a_breakpoint_after_a_node_outlasts_a_prune(alice, storage, effects, tag):
    thread = alice.thread("gated_after")
    thread.wait({"tag": tag})
    before = thread.history()
    assert storage.prune(thread)
    assert thread.history() == [without_parents(before[0])]
    ok(thread.resume(True))
    assert effects.of(tag).count("pay") == 1


def test_a_busy_thread_is_left_alone(alice, storage):
    thread = hoarding(alice, "file", "")
    run_id = hang(thread, {"steps": ""})
    before = storage.rows(thread)
    assert not storage.prune(thread)
    assert storage.rows(thread) == before
    thread.cancel(run_id)
    assert storage.prune(thread)


def test_a_run_that_comes_while_the_prune_is_planned_stops_it(alice, storage, monkeypatch):
    thread, layout = hoarding(alice, "file", ""), pruning.Layout
    count = len(thread.history())

    def with_a_run_in_between(document):
        thread.wait({"steps": ""})
        return layout(document)

    monkeypatch.setattr(pruning, "Layout", with_a_run_in_between)
    assert not storage.prune(thread)
    assert len(thread.history()) == count * 3 / 2


def test_empty_and_missing_threads(alice, storage):
    thread = alice.thread()
    assert storage.prune(thread)
    ok(alice.delete(thread.path), 204)
    assert not storage.prune(thread)
