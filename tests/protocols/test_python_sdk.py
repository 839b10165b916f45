"""Every method of the Python SDK. Each test is written once, and runs with the sync and the async client."""

import asyncio
import functools
import inspect
import re
import typing
import uuid
from datetime import UTC, datetime, timedelta

import httpx
import langgraph_sdk
import pytest
import websockets
from langgraph_sdk import errors, schema

from tests.helpers import said, texts

SPOKEN = "".join(f"w{number} " for number in range(20))


class Blocking:
    """The async client behind the sync client's interface."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def _plain(self, value):
        if inspect.isawaitable(value) and not hasattr(value, "__aiter__"):
            value = self._wait(value)
        is_data = isinstance(value, dict | list | tuple | str | int | None)
        return value if is_data else Blocking(value, self._runner)

    def _wait(self, awaitable):
        async def result():
            return await awaitable

        return self._runner.run(result())

    def __getattr__(self, name):
        return self._plain(getattr(self._target, name))

    def __call__(self, *args, **kwargs):
        return self._plain(self._target(*args, **kwargs))

    def __iter__(self):
        iterator, end = aiter(self._target), object()
        while (item := self._wait(anext(iterator, end))) is not end:
            yield self._plain(item)

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *problem):
        return self.__aexit__(*problem)


@pytest.fixture(params=["sync", "async"])
def client(request, alice):
    # Not `get_client`, which spends most of a test's time on loading certificates. RemoteGraph's tests use that.
    options = {"base_url": alice.gateway.url, "headers": alice.http.headers, "verify": False, "trust_env": False}
    if request.param == "sync":
        with langgraph_sdk.client.SyncLangGraphClient(httpx.Client(timeout=60, **options)) as client:
            yield client
    else:
        with (
            asyncio.Runner() as runner,
            Blocking(langgraph_sdk.client.LangGraphClient(httpx.AsyncClient(timeout=60, **options)), runner) as client,
        ):
            yield client


def column(rows, name):
    return [row[name] for row in rows]


def test_every_method_of_the_sdk_is_called_here(client):
    sdk = getattr(client, "_target", client)
    areas = vars(sdk).keys() - {"http"}
    methods = {f"{area}.{name}" for area in areas for name, _ in inspect.getmembers(getattr(sdk, area), callable)}
    tests = "".join(inspect.getsource(test) for name, test in globals().items() if name.startswith("test_"))
    called = set(re.findall(r"\bclient\.(\w+\.\w+)\(", tests))
    assert {method for method in methods if "._" not in method} == called


def test_assistants(client):
    made = client.assistants.create("whoami", context={"model": "big"}, name="One", metadata={"a": 1}, description="d")
    one = made["assistant_id"]
    assert client.assistants.get(one) == made
    assert (made["name"], made["description"], made["version"]) == ("One", "d", 1)
    assert client.assistants.create("chat", assistant_id=one, if_exists="do_nothing") == made
    with pytest.raises(errors.ConflictError):
        client.assistants.create("chat", assistant_id=one)

    assert client.assistants.update(one, context={"model": "huge"}, metadata={"b": 2})["metadata"] == {"a": 1, "b": 2}
    assert column(client.assistants.get_versions(one), "version") == [2, 1]
    assert client.runs.wait(None, one, input={})["seen"]["context"]["model"] == "huge"
    assert client.assistants.set_latest(one, 1)["context"] == {"model": "big"}

    assert client.assistants.count(graph_id="whoami") == 2
    assert client.assistants.search(metadata={"a": 1}, select=["name"]) == [{"name": "One"}]
    page = client.assistants.search(graph_id="whoami", limit=1, response_format="object")
    assert (column(page["assistants"], "assistant_id"), page["next"]) == ([one], "1")

    thread_id = client.threads.create()["thread_id"]
    client.runs.wait(thread_id, one, input={})
    client.assistants.delete(one, delete_threads=True)
    assert (client.assistants.count(graph_id="whoami"), client.threads.count()) == (1, 0)


def test_an_assistant_s_context_and_configurable_are_the_same_values(client):
    one = client.assistants.create("whoami", context={"model": "big"})["assistant_id"]
    for model, change in (
        ("big", {"config": {"tags": ["t"]}}),
        ("huge", {"config": {"configurable": {"model": "huge"}}}),
        ("tiny", {"context": {"model": "tiny"}}),
    ):
        changed = client.assistants.update(one, **change)
        assert changed["context"] == changed["config"]["configurable"] == {"model": model}
        assert client.runs.wait(None, one, input={})["seen"]["context"]["model"] == model


def test_what_a_graph_looks_like(client):
    assert column(client.assistants.get_graph("nested_steps")["nodes"], "id") == ["__start__", "child", "__end__"]
    assert "child:second" in column(client.assistants.get_graph("nested_steps", xray=True)["nodes"], "id")
    assert "model" in client.assistants.get_schemas("whoami")["context_schema"]["properties"]
    assert client.assistants.get_subgraphs("nested_steps", recurse=True).keys() == {"child"}
    assert "tag" in client.assistants.get_subgraphs("nested_steps", "child")["child"]["input_schema"]["properties"]


def test_threads(client):
    chosen = str(uuid.uuid4())
    made = client.threads.create(thread_id=chosen, metadata={"a": 1}, ttl=60)
    assert (made["thread_id"], made["status"], made["metadata"]) == (chosen, "idle", {"a": 1})
    assert client.threads.create(thread_id=chosen, if_exists="do_nothing") == client.threads.get(chosen) == made
    assert client.threads.update(chosen, metadata={"b": 2})["metadata"] == {"a": 1, "b": 2}
    assert client.threads.update(chosen, metadata={"a": 3}, ttl=90, return_minimal=True) is None
    assert client.threads.get(chosen, include=["ttl"])["ttl"]["ttl_minutes"] == 90
    assert column(client.threads.search(metadata={"a": 3}), "thread_id") == [chosen]

    client.runs.wait(chosen, "chat", input=said("one"))
    copy = client.threads.copy(chosen)["thread_id"]
    client.threads.delete(chosen)
    with pytest.raises(errors.NotFoundError, match="thread"):
        client.threads.get(chosen)
    assert client.threads.prune([copy], strategy="keep_latest") == {"pruned_count": 1}
    assert [texts(state["values"]) for state in client.threads.get_history(copy)] == [["one", "one"]]
    assert client.threads.prune([copy]) == {"pruned_count": 1}
    assert client.threads.count() == 0


def test_state_and_history(client, tag):
    updates = [{"values": {"tag": tag, "log": ["given"]}, "as_node": "first"}]
    thread_id = client.threads.create(graph_id="steps", supersteps=[{"updates": updates}])["thread_id"]
    assert client.threads.get_state(thread_id)["next"] == ["second"]
    client.runs.wait(thread_id, "steps")
    newest, middle, oldest = client.threads.get_history(thread_id)
    assert client.threads.get_state(thread_id) == newest
    assert client.threads.get_state(thread_id, middle["checkpoint"])["next"] == ["third"]
    assert client.threads.get_state(thread_id, checkpoint_id=oldest["checkpoint_id"])["values"]["log"] == ["given"]
    assert client.threads.get_state(thread_id, select=["values.tag"]) == {"values": {"tag": tag}}
    for before in (middle["checkpoint_id"], middle["checkpoint"]):
        assert client.threads.get_history(thread_id, before=before) == [oldest]
    assert client.threads.get_history(thread_id, metadata={"source": "update"}, select=["next"]) == [
        {"next": ["second"]}
    ]

    fork = client.threads.update_state(
        thread_id, {"log": ["edited"]}, as_node="second", checkpoint=oldest["checkpoint"]
    )
    result = client.runs.wait(thread_id, "steps", checkpoint=fork["checkpoint"])
    assert result["log"] == ["given", "edited", f"third:{tag}"]


def test_background_runs(client):
    thread_id, announced = client.threads.create()["thread_id"], []
    run = client.runs.create(thread_id, "chat", input=said("hi"), metadata={"a": 1}, on_run_created=announced.append)
    run_id = run["run_id"]
    assert announced == [{"run_id": run_id, "thread_id": thread_id}]
    assert texts(client.runs.join(thread_id, run_id)) == ["hi", "hi"]
    assert client.runs.get(thread_id, run_id)["metadata"]["a"] == 1
    assert client.runs.list(thread_id, status="success", select=["run_id", "status"]) == [
        {"run_id": run_id, "status": "success"}
    ]
    replay = client.runs.join_stream(thread_id, run_id, last_event_id="-1", stream_mode="values")
    assert [texts(part.data) for part in replay if part.event == "values"] == [["hi"], ["hi", "hi"]]
    client.runs.delete(thread_id, run_id)
    assert client.runs.list(thread_id) == []

    batch = client.runs.create_batch([{"thread_id": thread_id, "assistant_id": "chat", "input": said(n)} for n in "ab"])
    assert texts(client.runs.join(thread_id, batch[1]["run_id"]))[-1] == "hi | a | b"


def test_the_thread_feed(client):
    thread_id = client.threads.create()["thread_id"]
    run_id = client.runs.create(thread_id, "chat", input=said("hi"))["run_id"]
    seen = []
    for part in client.threads.join_stream(thread_id, last_event_id="-", stream_mode="lifecycle"):
        seen += [(part.event, part.data)] if part.data else []
        if seen[-1:] == [("metadata", {"status": "run_done", "run_id": run_id})]:
            client.threads.delete(thread_id)  # which ends the feed
    assert [event for event, _ in seen] == ["metadata", "metadata", "error"]


@pytest.mark.parametrize(
    ("area", "method", "fields"),
    [
        ("assistants", "search", schema.AssistantSelectField),
        ("threads", "search", schema.ThreadSelectField),
        ("runs", "list", schema.RunSelectField),
        ("crons", "search", schema.CronSelectField),
    ],
)
def test_every_field_that_the_sdk_names_can_be_selected_and_no_other(client, area, method, fields):
    thread_id = client.runs.create(None, "chat", input=said("hi"), on_completion="keep")["thread_id"]
    client.crons.create("chat", schedule="0 3 29 2 *", enabled=False)
    find = functools.partial(getattr(getattr(client, area), method), *[thread_id] * (area == "runs"))
    assert tuple(find(select=list(typing.get_args(fields)))[0]) == typing.get_args(fields)
    with pytest.raises(errors.UnprocessableEntityError, match="select"):
        find(select=["misspelt"])


def test_cancelling(client, effects, tag):
    thread_id = client.threads.create()["thread_id"]
    with effects.holding(tag):
        running, *waiting = (client.runs.create(thread_id, "steps", input={"tag": tag})["run_id"] for _ in range(3))
        effects.reach(tag, "second")
        with pytest.raises(errors.ConflictError):
            client.runs.create(thread_id, "steps", input={"tag": tag}, multitask_strategy="reject")
        client.runs.cancel_many(thread_id=thread_id, run_ids=waiting[:1], action="rollback")
        client.runs.cancel_many(status="pending")
        client.runs.cancel(thread_id, running, wait=True)
    statuses = {run["run_id"]: run["status"] for run in client.runs.list(thread_id)}
    assert statuses == {running: "interrupted", waiting[1]: "interrupted"}


def test_streaming_pausing_and_failing(client, tag):
    parts = client.runs.stream(
        None, "nested_chat", input=said(tag), stream_mode="messages-tuple", stream_subgraphs=True
    )
    assert "".join(part.data[0]["content"] for part in parts if part.event.startswith("messages|child:")) == SPOKEN

    thread_id = client.threads.create()["thread_id"]
    *_, last = client.runs.stream(thread_id, "payment", input={"tag": tag}, version="v2")
    assert (last["type"], column(last["interrupts"], "value")) == ("values", [{"pay": 100}])
    assert client.runs.wait(thread_id, "payment", command={"resume": True})["log"] == ["paid:100"]

    with pytest.raises(Exception, match="ValueError"):
        client.runs.wait(None, "odd", input={"how": "raise"})
    with pytest.raises(httpx.HTTPStatusError, match="422"):
        client.runs.wait(None, "nothing", input={})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_thread_scoped_stream(client):
    with client.threads.stream(assistant_id="chat") as thread:
        thread.run.start(input=said("hi"))
        assert texts(thread.output) == ["hi", "hi"]
        assert "reply" in column(thread.agent.get_tree()["nodes"], "id")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_views_of_a_thread_scoped_stream(client, tag):
    def viewed(graph, input, view):
        with client.threads.stream(assistant_id=graph) as thread:
            thread.run.start(input=input)
            return list(view(thread))

    # The async client fills a message only while its list is being read.
    assert viewed("tokens", said(tag), lambda thread: ["".join(one.text) for one in list(thread.messages)]) == [SPOKEN]
    assert texts(viewed("chat", said("hi"), lambda thread: thread.values)[-1]) == ["hi", "hi"]
    assert viewed("nested_chat", said(tag), lambda thread: (one.graph_name for one in thread.subgraphs)) == ["child"]
    assert viewed("agent", said(f"send {tag}"), lambda thread: (one.name for one in thread.tool_calls)) == ["send"]
    mixed = viewed("tokens", said(tag), lambda thread: thread.interleave_projections(["values", "messages"]))
    assert [channel for channel, _ in mixed] == ["values", "messages", "values"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_answering_on_a_thread_scoped_stream(client, tag):
    with client.threads.stream(assistant_id="payment") as thread:
        thread.run.start(input={"tag": tag})
        list(thread.subscribe(["values"]))  # it ends at the interrupt
        assert column(thread.interrupts, "value") == [{"pay": 100}]
        thread.run.respond(True)
        assert thread.output["log"] == ["paid:100"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_is_refused(client, gateway, effects, tag):
    def code_of(call, *args, **options):
        with pytest.raises(errors.APIStatusError) as refusal:
            call(*args, **options)
        return refusal.value.status_code, refusal.value.body["code"]

    thread_id = client.threads.create()["thread_id"]
    with effects.holding(tag):
        client.runs.create(thread_id, "steps", input={"tag": tag})
        assert code_of(client.threads.copy, thread_id) == (409, "thread_busy")
    assert code_of(client.assistants.update, "chat", name="mine") == (403, "not_allowed")
    assert code_of(client.assistants.delete, "chat") == (403, "not_allowed")
    hook = {"input": said("hi"), "webhook": f"{gateway.url}/ok"}
    assert code_of(client.runs.create, None, "chat", **hook) == (422, "invalid_request")
    assert code_of(client.crons.create, "chat", schedule="0 3 29 2 *", **hook) == (422, "invalid_request")
    assert code_of(client.crons.create, "chat", schedule="0 3 29 2 * 0") == (422, "invalid_request")
    with (
        pytest.raises(websockets.InvalidStatus),
        client.threads.stream(assistant_id="chat", transport="websocket") as thread,
    ):
        thread.run.start(input=said("hi"))
        _ = thread.output


def test_crons(client):
    thread_id, end = client.threads.create()["thread_id"], datetime.now(UTC) + timedelta(days=3000)
    alone = client.crons.create("chat", schedule="0 3 29 2 *", input=said("hi"), metadata={"a": 1}, end_time=end)
    assert datetime.fromisoformat(alone["end_time"]) == end
    bound = client.crons.create_for_thread(thread_id, "chat", schedule="0 3 29 2 *", timezone="Asia/Tokyo")
    assert datetime.fromisoformat(bound["next_run_date"]).astimezone(UTC).strftime("%m-%d %H") == "02-28 18"
    assert client.crons.count() == 2
    assert column(client.crons.search(thread_id=thread_id), "cron_id") == [bound["cron_id"]]
    changed = client.crons.update(alone["cron_id"], schedule="0 4 29 2 *", enabled=False)
    assert changed["payload"]["input"] == said("hi")
    assert client.crons.search(enabled=False, select=["schedule"]) == [{"schedule": "0 4 29 2 *"}]
    client.crons.delete(alone["cron_id"])
    assert client.crons.count(metadata={"a": 1}) == 0


def test_the_store(client):
    client.store.put_item(["notes", "work"], "one", {"n": 1}, index=False, ttl=60)
    client.store.put_item(["notes", "home"], "two", {"n": 2})
    assert client.store.get_item(["notes", "work"], "one", refresh_ttl=True)["value"] == {"n": 1}
    assert column(client.store.search_items(["notes"], filter={"n": {"$gt": 1}})["items"], "key") == ["two"]
    assert client.store.list_namespaces(suffix=["work"]) == {"namespaces": [["notes", "work"]]}
    client.store.delete_item(["notes", "work"], "one")
    assert client.store.get_item(["notes", "work"], "one") is None
