"""The main job, through the official SDK."""

import asyncio
import uuid

import pytest
from langgraph_sdk import get_client, get_sync_client

from tests.helpers import User, assert_one_chain, at_once, ok, refused, said, tables_holding, texts, unique


def sdk(gateway, user, **claims):
    return get_client(url=gateway.url, headers=gateway.headers(user, **claims), api_key=None)


async def test_a_thread_remembers_and_another_does_not_even_after_a_kill(launch):
    gateway = launch()
    laptop = sdk(gateway, "alice", session="laptop")
    one, other = [(await laptop.threads.create())["thread_id"] for _ in range(2)]
    await laptop.runs.wait(one, "chat", input=said("I am Alice"))
    assert texts(await laptop.runs.wait(other, "chat", input=said("Who am I?")))[-1] == "Who am I?"

    gateway.kill()
    gateway.start()

    phone = sdk(gateway, "alice", session="phone")
    assert {thread["thread_id"] for thread in await phone.threads.search()} == {one, other}
    assert texts(await phone.runs.wait(one, "chat", input=said("Again?")))[-1] == "I am Alice | Again?"
    assert texts(await phone.runs.wait(other, "chat", input=said("Again?")))[-1] == "Who am I? | Again?"


@pytest.mark.parametrize("people", [["tabs"] * 2, [f"user-{number}" for number in range(50)]], ids=["tabs", "users"])
async def test_simultaneous_conversations_never_mix(gateway, people):
    async def converse(name):
        async with sdk(gateway, name) as client:
            thread_id, words = (await client.threads.create())["thread_id"], []
            for _ in range(3):
                words.append(unique(name))
                parts = [part async for part in client.runs.stream(thread_id, "chat", input=said(words[-1]))]
                assert texts(parts[-1].data)[-1] == " | ".join(words)
            assert texts((await client.threads.get_state(thread_id))["values"])[::2] == words

    await asyncio.gather(*map(converse, people))


def test_twenty_runs_on_one_thread_through_two_replicas_leave_one_chain(alice, replica):
    thread = alice.thread()
    doors = [thread, thread.by(alice.but(replica))]
    results = at_once(lambda n=n: doors[n % 2].wait(said(f"m{n}")) for n in range(20))

    assert [texts(result)[-2] for result in results] == [f"m{n}" for n in range(20)]
    assert sorted(texts(thread.state()["values"])[::2]) == sorted(f"m{n}" for n in range(20))
    history = thread.history()
    assert len(history) == 60
    assert_one_chain(history)
    assert {run["status"] for run in thread.runs()} == {"success"}
    assert thread.get()["status"] == "idle"


def test_the_sync_sdk_pauses_resumes_and_reads_history(gateway, effects, tag):
    client = get_sync_client(url=gateway.url, api_key=gateway.token(unique()))
    thread_id = client.threads.create()["thread_id"]
    paused = client.runs.wait(thread_id, "payment", input={"tag": tag})
    (interrupt,) = paused["__interrupt__"]
    assert interrupt.keys() == {"id", "value", "response_schema"}
    thread = client.threads.get(thread_id)
    assert thread["status"] == "interrupted"
    assert list(thread["interrupts"].values()) == [[interrupt]]

    run = client.runs.create(thread_id, "payment", command={"resume": "yes"})
    assert client.runs.join(thread_id, run["run_id"])["answer"] == "yes"
    assert effects.of(tag) == ["pay"]
    newest, *older = client.threads.get_history(thread_id)
    assert client.threads.get_history(thread_id, before=newest["checkpoint_id"]) == older
    assert client.threads.get_state(thread_id, checkpoint_id=older[0]["checkpoint_id"])["next"] == ["pay"]
    assert [run["status"] for run in client.runs.list(thread_id)] == ["success", "success"]


def test_a_task_has_one_thread_for_each_user_from_any_device(alice, bob):
    path = "/tasks/refund/2027%2F01%20%C3%BC"
    found = at_once(lambda n=n: ok(alice.but(session=f"device-{n}").put(path)) for n in range(8))
    assert len({thread["thread_id"] for thread in found}) == 1
    assert found[0]["metadata"] == {"business_type": "refund", "task_id": "2027/01 ü"}
    others = [bob.put(path), User(alice.gateway, alice.name, "globex").put(path), alice.put("/tasks/refund/2")]
    assert len({ok(response)["thread_id"] for response in others} | {found[0]["thread_id"]}) == 4


