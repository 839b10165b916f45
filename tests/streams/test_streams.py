import itertools
import random

import pytest
from langgraph_sdk.client import SyncLangGraphClient

from tests.helpers import User, eventually, refused, said, texts

WORDS = [f"w{number} " for number in range(20)]


def named(events, name):
    return [event.data for event in events if event.name == name]


def test_every_mode(alice):
    modes = ["values", "updates", "messages", "messages-tuple", "tasks", "checkpoints", "debug", "events"]
    events = alice.thread("tokens").stream(said("hi"), stream_mode=modes)

    assert events[0].name == "metadata"
    assert events[0].data["attempt"] == 1
    assert [event.id for event in events] == list(range(1, len(events) + 1))
    assert [texts(values) for values in named(events, "values")] == [["hi"], ["hi", "".join(WORDS)]]
    assert [list(update) for update in named(events, "updates")] == [["speak"]]
    chunks = named(events, "messages")
    assert [chunk["content"] for chunk, _ in chunks if chunk["content"]] == WORDS
    assert (chunks[0][0]["type"], chunks[0][1]["langgraph_node"]) == ("AIMessageChunk", "speak")
    assert [partial[0]["content"] for partial in named(events, "messages/partial")][:20] == list(
        itertools.accumulate(WORDS)
    )
    assert len(named(events, "messages/metadata")) == 1
    assert [task["name"] for task in named(events, "tasks")] == ["speak", "speak"]
    assert [checkpoint["next"] for checkpoint in named(events, "checkpoints")] == [["__start__"], ["speak"], []]
    assert {entry["type"] for entry in named(events, "debug")} == {"checkpoint", "task", "task_result"}
    assert "on_chat_model_stream" in {event["event"] for event in named(events, "events")}


def test_whole_messages_custom_events_and_tools(alice, tag):
    assert (
        named(alice.thread().stream(said("hi"), stream_mode="messages"), "messages/complete")[0][0]["content"] == "hi"
    )
    assert named(alice.thread("steps").stream({"tag": tag}, stream_mode="custom"), "custom") == [{"at": "second"}]
    tools = named(alice.thread("agent").stream(said(f"send {tag}"), stream_mode="tools"), "tools")
    assert [event["event"] for event in tools] == ["tool-started", "tool-finished"]


def test_subgraph_events_carry_their_namespace(alice):
    modes = ["updates", "messages-tuple"]
    inside = alice.thread("nested_chat").stream(said("hi"), stream_mode=modes, stream_subgraphs=True)
    assert {event.name.partition(":")[0] for event in inside} == {
        "metadata",
        "messages|child",
        "updates|child",
        "updates",
    }
    outside = alice.thread("nested_chat").stream(said("hi"), stream_mode=modes)
    assert {event.name for event in outside} == {"metadata", "messages", "updates"}


def test_an_interrupt_can_be_answered_the_moment_it_is_seen(alice, tag):
    thread = alice.thread("payment")
    with thread.streaming({"tag": tag}, stream_mode=["updates", "values"]) as events:
        (interrupt,) = next(event for event in events if "__interrupt__" in event.data).data["__interrupt__"]
        assert thread.resume({interrupt["id"]: 1}).json()["log"] == ["paid:100"]
        assert [event.data for event in events] == [{"tag": tag, "log": [], "__interrupt__": [interrupt]}]


def test_a_breakpoint_is_an_empty_interrupt(alice, tag):
    events = alice.thread("gated").stream({"tag": tag}, stream_mode=["updates", "values"])
    assert (events[-1].name, events[-1].data) == ("updates", {"__interrupt__": []})


def test_a_finished_run_replays_from_anywhere_on_another_replica(alice, replica):
    thread = alice.thread("tokens")
    events = thread.stream(said("hi"), stream_mode=["values", "messages-tuple"])
    run_id, elsewhere = events[0].data["run_id"], thread.by(alice.but(replica))

    assert elsewhere.replay(run_id) == events
    for position in (0, 7, len(events) - 1):
        assert elsewhere.replay(run_id, events[position].id) == events[position + 1 :]
    assert elsewhere.replay(run_id, None) == []
    for modes in ("values", '["values", "updates"]'):
        assert [event.name for event in elsewhere.replay(run_id, stream_mode=modes)] == ["metadata", "values", "values"]
    refused(alice.get(f"{thread.path}/runs/{run_id}/stream", headers={"Last-Event-ID": "soon"}), 422)


