"""A legal hold keeps everything of its thread, and nothing of any other."""

import pytest

from tests.helpers import (
    ADMIN,
    CLERK,
    Thread,
    User,
    eventually,
    ok,
    said,
    sql,
    tables_holding,
    unique,
)


@pytest.mark.parametrize("way", ["cancel", "strategy"])
def test_a_rollback_deletes_nothing_from_a_thread_on_hold(gateway, office, effects, tag, way):
    clerk, admin = office.clerk, office.admin
    thread, words = clerk.but(permissions=CLERK).thread("steps"), unique()
    with effects.holding(tag):
        run_id = thread.start({"tag": tag, "note": words})
        effects.reach(tag, "second")
        ok(admin.put(f"{thread.path}/hold"), 204)
        if way == "cancel":
            clerk.post(f"{thread.path}/runs/{run_id}/cancel", params={"wait": 1, "action": "rollback"})
        else:
            thread.send({"tag": unique()}, multitask_strategy="rollback")
    eventually(lambda: thread.get()["status"] != "busy")
    assert {"runs", "checkpoint_writes"} <= tables_holding(gateway.database_url, words)


def test_a_hold_on_a_stateless_runs_child_does_not_keep_other_stateless_runs(launch, project, tag):
    gateway = launch(config=project("boss", "chat"))
    user, admin, stranger = User(gateway), User(gateway, permissions=[ADMIN]), User(gateway, tenant="other")

    def stateless(user, graph, given):
        run = ok(user.post("/runs", json={"assistant_id": graph, "input": given}))
        Thread(user, run["thread_id"], graph).join(run["run_id"])

    stateless(user, "boss", {"tag": tag, "calls": [[["chat", "a", said("one")]]]})
    (child,) = ok(admin.get("/admin/threads"))
    admin.put(f"/threads/{child['thread_id']}/hold")
    words = unique()
    stateless(stranger, "chat", said(words))
    sql(gateway.database_url, "UPDATE threads SET discard_at = now() WHERE temporary")  # five minutes later
    eventually(lambda: not tables_holding(gateway.database_url, words), 15)
