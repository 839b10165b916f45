"""SIGTERM, and replicas that differ."""

import signal
from concurrent.futures import ThreadPoolExecutor

from langgraph_sdk import get_sync_client

from tests.faults.support import Wire, follow, whole_log
from tests.helpers import User, assert_one_chain, eventually, ok, unique


def test_runs_move_at_a_step_boundary_and_repeat_nothing(launch, jobs, effects):
    # With so long a lease, only a hand-over can move a run within the test's time.
    leaving, staying = launch(2, config=jobs, lease_seconds=600)
    alice = User(leaving)
    cases = [
        (alice.thread(graph), unique(), durability)
        for graph, durability in [("steps", "sync"), ("steps", "exit"), ("nested_steps", "sync"), ("fan_out", "async")]
    ]
    runs = []
    for thread, tag, durability in cases:
        effects.hold(tag)
        runs.append(thread.start({"tag": tag}, durability=durability, stream_mode=["updates", "values"]))
        effects.reach(tag, "second")
    streamed, streamed_tag = alice.thread("steps"), unique()
    waited, waited_tag = alice.thread("steps"), unique()
    effects.hold(streamed_tag)
    effects.hold(waited_tag)
    with (
        ThreadPoolExecutor() as pool,
        streamed.streaming({"tag": streamed_tag}, stream_mode=["updates", "values"], on_disconnect="cancel") as events,
    ):
        waiting = pool.submit(waited.wait, {"tag": waited_tag})
        effects.reach(streamed_tag, "second")
        effects.reach(waited_tag, "second")
        leaving.process.send_signal(signal.SIGTERM)
        eventually(lambda: leaving.logs(event="draining"))
        for tag in (streamed_tag, waited_tag, *(tag for _, tag, _ in cases)):
            effects.release(tag)
        seen = list(events)
        assert waiting.result()["log"] == whole_log(waited_tag)
    assert leaving.process.wait(30) == 0

    there = alice.but(staying)
    for (thread, tag, _), run_id in zip(cases, runs, strict=True):
        assert thread.by(there).join(run_id)["log"] == whole_log(tag)
        assert sorted(effects.with_pids(tag)) == [
            ("first", leaving.process.pid),
            ("second", leaving.process.pid),
            ("third", staying.process.pid),
        ]
        assert_one_chain(thread.by(there).history())
    follow([streamed.by(there)], seen[0].data["run_id"], seen)
    undisturbed = there.thread("steps").stream({"tag": streamed_tag}, stream_mode=["updates", "values"])
    assert seen[1:] == undisturbed[1:]


def test_a_hand_over_needs_no_new_approval_and_a_slow_node_moves_after_the_grace(launch, project, effects, tag):
    config = project("steps", "pay_then_tell", "pays_in_unsaved_subgraph")
    leaving, staying = launch(2, config=config, lease_seconds=600, shutdown_grace_seconds=2)
    alice, slow_tag = User(leaving), unique()
    paying, slow = alice.thread("pay_then_tell"), alice.thread("steps")
    paying.wait({"tag": tag})
    effects.hold(tag)
    effects.hold(slow_tag)
    # LangGraph 1.2 would stop this subgraph in the middle, and the next replica would pay again.
    unsaved, unsaved_tag = alice.thread("pays_in_unsaved_subgraph"), unique()
    unsaved.wait({"tag": unsaved_tag})
    effects.hold(unsaved_tag)
    unsaved_run = ok(alice.decide(unsaved.pending()[0]))["run_id"]
    effects.reach(unsaved_tag, "pay")
    payment, slow_run = ok(alice.decide(paying.pending()[0]))["run_id"], slow.start({"tag": slow_tag})
    effects.reach(tag, "pay")
    effects.reach(slow_tag, "second")
    leaving.process.send_signal(signal.SIGTERM)
    eventually(lambda: leaving.logs(event="draining"))
    effects.release(tag)
    effects.release(unsaved_tag)

    unsaved.by(alice.but(staying)).join(unsaved_run)
    assert effects.of(unsaved_tag) == ["pay", "tell"]
    assert paying.by(alice.but(staying)).join(payment)["log"] == ["paid:100", "told"]
    assert effects.with_pids(tag) == [("pay", leaving.process.pid), ("tell", staying.process.pid)]
    effects.reach(slow_tag, "second", times=2)
    effects.release(slow_tag)
    assert slow.by(alice.but(staying)).join(slow_run)["log"] == whole_log(slow_tag)
    assert leaving.process.wait(30) == 0


def test_the_sdks_stream_carries_on_through_a_deploy(launch, jobs, effects, tag):
    old, new = launch(2, config=jobs)
    effects.hold(tag)

    def deploy():
        effects.reach(tag, "second")
        balancer.target = new.port
        old.process.send_signal(signal.SIGTERM)
        eventually(lambda: old.logs(event="draining"))
        effects.release(tag)

    with Wire(old.port) as balancer, ThreadPoolExecutor() as pool:
        client = get_sync_client(url=f"http://127.0.0.1:{balancer.port}", api_key=None, headers=old.headers(unique()))
        pool.submit(deploy)
        thread_id = client.threads.create()["thread_id"]
        parts = list(client.runs.stream(thread_id, "steps", input={"tag": tag}, stream_mode="updates"))
    assert [list(part.data) for part in parts[1:]] == [["first"], ["second"], ["third"]]
    assert effects.with_pids(tag)[-1] == ("third", new.process.pid)


def test_a_replica_takes_only_runs_of_graphs_that_it_has(launch, project, jobs, effects, tag):
    able = launch(config=jobs, lease_seconds=1)
    (jobs.parent / "threadgate.toml").rename(jobs.parent / "set-aside")
    unable = launch(config=project("firehose"), lease_seconds=1)
    alice = User(able)
    thread = alice.thread("steps")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "second")
        able.kill()
    elsewhere = thread.by(alice.but(unable))
    eventually(lambda: elsewhere.run(run_id)["status"] == "pending")
    assert alice.but(unable).thread("firehose").start({"count": 1}, after_seconds=0.1)
    eventually(lambda: unable.logs(event="run_finished"))
    assert elsewhere.run(run_id)["status"] == "pending"

    launch(config=project("steps"))
    assert elsewhere.join(run_id)["log"] == whole_log(tag)


def test_an_api_only_replica_streams_what_a_worker_executes(launch, jobs, effects, tag):
    api, worker = launch(config=jobs, max_runs_per_process=0), launch(config=jobs)
    events = User(api).thread("steps").stream({"tag": tag})
    assert events[-1].data["log"] == whole_log(tag)
    assert {pid for _, pid in effects.with_pids(tag)} == {worker.process.pid}
