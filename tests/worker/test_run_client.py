"""`get_client()` with no URL, inside a run."""

import subprocess
import sys

import pytest

from tests.helpers import ADMIN, APPROVE, CLERK, READ, RUN, User, eventually, ok, said, sql, tables_holding, texts

SEARCH = ["POST", "/threads/search", {"select": ["thread_id"]}]


def answers(thread, *calls, **more):
    return thread.wait({"calls": calls, **more})["answers"]


def statuses(thread, *calls, **more):
    return [status for status, _ in answers(thread, *calls, **more)]


def run_of(graph, given, **body):
    return {"assistant_id": graph, "input": given, **body}


def waiting_for(*calls):
    return ["POST", "/runs/wait", run_of("calls_api", {"calls": calls})]


def test_it_acts_as_the_runs_user_whatever_headers_it_sends(gateway, alice, bob):
    thread, others = alice.thread("calls_api"), bob.thread()
    found, foreign, who = answers(
        thread,
        SEARCH,
        ["GET", others.path],
        ["POST", "/runs/wait", run_of("whoami", {})],
        headers={"Authorization": bob.http.headers["authorization"]},
    )
    assert (found, foreign[0]) == ([200, [{"thread_id": thread.id}]], 404)
    assert who[1]["seen"]["server_user"] == alice.name
    run_id = thread.runs()[0]["run_id"]
    lines = eventually(
        lambda: found if len(found := gateway.logs(event="request", parent_run_id=run_id)) == 3 else None
    )
    assert {(line["tenant_id"], line["user_id"]) for line in lines} == {("acme", alice.name)}
    assert len({line["request_id"] for line in lines}) == 3
    assert gateway.logs(event="run_started", parent_run_id=run_id)


def test_it_has_no_permission_that_the_user_lacks(alice):
    thread = alice.but(permissions=[READ, RUN]).thread("calls_api")
    calls = ["DELETE", alice.thread().path], ["POST", "/runs/wait", run_of("restricted", {})]
    assert statuses(thread, *calls) == [403, 403]


def test_it_can_neither_decide_nor_steer_nor_administer(alice, effects, tag):
    paused, stopped = alice.thread("payment"), alice.thread("gated")
    paused.wait({"tag": tag})
    stopped.wait({"tag": tag})
    (approval,), before = paused.pending(), effects.of(tag)
    calls = [
        ["POST", f"/approvals/{approval['approval_id']}/decision", {"decision": "approve"}],
        ["POST", f"{paused.path}/runs/wait", run_of("payment", None, command={"resume": True})],
        ["POST", f"{paused.path}/runs/wait", run_of("payment", None, command={"goto": "pay"})],
        ["POST", f"{paused.path}/state", {"values": {"tag": "other"}}],
        ["POST", f"{stopped.path}/runs/wait", run_of("gated", None)],
        ["GET", "/audit"],
    ]
    thread = alice.but(permissions=[*CLERK, APPROVE, ADMIN]).thread("calls_api")
    assert statuses(thread, *calls) == [403] * len(calls)
    assert (paused.pending(), effects.of(tag)) == ([approval], before)


def edit_of(thread, values, **body):
    return ["POST", f"{thread.path}/state", {"values": values, **body}]


def test_it_makes_those_of_its_users_edits_that_steer_nothing(alice):
    chat, new = alice.thread("chat"), alice.thread()
    chat.wait(said("hi"))
    ok(alice.patch(new.path, json={"metadata": {"graph_id": "chat"}}))
    edits = edit_of(chat, said("note")), edit_of(chat, said("named"), as_node="reply"), edit_of(new, said("first"))
    assert statuses(alice.but(permissions=CLERK).thread("calls_api"), *edits) == [403] * 3
    assert statuses(alice.thread("calls_api"), *edits) == [200] * 3
    assert texts(chat.state()["values"]) == ["hi", "hi", "note", "named"]
    assert texts(new.state()["values"]) == ["first"]
    assert "approved" not in chat.state()["metadata"]
    assert texts(chat.wait(said("on")))[-1] == "hi | note | named | on"


def test_its_edit_cannot_stand_in_for_a_gate(alice, effects, tag):
    paid, joined = alice.thread("payment"), alice.thread("joins_after_gate")
    for thread in (paid, joined):
        thread.wait({"tag": tag})
        thread.join(ok(alice.decide(thread.pending()[0]))["run_id"])
    before = [paid.state(), joined.state()]
    *refusals, allowed = answers(
        alice.thread("calls_api"),
        edit_of(paid, {"tag": tag}, as_node="ask"),
        edit_of(joined, {"tag": tag}, as_node="ask"),
        edit_of(joined, {"answers": "forged"}),
        ["GET", f"{joined.path}/state"],
    )
    assert [(status, body["detail"].rpartition(": ")[2]) for status, body in refusals] == [
        (403, "it would lead to another node."),
        (403, "it would lead to another node."),
        (403, "it sets more than the keys of the graph's input."),
    ]
    assert [paid.state(), allowed[1]] == before
    assert statuses(alice.thread("calls_api"), edit_of(joined, {"tag": "new"})) == [200]


def test_after_a_reviewers_decision_it_acts_as_the_requester_and_passes_no_approval_on(gateway, alice, effects, tag):
    reviewer, thread = User(gateway, roles=["finance"]), alice.thread("calls_api_when_approved")
    reviewer.thread()
    calls = [SEARCH, ["POST", "/runs/wait", run_of("payment", {"tag": tag})]]
    thread.wait({"calls": calls})
    run_id = ok(reviewer.decide(thread.pending()[0]))["run_id"]
    found, payment = thread.join(run_id)["answers"]
    assert found == [200, [{"thread_id": thread.id}]]
    assert "__interrupt__" in payment[1] and "pay" not in effects.of(tag)


