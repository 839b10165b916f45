from datetime import UTC, datetime, timedelta

import pytest

from tests.helpers import ADMIN, User, eventually, ok, refused, sql, unique
from threadgate.crons.models import Timing

YEARLY = {"assistant_id": "whoami", "schedule": "0 0 1 1 *", "input": {}}


def fire(user, *crons):
    """Moves the crons' time to now, and waits until a replica has dealt with each."""
    url, ids = user.gateway.database_url, [cron["cron_id"] for cron in crons]
    sql(url, "UPDATE crons SET next_run_date = now() WHERE cron_id = ANY (%s::uuid[])", ids)
    due = "SELECT 1 FROM crons WHERE cron_id = ANY (%s::uuid[]) AND enabled AND next_run_date <= now()"
    eventually(lambda: not sql(url, due, ids))


def test_each_firing_happens_once_as_its_creator(alice, replica):
    threads = [alice.thread("whoami") for _ in range(30)]
    body = YEARLY | {"context": {"model": "large", "api_key": "0123456789"}}
    crons = [ok(alice.post(f"{thread.path}/runs/crons", json=body)) for thread in threads]
    assert crons[0]["payload"]["context"] == body["context"]
    for _ in range(2):
        fire(alice, *crons)
    for thread, cron in zip(threads, crons, strict=True):
        assert [run["metadata"] for run in thread.runs()] == [{"cron_id": cron["cron_id"]}] * 2
    context = threads[0].join(threads[0].runs()[0]["run_id"])["seen"]["context"]
    assert context == {"user_id": alice.name, "thread_id": threads[0].id, "model": "large", "api_key": 10}
    assert ok(alice.get(f"/runs/crons/{crons[0]['cron_id']}"))["next_run_date"] == crons[0]["next_run_date"]


def test_no_run_for_a_blocked_creator_a_lost_grant_or_a_disabled_cron(gateway):
    tenant = unique()
    owner, grantee, blocked = (User(gateway, tenant=tenant) for _ in range(3))
    thread = owner.thread("whoami")
    for user in (grantee, blocked):
        thread.share(user, "run")
    crons = [ok(user.post(f"{thread.path}/runs/crons", json=YEARLY)) for user in (owner, grantee, blocked)]
    kept = ok(owner.post("/runs/crons", json=YEARLY | {"on_run_completed": "keep"}))
    ok(owner.patch(f"/runs/crons/{crons[0]['cron_id']}", json={"enabled": False}))
    ok(owner.delete(f"{thread.path}/grants/{grantee.name}"), 204)
    ok(User(gateway, tenant=tenant, permissions=[ADMIN]).put(f"/admin/blocks/users/{blocked.name}"), 204)
    fire(owner, *crons, kept)

    assert thread.runs() == []
    assert ok(owner.post("/threads/count", json={})) == 2
    assert ok(grantee.get(f"/runs/crons/{crons[1]['cron_id']}"))["last_error"] == "There is no such thread."
    ok(owner.delete(thread.path), 204)
    assert [cron["cron_id"] for cron in ok(owner.post("/runs/crons/search", json={}))] == [kept["cron_id"]]


def test_search_and_update(alice, bob):
    cron = ok(alice.post("/runs/crons", json=YEARLY | {"metadata": {"a": 1}, "end_time": "2020-01-01T00:00:00Z"}))
    assert cron["next_run_date"] is None
    change = {"schedule": "30 9 1 7 *", "timezone": "Asia/Tokyo", "metadata": {"b": 2}, "end_time": None}
    changed = ok(alice.patch(f"/runs/crons/{cron['cron_id']}", json=change))
    assert (changed["metadata"], changed["next_run_date"][4:16]) == ({"a": 1, "b": 2}, "-07-01T00:30")
    wanted = {"assistant_id": "whoami", "metadata": {"b": 2}, "enabled": True}
    assert ok(alice.post("/runs/crons/search", json=wanted | {"select": ["schedule"]})) == [{"schedule": "30 9 1 7 *"}]
    assert [ok(user.post("/runs/crons/count", json=wanted)) for user in (alice, bob)] == [1, 0]
    refused(alice.patch(f"/runs/crons/{cron['cron_id']}", json={"assistant_id": "restricted"}), 403)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"schedule": "* * * * * *"}, 422, "five fields"),
        ({"schedule": "0 0 31 2 *"}, 422, "schedule"),
        ({"timezone": "../etc"}, 422, "timezone"),
        ({"command": {"resume": True}}, 422, "command"),
        ({"webhook": "https://example.com/"}, 422, "webhook"),
        ({"assistant_id": "chat", "input": {"messages": 5}}, 422, "input.messages"),
        ({"assistant_id": "restricted"}, 403, "restricted"),
    ],
)
def test_a_cron_that_could_never_run_is_refused(alice, change, status, cause):
    assert cause in refused(alice.post("/runs/crons", json=YEARLY | change), status)
    assert ok(alice.post("/runs/crons/count", json={})) == 0


@pytest.mark.parametrize("start", [datetime(2027, 3, 27, tzinfo=UTC), datetime(2027, 10, 30, tzinfo=UTC)])
def test_a_daily_cron_fires_once_a_day_when_the_clocks_change(start):
    timing, moment, days = Timing(schedule="30 2 * * *", timezone="Europe/Oslo"), start, []
    for _ in range(3):
        moment = timing.first_after(moment.astimezone(UTC) + timedelta(seconds=1))
        days.append(moment.date() - start.date())
    assert days == [timedelta(days) for days in range(3)]


def test_a_batch_of_crons_that_cannot_fire_holds_up_no_other(launch):
    gateway = launch()
    careless, neighbour = User(gateway), User(gateway, tenant="globex")
    body = YEARLY | {"end_time": "9998-12-31T23:59:59-05:00"}
    late, *damaged = (ok(careless.post("/runs/crons", json=body)) for _ in range(100))
    damages = ["timezone = 'Gone/Away'", "payload = 'not json'", "caller = '{}'"]
    for number, damage in enumerate(damages):
        ids = [cron["cron_id"] for cron in damaged[number::3]]
        sql(gateway.database_url, f"UPDATE crons SET {damage} WHERE cron_id = ANY (%s::uuid[])", ids)
    fire(careless, late, *damaged)
    thread = neighbour.thread("whoami")
    fire(neighbour, ok(neighbour.post(f"{thread.path}/runs/crons", json=YEARLY)))

    assert len(thread.runs()) == 1
    assert ok(careless.get(f"/runs/crons/{late['cron_id']}"))["last_error"] is None
    assert "timezone" in ok(careless.get(f"/runs/crons/{damaged[0]['cron_id']}"))["last_error"]


@pytest.mark.parametrize("schedule", ["30 1 * * *", "0,30 1,2 * * *", "*/20 * * * *", "30 * * * *"])
@pytest.mark.parametrize("zone", ["America/New_York", "Europe/London", "Australia/Lord_Howe"])
def test_the_next_firing_is_never_in_the_past_when_clocks_go_back(schedule, zone):
    timing = Timing(schedule=schedule, timezone=zone)
    for day in (datetime(2027, 11, 7), datetime(2027, 10, 31), datetime(2027, 4, 3)):
        for minutes in range(0, 24 * 60, 10):
            moment = day.replace(tzinfo=UTC) + timedelta(minutes=minutes)
            assert moment < timing.first_after(moment) <= moment + timedelta(hours=25)
