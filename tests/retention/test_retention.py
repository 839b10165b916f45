"""Expiry takes what the rules say, and never a thread that is in use."""

import subprocess
import sys
from datetime import UTC, datetime

import psycopg
import pytest

from tests.helpers import CLERK, User, at_once, eventually, ok, refused, said, sql, tables_holding, texts, unique
from threadgate.retention.sweeper import is_within

NO_ARCHIVE = {"archive_url": None}


def chatted(user, text="hello", graph="chat", **body):
    thread = user.thread(graph, **body)
    thread.wait(said(text))
    return thread


def retention(thread):
    return ok(thread.user.get(f"{thread.path}/retention"))


def test_nothing_expires_until_a_rule_says_so(site):
    old, closed = chatted(site.alice), chatted(site.alice)
    ok(site.alice.put(f"{closed.path}/closed"), 204)
    site.age(old, closed, days=5000)
    assert "deleted 0 threads" in site.sweep()
    assert site.live(old, closed) == [old, closed]


def test_the_most_specific_rule_wins(site):
    site.configure(
        f"""
        [graphs.steps.retention]
        idle_days = 20
        [tenants.{site.tenant}.retention]
        idle_days = 30
        [tenants.for-ever.retention]
        idle_days = inf
        """,
        checkpointer={"ttl": {"default_ttl": 10 * 24 * 60, "strategy": "delete"}},
    )
    other = User(site.gateway, tenant="other")
    by_default, by_graph, by_tenant = chatted(other), other.thread("steps"), site.alice.thread("steps")
    for thread in (by_graph, by_tenant):
        thread.wait({"tag": unique()})
    by_ttl = chatted(site.alice, ttl={"ttl": 40 * 24 * 60})
    threads = [by_default, by_graph, by_tenant, by_ttl, chatted(User(site.gateway, tenant="for-ever"))]
    for gone, days in enumerate([9.9, 0.2, 10, 10, 10]):
        site.age(*threads, days=days)
        site.sweep(**NO_ARCHIVE)
        assert site.live(*threads) == threads[gone:]
    (entry,) = ok(site.admin.get("/audit", params={"thread_id": by_ttl.id, "action": "thread_expired"}))
    assert entry["detail"] == {"owner_id": site.alice.name, "rule": "idle", "archived": False}


def test_a_ttl_is_set_shown_and_removed(site):
    thread = site.alice.thread(ttl={"ttl": 90, "strategy": "delete"})
    shown = ok(site.alice.get(thread.path, params={"include": "ttl"}))
    lifetime = datetime.fromisoformat(shown["ttl"].pop("expires_at")) - datetime.fromisoformat(shown["updated_at"])
    assert (shown["ttl"], lifetime.total_seconds()) == ({"strategy": "delete", "ttl_minutes": 90}, 5400)
    ok(site.alice.patch(thread.path, json={"metadata": {"a": 1}}))
    assert retention(thread)["ttl"]["ttl_minutes"] == 90
    ok(site.alice.patch(thread.path, json={"ttl": {"ttl": None}}))
    assert retention(thread)["ttl"] is None
    refused(site.alice.but(permissions=CLERK).post("/threads", json={"ttl": {"ttl": 1}}), 403, "missing_permission")
    for ttl in ({"ttl": -1}, {"ttl": "soon"}, {"ttl": 1e30}, {"minutes": 5}, {"ttl": 5, "strategy": "shred"}, True):
        assert "ttl" in refused(site.alice.patch(thread.path, json={"ttl": ttl}), 422)


def test_a_marked_thread_waits_and_any_activity_unmarks_it(site):
    site.configure("[retention]\nidle_days = 1")
    grace = {"sweep_grace_seconds": str(3 * 24 * 3600)}
    threads = left_alone, *used = [chatted(site.alice) for _ in range(5)]
    child = chatted(site.alice)
    site.make_child(child, used[3])
    site.age(*threads, child, days=2)
    assert "Would be marked, with 259200 seconds of grace: 5 idle" in site.sweep("--dry-run", **grace)
    assert not any(retention(thread)["marked_at"] for thread in threads)
    site.sweep(**grace)
    assert all(retention(thread)["marked_at"] for thread in threads)
    used[0].wait(said("still here"))
    ok(site.alice.patch(used[1].path, json={"metadata": {"a": 1}}))
    ok(used[2].edit(said("edited")))
    ok(site.alice.patch(child.path, json={"metadata": {"seen": True}}))
    assert not any(retention(thread)["marked_at"] for thread in used)
    site.age(*threads, child, days=4)  # idle again, so marked again, but with the whole grace period ahead
    assert f"due\tidle\t{left_alone.id}" in site.sweep("--dry-run", **grace)
    assert site.live(*threads) == threads
    site.sweep(**grace)
    assert site.live(*threads) == used