def test_thread_ids(alice, bob):
    chosen = uuid.uuid4()
    assert ok(alice.post("/threads", json={"thread_id": chosen.hex.upper()}))["thread_id"] == str(chosen)
    refused(alice.post("/threads", json={"thread_id": str(chosen)}), 409)
    again = {"thread_id": str(chosen), "if_exists": "do_nothing", "metadata": {"new": 1}}
    assert ok(alice.post("/threads", json=again))["metadata"] == {}
    refused(bob.post("/threads", json=again), 409, "thread_exists")
    run = {"assistant_id": "chat", "input": said("hi"), "if_not_exists": "create"}
    refused(bob.post(f"/threads/{chosen}/runs/wait", json=run), 404)
    assert texts(ok(bob.post(f"/threads/{uuid.uuid4()}/runs/wait", json=run))) == ["hi", "hi"]
    for response in (alice.post("/threads", json={"thread_id": "1"}), alice.post("/threads/1/runs/wait", json=run)):
        assert "/tasks" in refused(response, 422)


def test_search_count_and_patch(alice, bob):
    threads = [alice.thread(metadata={"n": n, "kind": "even" if n % 2 == 0 else "odd"}) for n in range(5)]
    bob.thread(metadata={"kind": "even"})
    threads[1].wait(said("hello\x00"))

    def found(**body):
        return [thread["metadata"]["n"] for thread in ok(alice.post("/threads/search", json=body))]

    assert found(metadata={"kind": "even"}, sort_by="created_at") == [4, 2, 0]
    assert found(sort_by="created_at", sort_order="asc", limit=2, offset=1) == [1, 2]
    assert found(sort_by="updated_at", limit=1) == found(metadata={"graph_id": "chat"}) == [1]
    assert found(values={"messages": [{"content": "hello\x00"}]}) == found(ids=[threads[1].id]) == [1]
    assert found(status="busy") == []
    assert ok(alice.post("/threads/count", json={"metadata": {"kind": "even"}})) == 3
    assert alice.post("/threads/search", json={"limit": 2}).headers["x-pagination-next"] == "2"
    assert "x-pagination-next" not in alice.post("/threads/search", json={"limit": 5}).headers
    body = {"ids": [threads[1].id], "select": ["status"], "extract": {"last": "values.messages[-1].type"}}
    assert ok(alice.post("/threads/search", json=body)) == [{"status": "idle", "extracted": {"last": "ai"}}]
    patched = ok(alice.patch(threads[0].path, json={"metadata": {"kind": None, "title": "T"}}))
    assert patched["metadata"] == {"n": 0, "kind": None, "title": "T"}
    ok(alice.patch(threads[0].path, json={"metadata": {}}, headers={"Prefer": "return=minimal"}), 204)


def test_editing_and_regenerating_a_turn(alice):
    thread = alice.thread()
    assert (thread.state()["values"], thread.state()["checkpoint"], thread.history()) == ({}, None, [])
    thread.wait(said("one"))
    after_one = thread.state()["checkpoint"]
    thread.wait(said("two"))
    before_reply = thread.history()[1]["checkpoint"]

    assert texts(thread.wait(checkpoint=before_reply)) == ["one", "one", "two", "one | two"]
    assert texts(thread.wait(said("TWO"), checkpoint=after_one)) == ["one", "one", "TWO", "one | TWO"]
    edited = ok(thread.edit(said("edited in")))["checkpoint"]
    assert thread.state()["checkpoint"] == edited
    assert texts(thread.get()["values"])[-1] == "edited in"
    for before in (edited["checkpoint_id"], edited, {"configurable": edited}):
        assert thread.history(before=before) == thread.history()[1:]
    refused(thread.send(said("x"), checkpoint_id=str(uuid.uuid4())), 404, "checkpoint_not_found")
    assert "nowhere" in refused(thread.edit({}, as_node="nowhere"), 400)
    refused(alice.thread().edit(said("x")), 400)
    ok(alice.thread(metadata={"graph_id": "chat"}).edit(said("x")))


def test_joining_an_earlier_run_gives_what_that_run_left(alice):
    thread = alice.thread()
    run_id = thread.start(said("one"))
    thread.wait(said("two"))
    assert texts(thread.join(run_id)) == ["one", "one"]


def test_stateless_runs_leave_nothing(alice, gateway, tag):
    response = alice.post("/runs/wait", json={"assistant_id": "chat", "input": said(tag)})
    assert texts(ok(response)) == [tag, tag]
    assert response.headers["content-location"].startswith("/runs/")
    assert tables_holding(gateway.database_url, tag) == set()

    run = ok(alice.post("/runs", json={"assistant_id": "chat", "input": said("later")}))
    assert texts(ok(alice.get(f"/threads/{run['thread_id']}/runs/{run['run_id']}/join"))) == ["later", "later"]
    assert "later" in alice.get(f"/runs/{run['run_id']}/stream", headers={"Last-Event-ID": "-1"}).text
    refused(alice.get(f"/threads/{run['thread_id']}"), 404)
    assert ok(alice.post("/threads/count", json={})) == 0
    ok(alice.post("/runs/wait", json={"assistant_id": "chat", "input": said("kept"), "on_completion": "keep"}))
    assert texts(ok(alice.post("/threads/search", json={}))[0]["values"]) == ["kept", "kept"]
