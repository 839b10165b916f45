"""Strategies, cancels, limits, retries and overload."""

import asyncio
import json
import time
import uuid

import pytest

from tests.helpers import User, assert_one_chain, at_once, eventually, ok, refused, said, tables_holding, texts, unique


def whole(tag):
    return [f"{node}:{tag}" for node in ("first", "second", "third")]


@pytest.mark.parametrize(
    ("strategy", "kept", "earlier_status"),
    [("enqueue", 3, "success"), ("interrupt", 1, "interrupted"), ("rollback", 0, None)],
)
def test_strategies_through_another_replica(alice, replica, effects, tag, strategy, kept, earlier_status):
    thread = alice.thread("steps")
    thread.wait({"tag": "before"})
    elsewhere = thread.by(alice.but(replica))
    with effects.holding(tag):
        earlier = thread.start({"tag": tag})
        effects.reach(tag, "second")
        refused(elsewhere.send({"tag": "refused"}, multitask_strategy="reject"), 409, "thread_busy")
        refused(elsewhere.edit({}), 409, "thread_busy")
        assert thread.get()["status"] == "busy"
        later = elsewhere.start({"tag": "later"}, multitask_strategy=strategy)
        if strategy != "enqueue":
            elsewhere.join(later)
    assert elsewhere.join(later)["log"] == whole("before") + whole(tag)[:kept] + whole("later")
    assert {run["run_id"]: run["status"] for run in thread.runs()}.get(earlier) == earlier_status
    assert_one_chain(thread.history())
    if strategy == "rollback":
        assert tables_holding(alice.gateway.database_url, tag) == set()


@pytest.mark.parametrize("how", ["wait", "stubborn"])
def test_cancel_from_another_replica_then_continue(alice, replica, effects, tag, how):
    thread = alice.thread("steps")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag, "how": how})
        effects.reach(tag, "second")
        assert thread.by(alice.but(replica)).cancel(run_id) == {}
        assert (thread.run(run_id)["status"], thread.get()["status"]) == ("interrupted", "interrupted")
        assert thread.state()["next"] == ["second"]
    refused(alice.post(f"{thread.path}/runs/{run_id}/cancel"), 404)
    assert thread.wait()["log"] == whole(tag)
    assert effects.of(tag) == ["first", "second", "second", "third"]
    assert_one_chain(thread.history())


def test_rolling_back_the_first_run_leaves_an_empty_thread(alice, effects, tag):
    thread = alice.thread("nested_steps")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "second")
        thread.cancel(run_id, "rollback")
    assert (thread.get()["status"], thread.get()["values"], thread.history(), thread.runs()) == ("idle", None, [], [])


def test_a_cancelled_reply_can_still_be_fetched(alice, effects, tag):
    thread = alice.thread("tokens")
    with effects.holding(tag), thread.streaming(said(tag), stream_mode="messages-tuple") as events:
        seen = [next(events) for _ in range(11)]
        thread.cancel(seen[0].data["run_id"])
        assert list(events) == []
    assert texts(thread.state()["values"]) == [tag]
    assert thread.replay(seen[0].data["run_id"]) == seen


def test_open_tool_calls_are_closed_after_a_cancel(alice, effects, tag):
    thread = alice.thread("agent")
    with effects.holding(tag):
        run_id = thread.start(said(f"send quick-{tag} {tag}"))
        eventually(lambda: len(thread.state()["values"].get("messages", ())) == 3)
        thread.cancel(run_id)
    _, _, finished, cancelled, _, answer = texts(thread.wait(said("never mind")))
    assert (finished, "cancelled" in cancelled, answer) == (f"sent\x00quick-{tag}", True, "I heard never mind")


def test_bulk_cancel_and_delayed_runs(alice, effects, tag):
    one, other = alice.thread("steps"), alice.thread("steps")
    with effects.holding(tag):
        delayed = one.start({"tag": "never"}, after_seconds=600)
        running, waiting, elsewhere = one.start({"tag": tag}), one.start({"tag": tag}), other.start({"tag": tag})
        effects.reach(tag, "second", 2)
        ok(alice.post("/runs/cancel", json={"thread_id": one.id, "run_ids": [waiting]}), 204)
        assert [one.run(run_id)["status"] for run_id in (delayed, running, waiting)] == [
            "pending",
            "running",
            "interrupted",
        ]
        ok(alice.post("/runs/cancel", json={"status": "all"}), 204)
        eventually(lambda: {run["status"] for run in one.runs()} == {other.run(elsewhere)["status"]} == {"interrupted"})
    started = time.monotonic()
    one.wait({"tag": "soon"}, after_seconds=1)
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize(("action", "left"), [("interrupt", ["interrupted"]), ("rollback", [])])
def test_a_bulk_cancel_can_wait(alice, replica, effects, tag, action, left):
    threads = alice.thread("steps"), alice.thread("steps")
    with effects.holding(tag):
        for thread in threads:
            thread.start({"tag": tag})
        effects.reach(tag, "second", 2)
        ok(alice.but(replica).post("/runs/cancel", params={"wait": 1, "action": action}, json={"status": "all"}), 204)
        assert [[run["status"] for run in thread.runs()] for thread in threads] == [left, left]