def test_removing_a_rule_takes_its_marks_off(site):
    site.configure("[retention]\nidle_days = 1")
    thread = chatted(site.alice)
    site.age(thread, days=2)
    site.sweep(sweep_grace_seconds="60")
    site.age(thread, days=2)
    site.configure()
    site.sweep()
    assert retention(thread)["marked_at"] is None


def test_threads_in_use_are_kept_and_so_are_their_parents(site, effects, tag):
    site.configure("[retention]\nidle_days = 1")
    alice = site.alice
    paused, running, queued, held = alice.thread("payment"), alice.thread("steps"), alice.thread(), chatted(alice)
    scheduled, asking, lapsed = alice.thread(), alice.thread("clarifying"), alice.thread("payment")
    for thread in (paused, asking, lapsed):
        thread.wait({"tag": unique()})
    site.sql("UPDATE approvals SET expires_at = now() WHERE thread_id = %s", lapsed.id)
    queued.start(said("later"), after_seconds=600)
    ok(site.admin.put(f"{held.path}/hold"), 204)
    ok(
        alice.post(
            f"{scheduled.path}/runs/crons", json={"assistant_id": "chat", "schedule": "0 0 1 1 *", "input": said("x")}
        )
    )
    in_use = [paused, running, queued, held, scheduled]
    with effects.holding(tag):
        run_id = running.start({"tag": tag})
        effects.reach(tag, "second")
        site.age(*in_use, asking, lapsed, days=2)
        kept = "Expired but kept: 1 on legal hold, 2 with a run, 1 awaiting approval, 1 with a cron."
        assert kept in site.sweep()
        assert site.live(*in_use, asking, lapsed) == in_use
        parents, grandparents = ([alice.thread() for _ in in_use] for _ in range(2))
        for thread, parent, grandparent in zip(in_use, parents, grandparents, strict=True):
            site.make_child(thread, parent)
            site.make_child(parent, grandparent)
        site.age(*parents, *grandparents, days=2)
        assert kept in site.sweep()
        assert len(site.live(*in_use, *parents, *grandparents)) == 15
    assert "third" in str(running.join(run_id)["log"])
    assert ok(paused.resume(True))["log"] == ["paid:100"]


def test_the_last_check_is_made_under_the_threads_lock(site):
    """Each thread is marked and ripe, and changes just before the statement that would delete it."""
    threads = untouched, used, held, locked = [chatted(site.alice, ttl=0) for _ in range(4)]
    site.sweep(sweep_grace_seconds="600")
    (marks,) = site.sql("SELECT jsonb_agg(t)::text AS seen FROM (SELECT thread_id, marked_at FROM threads) AS t")
    used.wait(said("just in time"))
    ok(site.admin.put(f"{held.path}/hold"), 204)
    with psycopg.connect(site.url) as admitting:
        admitting.execute("UPDATE threads SET open_runs = 1 WHERE thread_id = %s", [locked.id])
        assert site.sql("SELECT delete_expired_threads(%s) AS ids", marks["seen"]) == [{"ids": [untouched.id]}]
        admitting.rollback()
    assert site.live(*threads) == [used, held, locked]


def test_closed_threads_go_first_unless_they_are_used_again(site):
    site.configure("[retention]\nidle_days = 30\nclosed_days = 1")
    threads = closed, used_again, reopened, _ = [chatted(site.alice) for _ in range(4)]
    for thread in (closed, used_again, reopened):
        ok(site.alice.put(f"{thread.path}/closed"), 204)
    used_again.wait(said("one more thing"))
    ok(site.alice.delete(f"{reopened.path}/closed"), 204)
    assert [bool(retention(thread)["closed_at"]) for thread in threads] == [True, False, False, False]
    site.age(*threads, days=2)
    site.sweep()
    assert site.live(*threads) == threads[1:]
    reopened.start(said("later"), after_seconds=600)
    refused(site.alice.put(f"{reopened.path}/closed"), 409, "thread_busy")


