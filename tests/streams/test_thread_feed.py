"""GET /threads/{t}/stream."""

import asyncio
from contextlib import ExitStack

import httpx
import pytest
from langgraph_sdk import get_client

from tests.children.support import is_parked
from tests.helpers import ADMIN, User, eventually, ok, refused, said, sql, texts, unique
from tests.listening import listening


def feed(thread, last_id=None, **params):
    headers = {"Last-Event-ID": last_id} if last_id else {}
    return listening(thread.user, "GET", f"{thread.path}/stream", params=params, headers=headers)


def run_done(event):
    return event.name == "metadata" and event.data.get("status") == "run_done"


def outline(events):
    return [("done" if run_done(e) else "began", e.data["run_id"]) if e.name == "metadata" else e.name for e in events]


def test_a_feed_on_any_replica_has_each_new_run_in_order(alice, replica):
    thread = alice.thread()
    thread.wait(said("before"))
    with feed(thread) as here, feed(thread.by(alice.but(replica))) as there:
        first, second = thread.start(said("one")), thread.start(said("two"), stream_mode="updates")
        events = here.until(run_done, 2)
        assert there.until(run_done, 2) == events
        thread.wait(said("streams nothing"))
        third = thread.runs()[0]["run_id"]
        assert outline(there.until(run_done)) == [("began", third), ("done", third)]
    assert outline(events) == [
        *[("began", first), "values", "values", ("done", first)],
        *[("began", second), "updates", ("done", second)],
    ]


def test_a_client_rejoins_after_any_event(alice):
    thread = alice.thread()
    thread.stream(said("one"))
    thread.stream(said("two"))
    with feed(thread, "-") as listener:
        events = listener.until(run_done, 2)
    assert len(events) == 8
    for position, event in enumerate(events[:-1]):
        with feed(thread, event.id) as listener:
            assert listener.until(lambda one: one.id == events[-1].id) == events[position + 1 :]


def test_joining_in_the_middle_of_a_run_gives_the_rest(alice, effects, tag):
    thread = alice.thread("steps")
    with ExitStack() as stack:
        with effects.holding(tag):
            run_id = thread.start({"tag": tag}, stream_mode="updates")
            effects.reach(tag, "second")
            listener = stack.enter_context(feed(thread))
        events = listener.until(run_done)
    assert [next(iter(event.data)) for event in events[:-1]] == ["second", "third"]
    assert events[-1].data["run_id"] == run_id


def test_runs_come_in_the_order_that_they_ran_however_they_end(alice, effects, tag):
    thread = alice.thread("steps")
    with feed(thread, stream_modes="lifecycle") as listener, effects.holding(tag):
        delayed = [thread.start({"tag": unique()}, after_seconds=600) for _ in range(2)]
        rolled_back = thread.start({"tag": tag})
        events = listener.until(lambda event: True)
        ok(alice.post("/runs/cancel", json={"thread_id": thread.id, "run_ids": delayed}), 204)
        thread.cancel(rolled_back, "rollback")
        failed = thread.start({"how": "raise"}, assistant_id="odd")
        events += listener.until(run_done, 4)
    assert outline(events) == [(what, run) for run in (rolled_back, *delayed, failed) for what in ("began", "done")]
    assert len({event.id for event in events}) == 8


def test_state_updates_come_from_runs_and_from_edits(alice):
    thread = alice.thread()
    with feed(thread, stream_modes='["state_update", "lifecycle"]') as listener:
        thread.wait(said("one"))
        events = listener.until(lambda event: event.name == "state_update")
        assert [event.name for event in events] == ["metadata", "metadata", "state_update"]
        ok(thread.edit(said("edited")))
        (edited,) = listener.until(lambda event: True)
    assert texts(edited.data["state"]["values"]) == ["one", "one", "edited"]


