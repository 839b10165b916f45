"""A misspelt key must not widen a search or a deletion."""

import pytest
from langgraph_sdk import get_sync_client

from tests.helpers import ADMIN, User, ok, refused, said, unique


@pytest.fixture
def user(gateway):
    return User(gateway, tenant=unique("tenant"))


def test_a_destructive_request_with_an_unknown_key_changes_nothing(user):
    thread, admin = user.thread(), user.but(permissions=[ADMIN])
    thread.wait(said("hi"))
    run_id = thread.start(said("later"), after_seconds=3600)
    item = {"namespace": ["notes"], "key": "a"}
    ok(user.put("/store/items", json=item | {"value": {}}), 204)
    assistant = ok(user.post("/assistants", json={"graph_id": "chat"}))["assistant_id"]
    history = thread.history()
    for who, method, path, body, word in [
        (user, "POST", "/threads/prune", {"thread_ids": [thread.id], "stratgy": "keep_latest"}, "stratgy"),
        (user, "POST", "/threads/prune?strategy=keep_latest", {"thread_ids": [thread.id]}, "strategy"),
        (user, "POST", "/threads/delete?dry_run=true", {"all": True}, "dry_run"),
        (user, "DELETE", f"{thread.path}?dry_run=true", None, "dry_run"),
        (user, "DELETE", thread.path, {"dry_run": True}, "body"),
        (user, "POST", "/runs/cancel", {"status": "all", "thread": "another"}, "thread"),
        (user, "POST", f"{thread.path}/runs/{run_id}/cancel?acton=rollback", None, "acton"),
        (user, "POST", f"{thread.path}/runs/{run_id}/cancel", {"action": "rollback"}, "body"),
        (user, "DELETE", f"/assistants/{assistant}?deleteThreads=true", None, "deleteThreads"),
        (user, "DELETE", "/store/items", item | {"if_version": 1}, "if_version"),
        (admin, "DELETE", f"/admin/tenants/{user.tenant}?user_id=bob", None, "user_id"),
    ]:
        assert word in refused(who.http.request(method, path, json=body), 422), path
    assert (thread.history(), thread.run(run_id)["status"]) == (history, "pending")
    assert ok(user.get("/store/items", params={"namespace": "notes", "key": "a"}))
    ok(user.get(f"/assistants/{assistant}"))
    ok(user.post(f"{thread.path}/runs/{run_id}/cancel?wait=1&action=interrupt&reason=the+JavaScript+SDK"))


def test_a_null_does_not_choose_the_default_that_destroys_more(user):
    thread = user.thread()
    run_id = thread.start(said("later"), after_seconds=3600)
    idle, wanted = user.thread(), {"assistant_id": "chat", "schedule": "0 0 1 1 *", "input": said("hi")}
    cron = ok(user.post("/runs/crons", json=wanted | {"on_run_completed": "keep", "enabled": False}))
    cron_path = f"/runs/crons/{cron['cron_id']}"
    for method, path, body, key in [
        ("POST", "/threads/prune", {"thread_ids": [idle.id], "strategy": None}, "strategy"),
        ("POST", "/threads/delete", {"status": "idle", "ids": None}, "ids"),
        ("POST", "/threads/delete", {"all": True, "updated_before": None}, "updated_before"),
        ("PATCH", idle.path, {"ttl": {"ttl": 5, "strategy": None}}, "strategy"),
        ("POST", "/runs/cancel?action=rollback", {"status": "all", "thread_id": None}, "thread_id"),
    ]:
        assert f"{key}: must not be null" in refused(user.http.request(method, path, json=body), 422), path
    assert (idle.get()["status"], thread.run(run_id)["status"]) == ("idle", "pending")
    cron = ok(user.patch(cron_path, json={"enabled": None, "on_run_completed": None}))
    assert (cron["enabled"], cron["on_run_completed"]) == (False, "keep")
    ok(user.patch(idle.path, json={"ttl": {"ttl": None, "strategy": None}}))


def test_a_misspelt_answer_does_not_approve(alice, tag):
    thread = alice.thread("payment")
    thread.wait({"tag": tag})
    (approval,) = thread.pending()
    assert "valeu" in refused(alice.decide(approval, valeu=False), 422)
    assert thread.pending() == [approval]


def test_a_filter_with_an_unknown_key_is_refused(user):
    thread, admin = user.thread(), user.but(permissions=[ADMIN])
    searches = [f"/{kind}/{verb}" for kind in ("threads", "assistants", "runs/crons") for verb in ("search", "count")]
    for path in [
        *searches,
        "/store/items/search",
        "/store/namespaces",
        f"{thread.path}/history",
        "/assistants/chat/versions",
    ]:
        assert refused(user.post(path, json={"owner": "bob"}), 422) == "owner: unknown key."
        assert "status" in refused(user.post(path, params={"status": "error"}), 422)
    for path in ("/approvals", f"{thread.path}/runs", f"{thread.path}/history", "/export", f"{thread.path}/export"):
        assert refused(user.get(path, params={"owner": "bob"}), 422) == "owner: unknown key."
    for path in ("/admin/threads", "/audit", "/usage", "/admin/holds", "/admin/blocks"):
        assert "status" in refused(admin.get(path, params={"status": "error"}), 422)


def test_every_key_of_the_sdk_is_known(user):
    thread = user.thread()
    thread.wait(said("hi"))
    run_id = thread.start(said("later"), after_seconds=3600)
    page, labels = {"limit": 5, "offset": 0}, {"metadata": {"a": 1}}
    order = page | labels | {"sort_by": "created_at", "sort_order": "asc", "select": ["created_at"]}
    with get_sync_client(
        url=user.gateway.url, headers=user.gateway.headers(user.name, user.tenant), api_key=None
    ) as sdk:
        sdk.threads.search(**order, values={"a": 1}, ids=[thread.id], status="idle", extract={"a": "values.a"})
        sdk.threads.count(**labels, values={"a": 1}, status="idle")
        checkpoint = thread.state()["checkpoint"]
        sdk.threads.get_history(thread.id, **labels, limit=1, before=checkpoint, checkpoint=checkpoint)
        sdk.assistants.search(**order, graph_id="chat", name="a")
        sdk.assistants.count(**labels, graph_id="chat", name="a")
        assistant = sdk.assistants.create("chat")["assistant_id"]
        sdk.assistants.get_versions(assistant, **page, **labels)
        sdk.assistants.delete(assistant, delete_threads=True)
        sdk.crons.search(**order, assistant_id="chat", thread_id=thread.id, enabled=True)
        sdk.crons.count(**labels, assistant_id="chat", thread_id=thread.id)
        sdk.store.search_items(["a"], **page, filter={"a": 1}, refresh_ttl=True)
        sdk.store.list_namespaces(prefix=["a"], suffix=["b"], max_depth=2, **page)
        sdk.store.delete_item(["a"], "b")
        sdk.runs.list(thread.id, **page, status="pending", select=["status"])
        sdk.runs.cancel(thread.id, run_id, wait=True, action="interrupt")
        later = thread.start(said("later"), after_seconds=3600)
        sdk.runs.cancel_many(thread_id=thread.id, run_ids=[later], status="pending", action="rollback")
        sdk.runs.delete(thread.id, run_id)
        sdk.threads.prune([thread.id], strategy="keep_latest")
        sdk.threads.delete(thread.id)
