"""Replicas with two state_versions of one graph share a database, as they do during a rolling deploy."""

import json

import pytest

from tests.helpers import User, eventually, ok, refused, sql

GRAPH = """
from typing import TypedDict
from effects import line
from langgraph.graph import StateGraph
from langgraph.types import Send, interrupt
from threadgate.graph import child_thread

class State(TypedDict):
    {field}: int
    ask: bool

def add(state):
    if state.get("ask"):
        interrupt("go on?")
    return {{"{field}": state["{field}"] + 1}}

graph = line(State, add)

def to_cents(values):
    return values | {{"total": 100 * values["total"]}}

class Parent(TypedDict):
    result: int

async def delegate(state):
    return {{"result": (await child_thread("count", "only", {{"{field}": 10}})).get("{field}")}}

parent = line(Parent, delegate)

def factory():
    return graph

class Own(TypedDict):
    amount: int

def keep(state: Own):
    interrupt("keep?")
    return {{"{field}": state["amount"]}}

def sending(node, key):
    def send(state):
        return [Send(node.__name__, {{key: 5, "ask": True}})]
    builder = StateGraph(State).add_node(node).add_node("first", lambda state: None).add_edge("__start__", "first")
    return builder.add_conditional_edges("first", send).compile()

sends, sends_own = sending(add, "{field}"), sending(keep, "amount")
"""
MIGRATION = """
[graphs.count]
state_version = 2
migrations.2.rename = { amount = "total" }

[graphs.cents]
state_version = 2
migrations.2.rename = { amount = "total" }
migrations.2.function = "./graph.py:to_cents"
""" + "".join(
    f'[graphs.{name}]\nstate_version = 2\nmigrations.2.rename = {{ amount = "total" }}\n'
    for name in ("factory", "sends", "sends_own")
)


