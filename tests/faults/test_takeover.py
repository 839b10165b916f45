"""A replica is killed."""

import time

import httpx
import pytest

from tests.faults.support import follow, whole_log
from tests.helpers import User, assert_one_chain, eventually, ok, sql, unique


def test_a_killed_replicas_runs_go_on_elsewhere_with_default_settings(launch, jobs, effects):
    doomed, survivor = launch(2, config=jobs)
    alice = User(doomed)
    cases = [(graph, unique(), alice.thread(graph)) for graph in ("steps", "nested_steps", "fan_out")]
    runs = {}
    for _, tag, thread in cases:
        effects.hold(tag)
        runs[tag] = thread.start({"tag": tag})
        effects.reach(tag, "second")
    queued = unique()
    behind = cases[0][2].start({"tag": queued})
    eventually(lambda: cases[2][2].state()["values"].get("log"))
    doomed.kill()

    for _, tag, thread in cases:
        effects.reach(tag, "second", times=2)
        effects.release(tag)
        assert thread.by(alice.but(survivor)).join(runs[tag])["log"] == whole_log(tag)
        assert sorted(effects.of(tag)) == ["first", "second", "second", "third"]
    thread = cases[0][2].by(alice.but(survivor))
    assert thread.join(behind)["log"] == whole_log(cases[0][1]) + whole_log(queued)
    assert_one_chain(thread.history())
    # By the database's clock: the lease, not how busy this machine is, is what the promise rests on.
    assert [row["lease"].total_seconds() for row in sql(survivor.database_url, "SELECT lease FROM workers")] == [5]


def test_a_lone_replica_picks_its_runs_up_after_a_restart(launch, jobs, effects):
    gateway = launch(config=jobs, lease_seconds=1)
    alice, tags = User(gateway), {durability: unique() for durability in ("sync", "async", "exit")}
    threads, runs = {}, {}
    for durability, tag in tags.items():
        effects.hold(tag)
        threads[tag] = alice.thread("steps")
        runs[tag] = threads[tag].start({"tag": tag, "log": ["input"]}, durability=durability)
        effects.reach(tag, "second")
    cancelled_tag, cancelled = unique(), alice.thread("steps")
    effects.hold(cancelled_tag)
    cancelled_run = cancelled.start({"tag": cancelled_tag})
    effects.reach(cancelled_tag, "second")
    gateway.kill()
    gateway.start()

    cancelled.cancel(cancelled_run)
    assert (cancelled.run(cancelled_run)["status"], cancelled.get()["status"]) == ("interrupted", "interrupted")
    for durability, tag in tags.items():
        effects.release(tag)
        assert threads[tag].join(runs[tag])["log"] == ["input", *whole_log(tag)]
        assert effects.of(tag).count("first") in {"sync": [1], "async": [1, 2], "exit": [2]}[durability]
    assert not sql(gateway.database_url, "SELECT 1 FROM runs WHERE status IN ('pending', 'running')")


def test_a_stream_goes_on_across_a_takeover_and_approved_work_does_not(launch, jobs, effects, tag):
    doomed, survivor = launch(2, config=jobs, lease_seconds=1)
    alice = User(doomed)
    payments = {}
    for graph in ("payment", "gated", "nested_gated", "repeatable"):
        thread, paying = alice.thread(graph), unique()
        thread.wait({"tag": paying})
        effects.hold(paying)
        payments[graph] = thread.by(alice.but(survivor)), paying, ok(alice.decide(thread.pending()[0]))["run_id"]
        effects.reach(paying, "pay")
    thread, seen = alice.thread("steps"), []
    effects.hold(tag)
    with (
        pytest.raises(httpx.TransportError),
        thread.streaming({"tag": tag}, stream_mode=["updates", "values"]) as events,
    ):
        for event in events:
            seen.append(event)
            if event.name == "values" and event.data["log"]:
                doomed.kill()

    effects.release(tag)
    elsewhere, run_id = thread.by(alice.but(survivor)), seen[0].data["run_id"]
    assert follow([elsewhere], run_id, seen) == elsewhere.replay(run_id)
    assert [list(event.data) for event in seen if event.name == "updates"] == [["first"], ["second"], ["third"]]
    assert [len(event.data["log"]) for event in seen if event.name == "values"] == [0, 1, 2, 3]
    assert [event.data["attempt"] for event in seen if event.name == "metadata"] == [1, 2]

    for graph, (thread, paying, run_id) in payments.items():
        effects.release(paying)
        result = thread.join(run_id)
        if graph != "repeatable":
            assert (result["__error__"]["code"], effects.of(paying)) == ("outcome_unknown", ["pay"])
            thread.wait()
            (again,) = thread.pending()
            assert (again["kind"], effects.of(paying)) == ("retry", ["pay"])
            result = thread.join(ok(thread.user.decide(again))["run_id"])
        assert (result["log"][-1], effects.of(paying)) == ("paid:100", ["pay", "pay"])


def test_a_run_that_kills_its_workers_fails_alone_after_three_tries(launch, jobs, effects, tag):
    gateway = launch(config=jobs, lease_seconds=1)
    alice = User(gateway)
    neighbours = [(alice.thread("steps"), unique()) for _ in range(3)]
    runs = [thread.start({"tag": name, "pause": 1.5}) for thread, name in neighbours]
    poisoned = alice.thread("steps")
    with effects.holding(tag):
        poison = poisoned.start({"tag": tag, "how": "kill"})

    deadline = time.monotonic() + 120
    while sql(gateway.database_url, "SELECT 1 FROM runs WHERE status IN ('pending', 'running')"):
        assert time.monotonic() < deadline
        if gateway.process.poll() is not None:
            gateway.start(wait=False)
        time.sleep(0.1)

    assert poisoned.run(poison)["error"]["code"] == "worker_crashed"
    assert effects.of(tag) == ["first", "second", "second", "second"]
    for (thread, name), run_id in zip(neighbours, runs, strict=True):
        assert thread.join(run_id)["log"] == whole_log(name)
    assert poisoned.wait({"tag": tag, "how": "fine"})["log"][-3:] == whole_log(tag)


def test_a_crash_between_a_checkpoint_and_its_pause_does_not_pass_the_gate(launch, jobs, effects):
    gateway = launch(config=jobs, lease_seconds=1)
    url, alice = gateway.database_url, User(gateway)
    # The commit that would record the pause hangs, and dies with the replica.
    sql(url, "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(60); END'")
    sql(url, "CREATE TRIGGER hang BEFORE INSERT ON approvals EXECUTE FUNCTION hang()")
    hanging = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    thread, tag = alice.thread("gated"), unique()
    run_id = thread.start({"tag": tag})
    eventually(lambda: sql(url, f"SELECT 1 {hanging}"))
    gateway.kill()
    sql(url, f"SELECT pg_terminate_backend(pid) {hanging}")
    sql(url, "DROP TRIGGER hang ON approvals")
    assert thread_stands_at_the_gate(url)
    gateway.start()

    assert thread.join(run_id)["log"] == ["prepared"]
    assert ([approval["kind"] for approval in thread.pending()], effects.of(tag)) == (["breakpoint"], [])


def thread_stands_at_the_gate(url):
    return sql(url, "SELECT 1 FROM checkpoints WHERE checkpoint -> 'channel_values' ? 'branch:to:pay'")