def test_a_block_stops_it_in_mid_run(alice, effects, tag):
    thread = alice.thread("calls_api")
    with effects.holding(tag):
        thread.start({"tag": tag, "calls": [["PUT", "/store/items", {"namespace": ["a"], "key": tag, "value": {}}]]})
        effects.reach(tag, "calling")
        ok(User(alice.gateway, permissions=[ADMIN]).put(f"/admin/blocks/users/{alice.name}"), 204)
    eventually(
        lambda: sql(alice.gateway.database_url, "SELECT FROM threads WHERE thread_id = %s AND open_runs = 0", thread.id)
    )
    assert not sql(alice.gateway.database_url, "SELECT FROM store WHERE key = %s", tag)


def test_it_queues_a_run_on_its_own_thread_but_cannot_wait_there(alice):
    thread, later = alice.thread("calls_api"), run_of("chat", said("later"))
    own_wait = ["POST", "/threads/SELF/runs/wait", later]
    *refusals, (_, through_another), (_, queued) = answers(
        thread,
        own_wait,
        ["POST", "/threads/SELF/runs/stream", later],
        ["GET", "/threads/SELF/runs/THIS_RUN/join"],
        waiting_for(own_wait),
        ["POST", "/threads/SELF/runs", later],
    )
    assert {(status, body["code"]) for status, body in [*refusals, *through_another["answers"]]} == {
        (409, "thread_busy")
    }
    assert texts(thread.join(queued["run_id"])) == ["later", "later"]
    assert len(thread.runs()) == 2


def test_runs_that_wait_for_each_other_need_no_free_slot_and_nest_only_so_deep(launch, project):
    gateway = launch(config=project("calls_api", "chat"), max_runs_per_process=1, max_child_depth=2)
    thread, chat = User(gateway).thread("calls_api"), ["POST", "/runs/wait", run_of("chat", said("hi"))]
    (_, first), (_, middle), (_, deep) = answers(thread, chat, waiting_for(chat), waiting_for(waiting_for(chat)))
    assert texts(first) == texts(middle["answers"][0][1]) == ["hi", "hi"]
    ((status, refusal),) = deep["answers"][0][1]["answers"]
    assert (status, refusal["detail"]) == (422, "Runs that wait for each other nest at most 2 deep.")


def test_the_runs_that_it_starts_count_against_quotas(gateway):
    thread = User(gateway, tenant="concurrent").thread("calls_api")
    ((_, middle),) = answers(thread, waiting_for(waiting_for()))
    assert [(status, body["code"]) for status, body in middle["answers"]] == [(429, "quota_exceeded")]


def test_a_stream_arrives_while_its_run_goes_on(alice, effects, tag):
    thread = alice.thread("streams_from_api")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "token", times=10)
    assert "__error__" not in thread.join(run_id)
    assert len(effects.of(tag)) >= 20


def test_a_sync_node_can_use_it_on_a_loop_of_its_own(alice):
    assert alice.thread("calls_api_in_own_loop").wait({})["answers"] == alice.name


@pytest.mark.parametrize("how", ["ended", "fenced off"])
def test_it_stops_with_its_run(gateway, alice, effects, tag, how):
    thread = alice.thread("leaves_client_behind")
    with effects.holding(f"{tag}-node"):
        with effects.holding(tag):
            run_id = thread.start({"tag": tag})
            effects.reach(tag, "left")
            if how == "ended":
                effects.release(f"{tag}-node")
                thread.join(run_id)
            else:
                sql(
                    gateway.database_url, "UPDATE threads SET fence = nextval('fences') WHERE thread_id = %s", thread.id
                )
        effects.reach(tag, "RuntimeError")
        ok(alice.delete(thread.path), 204)
    assert "served" not in effects.of(tag)[:2]


@pytest.mark.parametrize("whose", ["own", "shared"])
def test_what_it_is_writing_does_not_outlive_its_users_erasure(gateway, replica, alice, bob, effects, tag, whose):
    thread = (alice if whose == "own" else bob).thread("writes_through_api")
    if whose == "shared":
        thread.share(alice, "run")
    run_id = thread.by(alice).start({"tag": tag})
    effects.reach(tag, "written", 50)
    ok(User(replica, permissions=[ADMIN]).delete(f"/admin/users/{alice.name}"))
    # Requests wait in the order of their arrival, so this one is answered after those of the graph.
    eventually(
        lambda: gateway.logs(run_id=run_id, event="run_finished") or gateway.logs(run_id=run_id, event="lease_lost")
    )
    ok(alice.post("/threads/search", json={}))
    assert tables_holding(gateway.database_url, tag).isdisjoint({"store", "assistant_versions", "runs"})
    assert sql(gateway.database_url, "SELECT 1 FROM threads WHERE user_id = %s", alice.name) == []
    assert gateway.logs(user_id=alice.name, status=500) == []


def test_it_is_refused_outside_a_run_and_the_sdk_keeps_no_transport():
    """If the SDK makes its transport in another way, this fails, and graphs would get a TypeError."""
    script = """
import asyncio, gc, weakref
from langgraph_sdk import get_client
from threadgate.langgraph_adapter.sdk_client import serve_clients_in_process
serve_clients_in_process()
transport = weakref.ref(get_client().http.client._transport)
gc.collect()
assert transport() is None
asyncio.run(get_client().threads.search())
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "RuntimeError: get_client() with no URL acts as the user of a run" in error