@pytest.fixture
def replicas(launch, project, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def start(field, policy):
        files = {"graph.py": GRAPH.format(field=field), "threadgate.toml": policy}
        graphs = {"count": "./graph.py:graph", "cents": "./graph.py:graph", "parent": "./graph.py:parent"}
        graphs |= {name: f"./graph.py:{name}" for name in ("factory", "sends", "sends_own")}
        return launch(config=project("chat", graphs=graphs, files=files))

    return start("amount", ""), start("total", MIGRATION)


def test_each_run_goes_to_a_replica_that_can_run_it(replicas):
    old, new = replicas
    at_old = User(old)
    at_new = at_old.but(new)
    migrated = [at_old.thread("count") for _ in range(10)]
    for thread in migrated:
        assert thread.wait({"amount": 0}) == {"amount": 1}
    # Accepted before its thread is migrated.
    queued = [(thread, thread.start({}, after_seconds=600)) for thread in migrated]
    for thread in migrated:
        assert thread.by(at_new).wait({}) == {"total": 2}
    # On new threads, with input that only the new graph understands.
    fresh = [at_new.thread("count") for _ in range(10)]
    queued += [(thread, thread.start({"total": 2}, after_seconds=600)) for thread in fresh]
    sql(old.database_url, "UPDATE runs SET start_at = now() WHERE status = 'pending'")
    assert [thread.by(at_new).join(run_id) for thread, run_id in queued] == [{"total": 3}] * 20

    thread = migrated[0]
    assert thread.wait({}) == {"total": 4}
    assert thread.stream({"total": 10}, stream_mode="values")[-1].data == {"total": 11}
    assert "__interrupt__" in thread.wait({"ask": True})
    assert ok(thread.resume(True))["total"] == 12
    edit = thread.edit({"ask": False})
    refused(edit, 503, "unavailable")
    assert edit.headers["retry-after"]
    reader = User(old)
    thread.share(reader, "read")
    refused(thread.by(reader).send(), 403)

    other = migrated[1]
    other.wait({"messages": []}, assistant_id="chat")
    assert other.wait({})["total"] == 4


def test_after_a_rollback_a_queued_run_waits_a_while_and_is_then_refused(replicas):
    old, new = replicas
    user, url = User(old), old.database_url
    thread = user.thread("count")
    thread.by(user.but(new)).wait({"total": 0})
    run_id = thread.start({}, after_seconds=600)
    fresh = user.thread("count")
    with_new_name = fresh.start({"total": 1}, after_seconds=600)
    new.stop()
    refused(thread.send({}), 409, "schema_drift")

    sql(url, "UPDATE runs SET start_at = now() WHERE run_id = %s", run_id)
    eventually(lambda: sql(url, "SELECT 1 FROM runs WHERE run_id = %s AND state_version = 2", run_id))
    assert user.thread("count").wait({"amount": 0}, after_seconds=0.01) == {"amount": 1}
    assert thread.run(run_id)["status"] == "pending"
    sql(url, "UPDATE runs SET start_at = now() - interval '1 hour', updated_at = now() - interval '1 hour'")
    assert thread.join(run_id)["__error__"]["code"] == "schema_drift"
    assert fresh.join(with_new_name)["__error__"]["code"] == "schema_drift"


def test_input_that_was_written_before_a_rename_is_not_dropped(replicas):
    old, new = replicas
    user = User(old)
    threads = [user.thread("count"), user.thread("cents")]
    for thread in threads:
        thread.wait({"amount": 0})
    run_ids = [thread.start({"amount": 50}, after_seconds=600) for thread in threads]
    old.stop()
    count, cents = (thread.by(user.but(new)) for thread in threads)
    sql(new.database_url, "UPDATE runs SET start_at = now() WHERE status = 'pending'")
    assert count.join(run_ids[0]) == {"total": 51}
    assert cents.join(run_ids[1])["__error__"]["code"] == "schema_drift"

    assert count.wait({"amount": 7}) == {"total": 8}
    assert count.wait(command={"update": {"amount": 20}, "goto": "add"}) == {"total": 21}
    assert count.wait(command={"update": [["amount", 30]], "goto": "add"}) == {"total": 31}
    assert count.wait(command={"goto": [{"node": "add", "input": {"amount": 40}}]}) == {"total": 41}
    assert cents.wait({"amount": 1, "total": 100}) == {"total": 101}


def test_an_edit_that_uses_a_name_from_before_a_rename_is_not_dropped(replicas):
    old, new = replicas
    user = User(old)
    threads = [user.thread("count"), user.thread("cents")]
    for thread in threads:
        thread.wait({"amount": 0})
    count, cents = (thread.by(user.but(new)) for thread in threads)
    ok(count.edit({"amount": 7}))
    assert count.state()["values"] == count.get()["values"] == {"total": 7}
    ok(count.edit({"amount": 8}, as_node="__start__"))
    assert count.wait() == {"total": 9}
    assert "Send total" in refused(cents.edit({"amount": 7}), 409, "schema_drift")
    assert cents.state()["values"] == {"total": 100}

    for update in ({"values": {"amount": 4}}, {"command": {"update": {"amount": 4}}}):
        supersteps = [{"updates": [update | {"as_node": "add"}]}]
        created = count.user.thread("count", metadata={"graph_id": "count"}, supersteps=supersteps)
        assert created.state()["values"] == {"total": 4}


def test_an_old_replica_never_passes_on_a_migrated_state_with_fields_missing(replicas):
    old, new = replicas
    user = User(old)
    thread = user.thread("count")
    thread.by(user.but(new)).wait({"total": 1})
    assert thread.state()["values"] == thread.history()[0]["values"] == {"total": 2}
    lines = [json.loads(line) for line in user.get(f"{thread.path}/export").iter_lines()]
    assert next(line["values"] for line in lines if line["type"] == "state") == {"total": 2}

    parent = user.thread("parent")
    assert parent.by(user.but(new)).wait({}) == {"result": 11}
    assert parent.wait({}) == {"result": 11}
    assert len(old.logs(event="run_started", thread_id=parent.id)) == 1


def test_a_new_name_is_not_dropped_by_an_old_replica(replicas):
    user = User(replicas[0])
    for graph in ("count", "factory"):
        thread = user.thread(graph)
        thread.wait({"amount": 0})
        refused(thread.edit({"total": 7}), 503)
        assert thread.wait({"total": 50}) == {"total": 51}
    steered = user.thread("count")
    steered.wait({"amount": 0})
    assert steered.wait(command={"update": {"total": 20}, "goto": "add"}) == {"total": 21}
    steered = user.thread("count")
    steered.wait({"amount": 0})
    assert steered.wait(command={"goto": [{"node": "add", "input": {"total": 40}}]}) == {"total": 41}
    supersteps = [{"updates": [{"values": {"total": 4}, "as_node": "add"}]}]
    refused(user.post("/threads", json={"metadata": {"graph_id": "count"}, "supersteps": supersteps}), 503)
    assert ok(user.post("/threads/count", json={})) == 4


def test_work_that_waits_or_is_replayed_gets_the_new_name(replicas):
    old, new = replicas
    user = User(old)
    threads = [user.thread(graph) for graph in ("sends", "sends_own", "count")]
    for thread in threads:
        thread.wait({"amount": 1})
    sends, sends_own, count = (thread.by(user.but(new)) for thread in threads)
    assert ok(sends.resume(True)) == {"total": 6}
    assert ok(sends_own.resume(True)) == {"total": 5}
    _, before_add, before_input = (state["checkpoint_id"] for state in count.history())
    for checkpoint_id in (before_add, before_input) * 2:
        assert count.wait(checkpoint_id=checkpoint_id) == {"total": 2}
    ok(count.edit({"total": 10}, checkpoint_id=before_add))
    assert count.wait() == {"total": 11}
