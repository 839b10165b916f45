"""Floods of runs leave room for other tenants, and for colleagues."""

import asyncio
from types import SimpleNamespace

import psycopg
import pytest

from tests.helpers import User, eventually, ok, said, sql, texts
from threadgate.db.functions import versioned
from threadgate.worker import turnstile as turnstile_module
from threadgate.worker.spare_room import spare_room
from threadgate.worker.turnstile import Turnstile


@pytest.fixture
def clock(monkeypatch):
    """Time stands still for the turnstile, unless a test moves it. Each look at the loop finds it idle."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, thread_time=lambda: 0)

    async def glance(seconds):
        await asyncio.sleep(0)
        clock.now += seconds

    monkeypatch.setattr(turnstile_module, "time", clock)
    monkeypatch.setattr(turnstile_module, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": glance}))
    return clock


def passes_at_once(turnstile, tenant):
    try:
        turnstile.enter(tenant, "user").send(None)
    except StopIteration:
        return True
    return False


async def order_of_passing(arrivals):
    """Each arrival is a tenant's letter, and then perhaps a user's."""
    turnstile, passed = Turnstile(), []

    async def arrive(name):
        await turnstile.enter(name[0], name)
        passed.append(name)

    await asyncio.gather(*map(arrive, arrivals))
    return passed


@pytest.mark.parametrize("flooders", ["A", "AB", "ABCDEFGH"])
async def test_a_quiet_tenant_passes_any_number_of_floods_and_they_pass_too(clock, flooders):
    arrivals = "q" + flooders * 30 + "q"
    passed = "".join(await order_of_passing(arrivals))
    assert sorted(passed) == sorted(arrivals)
    assert passed.rindex("q") == 4 * len(flooders) + 2


async def test_floods_that_are_held_to_a_lower_rate_than_the_quiet_tenants_stay_held(clock):
    turnstile, free = Turnstile(), {"quiet": [], "flood": []}

    async def flood(tenant):
        while True:
            began = clock.now
            await turnstile.enter(tenant, "user")
            free["flood"].append(clock.now == began)

    assert passes_at_once(turnstile, "quiet")
    floods = [asyncio.create_task(flood(f"tenant-{number % 20}")) for number in range(20 * 8)]
    for _ in range(100):
        until = clock.now + 0.03
        while clock.now < until:
            await asyncio.sleep(0)
        free["quiet"].append(passes_at_once(turnstile, "quiet"))
    for task in floods:
        task.cancel()
    assert all(free["quiet"])
    assert len(free["flood"]) > 1000 and not any(free["flood"][20 * 8 :])


async def test_floods_take_turns_and_so_do_their_users(clock):
    passed = await order_of_passing(["q", *["A1"] * 50, *["B1"] * 8, "A2"])
    assert passed[10:18] == ["A1", "B1", "A2", "B1", "A1", "B1", "A1", "B1"]


async def test_a_tenant_alone_and_tenants_of_one_size_are_not_held_back(clock):
    for arrivals in ("F" * 60 + "q", "aabbcc" * 20):
        assert "".join(await order_of_passing(arrivals)) == arrivals


async def test_a_flood_is_not_held_back_for_a_tenant_that_has_left(clock):
    turnstile = Turnstile()
    assert passes_at_once(turnstile, "quiet")
    clock.now += 31
    assert all(passes_at_once(turnstile, "flooder") for _ in range(60))


def test_a_full_process_has_room_for_whoever_has_no_runs(launch, project, effects, tag):
    gateway = launch(config=project("steps", "chat"), max_runs_per_process=10)
    flooder = User(gateway, tenant="flooder")
    with effects.holding(tag):
        ok(flooder.post("/runs/batch", json=[{"assistant_id": "steps", "input": {"tag": tag}}] * 14))
        effects.reach(tag, "second", times=10)
        for other in (User(gateway, tenant="quiet"), User(gateway, tenant="flooder")):
            thread = other.thread()
            assert texts(thread.wait(said("hi"))) == ["hi", "hi"]
            assert texts(thread.join(thread.start(said("queued"), after_seconds=0.01)))[-1] == "hi | queued"
        assert len(sql(gateway.database_url, "SELECT 1 FROM runs WHERE status = 'pending'")) == 4
    eventually(lambda: effects.of(tag).count("third") == 14)


def test_half_of_the_spare_room_is_kept_from_a_tenant_that_fills_the_process():
    def runs(tenant, user, count=1):
        return [SimpleNamespace(tenant_id=tenant, user_id=user)] * count

    def open_to(callers):
        room = spare_room(2000, callers)
        return [room.is_open_to(*runs(*who)) for who in (("a", "flooder"), ("a", "colleague"), ("b", "flooder"))]

    assert open_to(runs("a", "flooder", 2099)) == [False, True, True]
    assert open_to(runs("a", "flooder", 2100)) == [False, False, True]
    assert open_to(runs("a", "flooder", 2200)) == [False, False, False]


def test_the_queue_is_fair_between_tenants_and_then_between_their_users(launch, project):
    gateway = launch(config=project("chat"), max_runs_per_process=0)
    for name, tenant, count in (("first", "a", 6), ("second", "a", 2), ("other", "b", 2)):
        ok(
            User(gateway, name, tenant).post(
                "/runs/batch", json=[{"assistant_id": "chat", "input": said("hi")}] * count
            )
        )
    claim = "SELECT run_id FROM claim_runs(gen_random_uuid(), ARRAY['chat'], 1, 2, 99)"
    # In a transaction, or the gateway would take the runs back from a worker that does not exist.
    with psycopg.connect(gateway.database_url) as conn:
        claimed = [conn.execute(versioned(claim)).fetchone()[0] for _ in range(10)]
        users = dict(conn.execute("SELECT run_id, user_id FROM runs").fetchall())
        conn.rollback()
    order = [users[run_id] for run_id in claimed]
    assert order[:4].count("other") == 2
    assert [name for name in order if name != "other"] == ["first", "second"] * 2 + ["first"] * 4
