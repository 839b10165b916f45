"""Every filter that is given narrows a request, and an empty one never widens it."""

import pytest

from tests.helpers import ADMIN, User, ok, refused, said, unique


@pytest.fixture
def user(gateway):
    return User(gateway, tenant=unique("tenant"))


def test_a_bulk_cancel_takes_the_runs_that_match_every_filter(user):
    thread = user.thread()
    first, second, third = (thread.start(said("later"), after_seconds=3600) for _ in range(3))
    for body in (
        {"run_ids": [], "status": "all"},
        {"thread_id": thread.id, "run_ids": [], "status": "pending"},
        {"thread_id": thread.id, "run_ids": [second], "status": "running"},
        {"thread_id": user.thread().id, "run_ids": [second]},
        {"thread_id": None, "run_ids": [first], "status": "pending"},
    ):
        ok(user.post("/runs/cancel?action=rollback", json=body), 204)
    assert {run["run_id"]: run["status"] for run in thread.runs()} == {second: "pending", third: "pending"}


def test_a_filter_that_would_be_passed_over_is_refused(user):
    thread = user.thread(metadata={"labels": {"a": 1}})
    thread.wait(said("hi"))
    for path, body, word in [
        ("/threads/prune", {"thread_ids": [thread.id], "stratgy": None}, "stratgy"),
        ("/threads/delete", {"values": {"messages": []}}, "values"),
        ("/threads/delete", {"values": {"messages": [{}]}}, "values"),
        ("/threads/delete", {"metadata": {"labels": {}}}, "metadata"),
        ("/threads/delete", {"metadata": {}, "status": "idle"}, "metadata"),
        ("/runs/cancel?action=interrupt&action=rollback", {"status": "all"}, "action"),
        (f"{thread.path}/history", {"before": {"checkpoint": "x"}}, "before"),
        ("/store/items/search", {"filter": {"a": {}}}, "filter"),
    ]:
        assert word in refused(user.post(path, json=body), 422), path
    assert "status" in refused(user.get("/approvals?status=pending&status=approved"), 422)
    assert ok(user.get(f"{thread.path}/runs?select=status&select=metadata")) == [{"status": "success", "metadata": {}}]
    assert ok(user.post("/threads/count", json={"metadata": None, "status": None})) == 1
    assert ok(user.post("/store/items/search", json={"filter": {"a": {"$eq": {}}}})) == {"items": []}


def test_a_shared_assistants_versions_are_filtered_for_colleagues_too(user):
    made = ok(user.post("/assistants", json={"graph_id": "chat", "metadata": {"a": 1}}))
    path, colleague = f"/assistants/{made['assistant_id']}", User(user.gateway, tenant=user.tenant)
    ok(user.but(permissions=[ADMIN]).put(f"{path}/share"), 204)
    assert [len(ok(colleague.post(f"{path}/versions", json={"metadata": {"a": a}}))) for a in (1, 2)] == [1, 0]
