"""Replicas with two state_versions of one graph share a database, as they do during a rolling deploy."""

import pytest

from tests.helpers import User, eventually, ok, refused, sql

GRAPH = """
from typing import TypedDict
from effects import line
from langgraph.types import interrupt

class State(TypedDict):
    {field}: int
    ask: bool

def add(state):
    if state.get("ask"):
        interrupt("go on?")
    return {{"{field}": state["{field}"] + 1}}

graph = line(State, add)
"""
MIGRATION = '[graphs.count]\nstate_version = 2\nmigrations.2.rename = { amount = "total" }'


@pytest.fixture
def replicas(launch, project, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def start(field, policy):
        files = {"graph.py": GRAPH.format(field=field), "threadgate.toml": policy}
        return launch(config=project("chat", graphs={"count": "./graph.py:graph"}, files=files))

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
    new.stop()
    refused(thread.send({}), 409, "schema_drift")

    sql(url, "UPDATE runs SET start_at = now() WHERE run_id = %s", run_id)
    eventually(lambda: sql(url, "SELECT 1 FROM runs WHERE run_id = %s AND state_version = 2", run_id))
    assert user.thread("count").wait({"amount": 0}, after_seconds=0.01) == {"amount": 1}
    assert thread.run(run_id)["status"] == "pending"
    sql(url, "UPDATE runs SET start_at = now() - interval '1 hour', updated_at = now() - interval '1 hour'")
    assert thread.join(run_id)["__error__"]["code"] == "schema_drift"