def test_purged_events_leave_a_gap(alice):
    thread = alice.thread()
    run_id = thread.stream(said("one"))[0].data["run_id"]
    sql(alice.gateway.database_url, "UPDATE runs SET events_kept = false WHERE run_id = %s", run_id)
    with feed(thread, "-") as listener:
        assert outline(listener.until(run_done)) == [("began", run_id), "gap", ("done", run_id)]


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"params": {"stream_modes": "values"}}, "stream_modes"),
        ({"headers": {"Last-Event-ID": "yesterday"}}, "Last-Event-ID"),
        ({"headers": {"Last-Event-ID": "9" * 30}}, "Last-Event-ID"),
    ],
)
def test_bad_input_is_named(alice, request_, named):
    assert named in refused(alice.get(f"{alice.thread().path}/stream", **request_), 422)


def test_a_feed_ends_with_the_right_to_read(gateway, alice, bob):
    shared, deleted, carol = alice.thread(), alice.thread(), User(gateway)
    shared.share(bob, "read")
    with ExitStack() as stack:
        threads = [shared.by(bob), deleted, carol.thread(), shared.by(alice.but(lifetime=2))]
        listeners = [stack.enter_context(feed(thread)) for thread in threads]
        ok(alice.delete(f"{shared.path}/grants/{bob.name}"), 204)
        ok(alice.delete(deleted.path), 204)
        ok(User(gateway, permissions=[ADMIN]).put(f"/admin/blocks/users/{carol.name}"), 204)
        # The id is free again, and what its next owner does with it is not for these listeners.
        bob.thread(thread_id=deleted.id).stream(said("private"))
        endings = [[(event.name, event.data["code"]) for event in listener] for listener in listeners[:3]]
        with pytest.raises(httpx.RemoteProtocolError):  # an expired token only breaks it, so that the client rejoins
            list(listeners[3])
    assert endings == [[("error", code)] for code in ("thread_not_found", "thread_not_found", "blocked")]


def test_open_feeds_hold_no_connections(alice):
    threads = [alice.thread() for _ in range(60)]
    with ExitStack() as stack:
        listeners = [stack.enter_context(feed(thread)) for thread in threads]
        connections = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        assert sql(alice.gateway.database_url, connections)[0]["count"] < 40
        threads[-1].stream(said("hello"))
        assert len(listeners[-1].until(run_done)) == 4


async def test_the_sdk_misses_nothing_when_its_replica_restarts(alice, replica):
    thread = alice.thread()
    async with get_client(url=replica.url, api_key=replica.token(alice.name)) as client:
        parts = await client.threads.join_stream(thread.id, stream_mode="lifecycle")
        first = asyncio.ensure_future(anext(parts))
        while not first.done():  # the SDK does not say when it has connected
            thread.wait(said("hello"))
            await asyncio.wait([first], timeout=0.5)
        replica.stop()
        eventually(lambda: replica.logs(event="connection_broken_for_reconnect", thread_id=thread.id))
        missed = thread.stream(said("meanwhile"))[0].data["run_id"]
        replica.start()
        seen = []
        async for part in parts:
            seen.append(part.data)
            if part.data == {"status": "run_done", "run_id": missed}:
                break
    assert seen[-2] == {"run_id": missed, "attempt": 1}
    assert all("run_id" in data for data in seen)


def test_a_parent_that_waited_for_its_child_is_one_run(alice, tag):
    thread = alice.thread("pays_after_child")
    reviewer = User(alice.gateway, roles=["finance"])
    with feed(thread, stream_modes="lifecycle") as listener:
        parent = thread.start({"tag": tag})
        eventually(lambda: is_parked(thread))
        ok(reviewer.decide(alice.inbox(status="pending")[0]))
        thread.join(parent)
        thread.graph = "chat"
        later = thread.start(said("later"))
        events = listener.until(lambda event: run_done(event) and event.data["run_id"] == later)
    assert outline(events) == [("began", parent), ("done", parent), ("began", later), ("done", later)]
