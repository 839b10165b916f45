"""The thread-scoped protocol: POST /threads/{t}/commands and /stream/events."""

import uuid

import pytest
from langchain_core.messages import AIMessageChunk
from langgraph_sdk import get_client, get_sync_client

from tests.helpers import CLERK, Thread, User, ok, refused, said, texts, unique
from tests.listening import listening
from threadgate.protocols.thread_scoped.translation import Translation
from threadgate.runs.timeline import TimelineRun
from threadgate.streams.frames import IDS_PER_ATTEMPT, frame

CHANNELS = ["values", "updates", "messages", "tools", "lifecycle", "input", "checkpoints", "tasks", "custom"]
SPOKEN = "".join(f"w{number} " for number in range(20))
pytestmark = pytest.mark.filterwarnings("ignore:.*threads.stream")


def unborn(user, graph):
    return Thread(user, str(uuid.uuid4()), graph)


def command(thread, method, headers=None, **params):
    body = {"id": 7, "method": method, "params": params}
    return thread.user.post(f"{thread.path}/commands", json=body, headers=headers)


def succeeded(response):
    body = ok(response)
    assert (body["type"], body["id"]) == ("success", 7), body
    return body


def start(thread, input=None, **params):
    return succeeded(command(thread, "run.start", assistant_id=thread.graph, input=input, **params))


def finish(thread, input=None, **params):
    return thread.join(start(thread, input, **params)["result"]["run_id"])


def respond(thread, asked, response=True, **params):
    return command(thread, "input.respond", interrupt_id=asked["interrupt_id"], response=response, **params)


def subscribed(thread, channels=CHANNELS, **body):
    return listening(thread.user, "POST", f"{thread.path}/stream/events", json={"channels": channels, **body})


def is_ending(event):
    params = event.data["params"]
    return event.name == "lifecycle" and not params["namespace"] and params["data"]["event"] != "running"


def told(thread, runs=1, **body):
    with subscribed(thread, **body) as listener:
        return [event.data for event in listener.until(is_ending, runs)]


def data_of(events, method):
    return [event["params"]["data"] for event in events if event["method"] == method]


def phases(events):
    return [(data["graph_name"], data["event"]) for data in data_of(events, "lifecycle")]


def numbers(events):
    return [(event["seq"], event["event_id"]) for event in events]


def test_a_command_creates_the_thread_and_its_tokens_come_as_blocks(alice):
    thread = unborn(alice, "tokens")
    started = start(thread, said("hello"))
    events = told(thread)
    assert phases(events) == [("tokens", "running"), ("tokens", "completed")]
    first, opened, *deltas, closed, last = data_of(events, "messages")
    assert (first["event"], first["role"], opened["content"]) == ("message-start", "ai", {"type": "text", "text": ""})
    assert "".join(one["delta"]["text"] for one in deltas) == closed["content"]["text"] == SPOKEN
    assert (last["event"], last["usage"]["total_tokens"]) == ("message-finish", 10)
    assert data_of(events, "values")[-1] == thread.state()["values"]
    assert data_of(events, "values")[-1]["messages"][-1]["id"] == first["id"]
    assert data_of(events, "updates")[0]["node"] == "speak"
    assert started["meta"]["applied_through_seq"] < events[0]["seq"]


