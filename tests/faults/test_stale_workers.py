"""A replica is frozen, cut off or blocked, and comes back."""

import time

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.faults.support import Wire, frozen, rows_of, whole_log
from tests.helpers import User, assert_one_chain, eventually, sql, unique
from threadgate.db.functions import VERSION


def test_a_frozen_replica_that_wakes_adds_no_row_and_starts_no_node(launch, jobs, effects):
    stale, survivor = launch(2, config=jobs, lease_seconds=1)
    url, alice, tag = stale.database_url, User(stale), unique()
    thread = alice.thread("steps")
    effects.hold(tag)
    # A node that blocks the loop goes on before anything can tell it of the takeover.
    run_id = thread.start({"tag": tag, "how": "block"}, stream_mode="updates")
    effects.reach(tag, "second")
    with frozen(stale):
        effects.reach(tag, "second", times=2)
        effects.release(tag)
        elsewhere = thread.by(alice.but(survivor))
        assert elsewhere.join(run_id)["log"] == whole_log(tag)
        before = rows_of(url, thread.id)
    eventually(lambda: stale.logs(event="lease_lost"))

    assert [what for what, pid in effects.with_pids(tag) if pid == stale.process.pid] == ["first", "second"]
    assert thread.by(alice).state() == elsewhere.state()
    assert rows_of(url, thread.id) == before


@pytest.mark.parametrize("fence", ["in place", "taken out"])
def test_a_write_that_was_already_on_its_way_is_refused_by_the_fence(launch, jobs, effects, tag, own_postgres, fence):
    """With the fence taken out the same steps fork the thread, which shows that this test can fail."""
    url = own_postgres.url()
    with Wire(int(conninfo_to_dict(url)["port"])) as wire:
        survivor = launch(config=jobs, url=url, lease_seconds=1)
        stale = launch(config=jobs, url=make_conninfo(url, port=wire.port), lease_seconds=1)
        if fence == "taken out":
            (function,) = sql(url, f"SELECT pg_get_functiondef('commit_changes_{VERSION}'::regproc) AS text")
            sql(url, function["text"].replace("FOUND AND thread.fence = (item ->> 'fence')::bigint", "FOUND"))
        alice = User(stale)
        thread = alice.thread("steps")
        effects.hold(tag)
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "second")
        with wire.stalled():
            effects.release(tag)  # the node ends, and its commit waits in the network
            elsewhere = thread.by(alice.but(survivor))
            assert elsewhere.join(run_id)["log"] == whole_log(tag)
            before = rows_of(url, thread.id)
        eventually(lambda: stale.logs(event="lease_lost"))
        eventually(
            lambda: (
                not sql(
                    url, "SELECT 1 FROM pg_stat_activity WHERE query ~ '^SELECT . FROM commit' AND state = 'active'"
                )
            )
        )

        if fence == "taken out":
            assert rows_of(url, thread.id) != before
            with pytest.raises(AssertionError):
                assert_one_chain(elsewhere.history())
        else:
            assert rows_of(url, thread.id) == before
            assert_one_chain(elsewhere.history())
            assert [what for what, pid in effects.with_pids(tag) if pid == stale.process.pid] == ["first", "second"]
            assert thread.wait({"tag": tag})["log"] == whole_log(tag) * 2


def test_a_node_that_outlasts_many_leases_is_entered_once_even_if_it_blocks_the_loop(launch, jobs, effects):
    blocked, _ = launch(2, config=jobs, lease_seconds=1)
    alice, runs = User(blocked), []
    for how in ("wait", "block"):
        thread, tag = alice.thread("steps"), unique()
        effects.hold(tag)
        runs.append((thread, tag, thread.start({"tag": tag, "how": how})))
        effects.reach(tag, "second")
    time.sleep(5)
    for _, tag, _ in runs:
        effects.release(tag)
    for thread, tag, run_id in runs:
        assert thread.join(run_id)["log"] == whole_log(tag)
        assert effects.of(tag) == ["first", "second", "third"]