def test_joining_without_an_id_gives_only_what_comes_next(alice, effects, tag):
    thread = alice.thread("steps")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag}, stream_mode="updates")
        effects.reach(tag, "second")
        with thread.rejoining(run_id, None) as events:
            effects.release(tag)
            assert [list(event.data) for event in events] == [["second"], ["third"]]


def test_random_reconnects_across_replicas_give_an_unbroken_stream(alice, replica):
    dice, thread = random.Random(1), alice.thread("firehose")
    doors = [thread, thread.by(alice.but(replica))]
    run_id = thread.start({"count": 5000, "size": 100, "pause": 0.005}, stream_mode="custom")
    seen, more = [], True
    while more:
        with dice.choice(doors).rejoining(run_id, seen[-1].id if seen else -1) as events:
            wanted = dice.randint(1, 300)
            got = list(itertools.islice(events, wanted))
        seen, more = seen + got, len(got) == wanted
    assert [event.data["n"] for event in seen[1:]] == list(range(5000))
    assert seen == thread.replay(run_id)


@pytest.mark.parametrize(("on_disconnect", "status"), [("cancel", "interrupted"), ("continue", "success")])
def test_on_disconnect(alice, effects, tag, on_disconnect, status):
    thread = alice.thread("steps")
    with effects.holding(tag):
        with thread.streaming({"tag": tag}, on_disconnect=on_disconnect) as events:
            run_id = next(events).data["run_id"]
            effects.reach(tag, "second")
        if on_disconnect == "cancel":
            thread.join(run_id)
        else:
            eventually(lambda: alice.gateway.logs(event="request", run_id=run_id))
    thread.join(run_id)
    assert thread.run(run_id)["status"] == status


def test_quiet_streams_and_waits_are_kept_alive(alice, effects, tag):
    thread = alice.thread("steps")
    with effects.holding(tag):
        run = f"{thread.path}/runs/{thread.start({'tag': tag})}"
        with alice.http.stream("GET", f"{run}/join") as wait, alice.http.stream("GET", f"{run}/stream") as stream:
            assert ": heartbeat" in stream.iter_lines()
            assert next(wait.iter_bytes()) == b"\n"


def test_expired_events_are_a_gap(launch):
    thread = User(launch(event_retention_seconds=0.2)).thread()
    run_id = thread.stream(said("hi"))[0].data["run_id"]
    eventually(lambda: [(e.name, e.data) for e in thread.replay(run_id)] == [("gap", {"reason": "expired"})])
    assert texts(thread.join(run_id)) == ["hi", "hi"]


@pytest.mark.filterwarnings("ignore:Request failed")
@pytest.mark.parametrize("how", ["stream", "wait"])
def test_the_sdk_rejoins_with_a_new_token_when_the_first_expires(gateway, alice, effects, tag, how):
    thread, client, requests = alice.thread("steps"), gateway.client(), []

    def sign(request):
        request.headers.update(gateway.headers(alice.name, lifetime=3600 if requests else 2))
        if requests:
            effects.release(tag)
        requests.append(request.method)
        return request

    client.auth = sign
    runs, options = SyncLangGraphClient(client).runs, {"input": {"tag": tag}, "on_disconnect": "cancel"}
    with effects.holding(tag):
        if how == "stream":
            parts = list(runs.stream(thread.id, "steps", stream_mode="updates", **options))
            assert [list(part.data) for part in parts[1:]] == [["first"], ["second"], ["third"]]
        else:
            assert runs.wait(thread.id, "steps", **options)["log"][-1] == f"third:{tag}"
    assert requests[:2] == ["POST", "GET"]