def test_a_budget_takes_closed_threads_then_the_oldest_and_no_more(site):
    stranger = chatted(User(site.gateway, tenant="other"))
    threads = held, oldest, newer, newest, closed = [chatted(site.alice) for _ in range(5)]
    ok(site.admin.put(f"{held.path}/hold"), 204)
    ok(site.alice.put(f"{closed.path}/closed"), 204)
    (row,) = site.sql("SELECT stored_bytes(%s) AS size", oldest.id)
    site.configure(f"[tenants.{site.tenant}.retention]\nbudget_megabytes = {3.5 * row['size'] / 1e6}")
    site.sweep()
    assert site.live(stranger, *threads) == [stranger, held, newer, newest]
    site.configure(f"[retention]\nbudget_megabytes = {2.5 * row['size'] / 1e6}")
    site.sweep()
    assert site.live(stranger, *threads) == [held, newest]


def test_keep_latest_drops_the_history_once_and_keeps_the_thread(site):
    thread = chatted(site.alice, "one", ttl={"ttl": 0, "strategy": "keep_latest"})
    values = thread.wait(said("two"))
    site.make_child(site.alice.thread(), thread)
    assert "pruned 1" in site.sweep()
    assert [state["values"] for state in thread.history()] == [values]
    assert "pruned 0" in site.sweep()
    assert texts(thread.wait(said("three")))[-1] == "one | two | three"
    assert "pruned 1" in site.sweep()


def test_a_sweep_that_is_killed_leaves_each_thread_whole_or_gone(site):
    threads = at_once(lambda: chatted(site.alice, "growth", "nested_chat", ttl=0) for _ in range(12))
    histories = {thread.id: thread.history() for thread in threads}
    with psycopg.connect(site.url) as blocker:
        # The statement that deletes the last thread stops between its checkpoints and their blobs.
        blocker.execute("SELECT FROM checkpoint_blobs WHERE thread_id = %s FOR UPDATE", [max(histories)])
        command = [sys.executable, "-m", "threadgate", "sweep", "--rate", "40"]
        with subprocess.Popen(command, env=site.gateway.environment, cwd=site.folder) as sweep:
            waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
            try:
                (backend,) = eventually(lambda: site.sql(waiting))
            finally:
                sweep.kill()
        site.sql("SELECT pg_terminate_backend(%s, 5000)", backend["pid"])
    assert len(site.live(*threads)) == 4
    assert all(thread.history() == histories[thread.id] for thread in site.live(*threads))
    site.sql("UPDATE archives SET writing_until = now() WHERE writing_until IS NOT NULL")
    at_once([site.sweep, site.sweep])
    site.sweep()
    assert site.places_holding("growth") == {"the archive"}
    assert len(site.objects()) == 12
    for thread in threads[:3]:
        assert tables_holding(site.url, thread.id) == {"archives", "audit"}
    site.command("restore", "--tenant", site.tenant)
    assert {thread.id: thread.history() for thread in threads} == histories


def test_the_server_sweeps_by_itself_but_only_in_its_window(site, launch, project, tag):
    outside_the_window = chatted(site.alice, ttl=0)
    config = project("steps", checkpointer={"ttl": {"default_ttl": 0.01, "sweep_interval_minutes": 0.005}})
    gateway = launch(config=config, sweep_grace_seconds=0.2)
    thread = User(gateway).thread("nested_steps")
    thread.wait({"tag": tag}, assistant_id="steps")
    eventually(lambda: gateway.logs(event="swept"))
    assert not tables_holding(gateway.database_url, tag)
    (facts,) = sql(gateway.database_url, "SELECT * FROM sweeps")
    assert facts["threads_deleted"] == 1
    assert facts["succeeded_at"] and facts["duration_seconds"] > 0
    assert site.live(outside_the_window)


@pytest.mark.parametrize(
    ("window", "hours"), [("02:00-05:00", [2, 3, 4]), ("22:00-02:00", [0, 1, 22, 23]), (None, list(range(24)))]
)
def test_a_window_may_cross_midnight(window, hours):
    assert [hour for hour in range(24) if is_within(window, datetime(2030, 1, 1, hour, tzinfo=UTC))] == hours


def test_a_wrong_rule_stops_the_sweep(site):
    for policy, cause in [
        ("[retention]\nidle_day = 3", "retention.idle_day: unknown key"),
        ("[retention]\nidle_days = 0", "greater than 0"),
        ("[retention]\nidle_days = nan", "greater than 0"),
        ('[retention]\nstrategy = "keep_latest"', "idle_days"),
    ]:
        site.configure(policy)
        assert cause in site.sweep(status=1)
    assert "THREADGATE_SWEEP_WINDOW" in site.sweep(status=1, sweep_window="10pm-6am")