def test_events_have_the_same_numbers_live_replayed_and_on_another_replica(alice, replica):
    thread = alice.thread("tokens")
    elsewhere = thread.by(alice.but(replica))
    with subscribed(thread) as here, subscribed(elsewhere) as there:
        start(thread, said("one"))
        start(elsewhere, said("two"))
        live = [event.data for event in here.until(is_ending, 2)]
        assert numbers(event.data for event in there.until(is_ending, 2)) == numbers(live)
    seqs = [event["seq"] for event in live]
    assert seqs == sorted(set(seqs))
    assert seqs[-1] < 2**53
    assert len({event["event_id"] for event in live}) == len(live)
    assert numbers(told(elsewhere, 2, since=0)) == numbers(live)
    assert numbers(told(elsewhere, 2, since=seqs[5])) == numbers(live[6:])
    assert numbers(told(elsewhere)) == numbers(live[len(live) // 2 :])
    assert {event["seq"] for event in told(thread, channels=["lifecycle"])} == {seqs[len(live) // 2], seqs[-1]}


def test_a_run_from_before_a_state_edit_is_not_replayed(alice):
    thread = unborn(alice, "chat")
    finish(thread, said("one"))
    ok(thread.edit(said("edited")))
    with subscribed(thread, ["values"]) as listener:
        start(thread, said("two"))
        assert texts(next(iter(listener)).data["params"]["data"]) == ["one", "one", "edited", "two"]


def test_subgraphs_have_a_lifecycle_and_can_be_filtered(alice):
    thread = unborn(alice, "nested_chat")
    start(thread, said("hello"))
    events = told(thread)
    assert [phase for _, phase in phases(events)] == ["running", "started", "completed", "completed"]
    inside = [event for event in events if event["params"]["namespace"]]
    assert phases(inside) == [("child", "started"), ("child", "completed")]
    assert data_of(inside, "messages")[-2]["content"]["text"] == SPOKEN
    assert numbers(told(thread, namespaces=[[]], depth=0)) == [
        one for one in numbers(events) if one not in numbers(inside)
    ]
    for prefix in (["child"], inside[0]["params"]["namespace"]):
        with subscribed(thread, namespaces=[["chi"], prefix]) as listener:
            assert numbers(event.data for event in listener.until(lambda _: True, len(inside))) == numbers(inside)


def test_tools_and_custom_events(alice, tag):
    agent, job = unborn(alice, "agent"), unborn(alice, "steps")
    start(agent, said(f"send {tag}"))
    start(job, {"tag": unique()})
    started, finished = data_of(told(agent), "tools")
    assert (started["event"], started["tool_name"], started["input"]) == ("tool-started", "send", {"tag": tag})
    assert (finished["event"], finished["output"]["content"]) == ("tool-finished", f"sent\x00{tag}")
    assert data_of(told(job), "custom") == [{"payload": {"at": "second"}}]


def test_a_failure_ends_the_run_without_its_text(alice):
    thread = unborn(alice, "agent")
    start(thread, said(f"send {unique('broken')}"))
    events = told(thread)
    assert [data["event"] for data in data_of(events, "tools")] == ["tool-started", "tool-error"]
    assert phases(events)[-1] == ("agent", "failed")
    assert "request_id" in events[-1]["params"]["data"]["error"]
    assert "hunter2" not in str(events)


@pytest.mark.parametrize("action", ["interrupt", "rollback"])
def test_a_cancel_closes_the_message_and_the_run(alice, effects, tag, action):
    thread = unborn(alice, "tokens")
    with effects.holding(tag):
        run_id = start(thread, said(tag))["result"]["run_id"]
        with subscribed(thread) as listener:
            listener.until(lambda event: event.name == "messages", 12)
            thread.cancel(run_id, action)
            rest = [event.data for event in listener.until(is_ending)]
    assert [event["params"]["data"]["event"] for event in rest] == ["error", "interrupted"]
    if action == "interrupt":
        assert data_of(told(thread), "messages") == []
        assert data_of(told(thread, since=0), "messages")[-1]["event"] == "error"


@pytest.mark.parametrize(("graph", "depth"), [("payment", 0), ("nested", 1)])
def test_an_approval_is_requested_once_and_decided_once(alice, effects, tag, graph, depth):
    thread = unborn(alice, graph)
    start(thread, {"tag": tag})
    events = told(thread)
    (request,) = [event["params"] for event in events if event["method"] == "input.requested"]
    asked = request["data"]
    assert (asked["payload"], len(request["namespace"])) == ({"pay": 100}, depth)
    assert phases(events)[-1] == (graph, "interrupted")
    assert "__interrupt__" not in str(events)
    refused(respond(thread.by(alice.but(permissions=CLERK)), asked), 403)
    assert effects.of(tag) == []
    succeeded(respond(thread, asked))
    assert phases(told(thread))[-1] == (graph, "completed")
    assert ok(respond(thread, asked))["error"] == "no_such_interrupt"
    assert effects.of(tag) == ["pay"]


def test_several_interrupts_are_answered_in_one_command(alice, tag):
    thread = unborn(alice, "parallel")
    start(thread, {"tag": tag})
    asked = data_of(told(thread), "input.requested")
    responses = [{"interrupt_id": one["interrupt_id"], "response": one["payload"][0]} for one in asked]
    succeeded(command(thread, "input.respond", responses=responses))
    assert data_of(told(thread), "values")[-1]["log"] == [["left", "l"], ["right", "r"], "paid:100"]


@pytest.mark.parametrize("graph", ["payment", "gated"])
def test_input_on_a_paused_thread_never_passes_its_approval(alice, effects, tag, graph):
    thread = unborn(alice, graph)
    clerk = thread.by(alice.but(permissions=CLERK))
    for sender in (clerk, clerk, thread):
        finish(sender, {"tag": tag})
        assert phases(told(thread))[-1] == (graph, "interrupted")
    assert command(clerk, "run.start", assistant_id=graph).status_code == (403 if graph == "gated" else 200)
    assert phases(told(thread))[-1] == (graph, "interrupted")
    assert effects.of(tag) == []
    assert [one["status"] for one in alice.inbox(thread_id=thread.id)] == ["pending", "superseded", "superseded"]


def test_input_answers_a_question(alice, tag):
    thread = unborn(alice.but(permissions=CLERK), "clarifying")
    finish(thread, {"tag": tag})
    outcome = finish(thread, "savings")
    assert (outcome["log"], outcome["__interrupt__"][0]["value"]) == (["savings"], {"pay": 100})


def test_the_requester_sees_a_reviewers_decision(gateway, alice, effects, tag):
    thread, reviewer = unborn(alice, "transfer"), User(gateway, roles=["finance"])
    start(thread, {"tag": tag})
    with subscribed(thread) as listener:
        (asked,) = data_of([event.data for event in listener.until(is_ending)], "input.requested")
        refused(respond(thread, asked), 403)
        ok(reviewer.decide(thread.pending()[0]))
        events = [event.data for event in listener.until(is_ending)]
    assert data_of(events, "values")[-1]["paid_as"]["approved_by"] == reviewer.name


def test_a_fork_and_a_repeated_command(alice):
    thread = unborn(alice, "chat")
    finish(thread, said("one"))
    fork = {"configurable": {"checkpoint_id": thread.state()["checkpoint_id"], "thread_id": str(uuid.uuid4())}}
    finish(thread, said("two"))
    key = {"Idempotency-Key": unique()}
    first, again = (start(thread, said("three"), config=fork, headers=key) for _ in range(2))
    assert first == again
    assert texts(thread.join(first["result"]["run_id"]))[-1] == "one | three"


def test_a_busy_thread_queues_unless_told_otherwise(alice, effects, tag):
    thread = unborn(alice, "steps")
    with effects.holding(tag):
        start(thread, {"tag": tag})
        start(thread, {"tag": tag})
        for name in ("multitask_strategy", "multitaskStrategy"):
            refused(command(thread, "run.start", assistant_id="steps", input={"tag": tag}, **{name: "reject"}), 409)
    assert [phase for _, phase in phases(told(thread, 2, since=0))] == ["running", "completed"] * 2


def test_a_strangers_thread_looks_like_none_at_all(alice, bob, tag):
    thread = unborn(alice, "payment")
    finish(thread, {"tag": tag})
    (asked,) = thread.pending()
    for request in (
        lambda one: bob.post(f"{one.path}/stream/events", json={"channels": ["values"]}),
        lambda one: respond(one, asked),
    ):
        assert refused(request(thread.by(bob)), 404) == refused(request(unborn(bob, "payment")), 404)
    refused(command(thread.by(bob), "run.start", assistant_id="chat", input=said("mine")), 404)
    assert len(thread.runs()) == 1


def test_a_stream_ends_with_the_right_to_read(alice, bob):
    thread = alice.thread()
    thread.share(bob, "read")
    with subscribed(thread.by(bob)) as listener:
        ok(alice.delete(f"{thread.path}/grants/{bob.name}"), 204)
        assert [(event.data["type"], event.data["error"]) for event in listener] == [("error", "permission_denied")]


@pytest.mark.parametrize(
    ("method", "params", "code", "named"),
    [
        ("state.get", {}, "unknown_command", "run.start"),
        ("run.start", {"input": {}}, "invalid_argument", "assistant_id"),
        ("run.start", {"assistant_id": "nobody", "input": {}}, "invalid_argument", "one of the graphs"),
        ("run.start", {"assistant_id": "chat", "input": {}, "config": 5}, "invalid_argument", "config"),
        ("run.start", {"assistant_id": "chat", "input": {}, "metadata": {"a": "\0"}}, "invalid_argument", "NUL"),
        ("input.respond", {"interrupt_id": "a" * 32}, "invalid_argument", "response"),
        ("input.respond", {"responses": []}, "invalid_argument", "responses"),
        ("input.respond", {"interrupt_id": "a" * 32, "response": 1}, "no_such_interrupt", "unknown"),
        ("input.respond", {"interrupt_id": "\0any", "response": 1}, "no_such_interrupt", "unknown"),
    ],
)
def test_a_bad_command_is_named_and_decides_nothing(alice, tag, method, params, code, named):
    thread = unborn(alice, "payment")
    finish(thread, {"tag": tag})
    answer = ok(command(thread, method, **params))
    assert (answer["type"], answer["id"], answer["error"]) == ("error", 7, code)
    assert named in answer["message"]
    assert len(thread.runs()) == len(thread.pending()) == 1


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("commands", {"method": "run.start"}, "id"),
        ("stream/events", {"channels": []}, "channels"),
        ("stream/events", {"channels": ["gossip"]}, "channels"),
        ("stream/events", {"channels": ["values"], "since": 2**63}, "since"),
    ],
)
def test_a_bad_body_is_named(alice, route, body, named):
    assert refused(alice.post(f"{alice.thread().path}/{route}", json=body), 422).startswith(named)


async def test_the_python_sdk_chats_for_two_turns(gateway):
    thread_id = str(uuid.uuid4())
    async with get_client(url=gateway.url, api_key=gateway.token(unique(), permissions=CLERK)) as client:
        for turn in (1, 2):  # the first opens its stream before the thread exists
            async with client.threads.stream(thread_id, assistant_id="tokens") as thread:
                await thread.run.start(input=said("hello"))
                (message,) = [message async for message in thread.messages]
                assert await message.text == SPOKEN
                assert texts(await thread.output) == ["hello", SPOKEN] * turn


async def test_the_python_sdk_approves_a_tool_call(gateway, effects, tag):
    async with (
        get_client(url=gateway.url, api_key=gateway.token(unique())) as client,
        client.threads.stream(assistant_id="reviewed_agent") as thread,
    ):
        await thread.run.start(input=said(f"send {tag}"))
        async for _ in thread.subscribe(["values"]):  # it ends at the interrupt
            pass
        assert thread.interrupts[0]["value"]["action_requests"][0]["args"] == {"tag": tag}
        await thread.run.respond({"decisions": [{"type": "approve"}]})
        assert texts(await thread.output)[-1] == f"I heard sent\x00{tag}"
    assert effects.of(tag) == ["send"]


def test_the_sync_python_sdk_is_told_of_a_failure(gateway):
    with (
        get_sync_client(url=gateway.url, api_key=gateway.token(unique())) as client,
        client.threads.stream(assistant_id="odd") as thread,
    ):
        thread.run.start(input={"how": "raise"})
        with pytest.raises(RuntimeError, match="The graph failed"):
            _ = thread.output


def translated(*chunks, first_id=1):
    translation = Translation(TimelineRun("run", "graph", 1000, "running", None, True, False, False))
    frames = [frame("messages", (one, {"langgraph_node": "model"}), n) for n, one in enumerate(chunks, first_id)]
    return list(translation.translate(b"".join(frames)))


def last_chunk(message_id):
    return AIMessageChunk("", id=message_id, chunk_position="last")


def test_messages_that_one_node_streams_in_parallel_do_not_mix():
    chunks = [AIMessageChunk(text, id=text[0]) for text in ("a1", "b1", "a2", "b2")]
    events = [one.data for one in translated(*chunks, last_chunk("b"), last_chunk("a"))]
    assert [data["id"] for data in events] == ["a"] * 6 + ["b"] * 6
    assert [data["content"]["text"] for data in events if data["event"] == "content-block-finish"] == ["a1a2", "b1b2"]


def test_reasoning_and_tool_calls_are_assembled_in_linear_space():
    def call(index, args, **named):
        return AIMessageChunk("", id="m", tool_call_chunks=[{"index": index, "args": args, **named}])

    thoughts = [AIMessageChunk([{"type": "reasoning", "reasoning": word, "index": 0}], id="m") for word in "ab"]
    calls = [call(0, '{"text": "', id="c1", name="save"), call(1, "[1", id="c2", name="bad")]
    events = translated(*thoughts, *calls, *[call(0, "x" * 10)] * 300, call(0, '"}'), last_chunk("m"))
    thought, saved, bad = (one.data["content"] for one in events if one.data["event"] == "content-block-finish")
    assert thought == {"type": "reasoning", "reasoning": "ab"}
    assert saved == {"type": "tool_call", "id": "c1", "name": "save", "args": {"text": "x" * 3000}}
    assert (bad["type"], bad["args"]) == ("invalid_tool_call", "[1")
    assert len(str([one.data for one in events])) < 20 * 3000


def test_an_attempt_after_a_crash_reuses_no_number():
    lost = translated(*[AIMessageChunk("x", id="m")] * 50)
    again = translated(AIMessageChunk("x", id="n"), first_id=IDS_PER_ATTEMPT + 1)
    assert again[0].seq > lost[-1].seq
    assert not {one.event_id for one in again} & {one.event_id for one in lost}


@pytest.mark.parametrize("how", ["quietly", "with chunks too", "with an id"])
def test_a_model_that_is_called_for_events_streams_each_token_once(alice, how):
    thread = unborn(alice, "model_events")
    answer = finish(thread, said(how))["messages"][-1]
    events = data_of(told(thread), "messages")
    assert {event["id"] for event in events} == {answer["id"]}
    assert [event["delta"]["text"] for event in events if "text" in event.get("delta", {})] == ["one ", "two ", "three"]
    text, call = (event["content"] for event in events if event["event"] == "content-block-finish")
    assert (text["text"], call["id"], call["name"], call["args"]) == ("one two three", "c1", "send", {"tag": "x"})
    assert (events[0]["event"], events[-1]["event"]) == ("message-start", "message-finish")


def test_values_hold_the_whole_state_as_on_langgraph_dev(alice):
    thread = unborn(alice, "discreet")
    assert "scratch" not in finish(thread, {"question": "q"})
    assert data_of(told(thread), "values")[-1] == thread.state()["values"]
