"""Every task starts through the door, also after a crash and during an outage."""

import time
from collections import Counter

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.faults.support import Wire
from tests.helpers import PROJECT, User, eventually, said


@pytest.fixture
def gates(project):
    return project(graphs={name: f"{PROJECT}/gates.py:{name}" for name in ("many_tasks", "hidden_breakpoint")})


def test_a_crash_repeats_only_the_task_in_flight(launch, gates, effects, tag):
    gateway = launch(config=gates, lease_seconds=1)
    thread = User(gateway).thread("many_tasks")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "task-80")
        gateway.kill()
    gateway.start()
    thread.join(run_id)
    assert Counter(effects.of(tag)) == {f"task-{number}": 1 + (number == 80) for number in range(100)}


def test_a_replica_that_is_cut_off_starts_no_more_tasks(launch, gates, effects, tag, own_postgres):
    url = own_postgres.url()
    with Wire(int(conninfo_to_dict(url)["port"])) as wire:
        thread = User(launch(config=gates, url=make_conninfo(url, port=wire.port))).thread("many_tasks")
        run_id = thread.start({"tag": tag, "count": 60, "pause": 0.02})
        effects.reach(tag, "task-3")
        with wire.stalled():
            begun = len(effects.of(tag))
            time.sleep(1)
            assert len(effects.of(tag)) <= begun + 1
        thread.join(run_id)
    assert len(effects.of(tag)) == 60


def test_a_breakpoint_in_a_tools_subgraph_is_found_after_a_crash(launch, gates, effects, tag):
    gateway = launch(config=gates, lease_seconds=1)
    thread = User(gateway).thread("hidden_breakpoint")
    with effects.holding(f"{tag}-left"):
        run_id = thread.start(said(tag))
        effects.reach(tag, "left")
        gateway.kill()
    gateway.start()
    thread.join(run_id)
    (approval,) = eventually(thread.pending)
    assert (approval["kind"], approval["node"], effects.of(tag).count("pay")) == ("breakpoint", "pay", 0)
    assert thread.wait()["messages"][-1]["content"] == "paid:100"