def test_a_thread_that_is_deleted_during_a_node_does_not_come_back(gateway, alice, replica, effects, tag):
    thread = alice.thread("nested_steps")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "second")
        ok(alice.but(replica).delete(thread.path), 204)
        successor = User(gateway).thread(thread_id=thread.id)
        successor.wait(said("mine now"))
    eventually(lambda: gateway.logs(event="lease_lost", run_id=run_id))
    assert (effects.of(tag), tables_holding(gateway.database_url, tag)) == (["first", "second"], set())


def test_limits_that_a_client_cannot_raise(launch, effects, tag):
    user = User(launch(max_steps=20, max_run_seconds=1.5, max_waiting_runs_per_thread=2, max_waiting_runs_per_tenant=3))
    for asked, limit in ((10**6, 20), (5, 5)):
        thread = user.thread("forever")
        assert f"{limit} steps" in thread.wait({}, config={"recursion_limit": asked})["__error__"]["message"]
        assert thread.state()["values"]["count"] <= limit
    thread = user.thread("steps")
    with effects.holding(tag):
        assert thread.wait({"tag": tag})["__error__"]["code"] == "time_limit"
    assert thread.runs()[0]["status"] == "timeout"

    for queue, room in ((thread, 2), (user.thread("steps"), 1)):
        for _ in range(room):
            queue.start({}, after_seconds=600)
        full = queue.send({}, after_seconds=600)
        refused(full, 429, "queue_full")
        assert full.headers["retry-after"]


def test_tenants_take_fair_turns(launch, effects, tag):
    gateway = launch(max_runs_per_process=2)
    flooder, quiet = User(gateway, tenant="flood"), User(gateway, tenant="quiet")
    with effects.holding(tag):
        for _ in range(40):
            flooder.thread("steps").start({"tag": tag, "pause": 0.05})
        thread = quiet.thread()
        run_id = thread.start(said("hi"))
        effects.reach(tag, "second", 2)
        assert (effects.of(tag).count("first"), thread.run(run_id)["status"]) == (2, "pending")
    effects.reach(tag, "third", 40)
    assert [line["tenant_id"] for line in gateway.logs(event="run_started")].index("quiet") <= 3


@pytest.mark.slow
async def test_a_thousand_runs_wait_at_once_on_a_small_pool(launch, effects, tag):
    gateway = launch(database_pool_size=5)
    body = {"assistant_id": "steps", "input": {"tag": tag, "pause": 600}}
    streams = []
    for _ in range(1000):  # raw connections: httpx's pool would take longer than the server
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        text = json.dumps(body)
        head = f"POST /runs/stream HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {gateway.token()}\r\n"
        writer.write(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
        streams.append((reader, writer))
    for reader, _ in streams:
        await reader.readuntil(b"first:")
    effects.reach(tag, "second", 1000)
    assert texts(User(gateway).thread().wait(said("still here"))) == ["still here"] * 2
    for _, writer in streams:
        writer.close()


def test_an_idempotency_key_makes_one_run(alice, bob, replica, effects, tag):
    thread, key = alice.thread("steps"), {"Idempotency-Key": unique()}
    doors = [thread, thread.by(alice.but(replica))] * 4
    results = at_once(lambda door=door: door.wait({"tag": tag}, headers=key) for door in doors)
    assert [result["log"] for result in results] == [whole(tag)] * 8
    refused(thread.send({"tag": "other"}, headers=key), 409, "idempotency_conflict")
    assert len(thread.runs()) == 1
    thread.share(bob, "run")
    assert thread.by(bob).wait({"tag": tag}, headers=key)["log"] == whole(tag) * 2


def test_every_post_that_creates_something_takes_a_key(alice, effects, tag):
    def twice(path, body):
        key = {"Idempotency-Key": unique()}
        responses = at_once([lambda: alice.post(path, json=body, headers=key)] * 2)
        responses.append(alice.post(path, json=body, headers=key))
        assert 200 in {response.status_code for response in responses[:2]}
        return [response.text for response in responses if response.status_code != 409 or not path.endswith("/state")]

    def created(field, path, body):
        (only,) = {json.loads(text)[field] for text in twice(path, body)}
        return only

    created("thread_id", "/threads", {})
    created("thread_id", "/threads", {"thread_id": str(uuid.uuid4())})
    created("assistant_id", "/assistants", {"graph_id": "chat"})
    created("run_id", "/runs", {"assistant_id": "chat", "input": said("hi")})
    assert len(set(twice("/runs/stream", {"assistant_id": "chat", "input": said("hi")}))) == 1
    thread = alice.thread("payment")
    for way in ("resume", "decision"):
        thread.wait({"tag": tag})
        if way == "resume":
            thread.join(created("run_id", f"{thread.path}/runs", {"assistant_id": "payment", "command": {"resume": 1}}))
        else:
            path = f"/approvals/{thread.pending()[0]['approval_id']}/decision"
            thread.join(created("run_id", path, {"decision": "approve"}))
    created("checkpoint_id", f"{thread.path}/state", {"values": {"log": ["edited"]}})
    assert thread.state()["values"]["log"] == ["paid:100", "paid:100", "edited"]
