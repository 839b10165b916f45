"""No request of one user makes a replica hold much more than one of the values that it is about."""

import threading
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import httpx
import psutil
import pytest

from tests.helpers import User, eventually, ok, sql
from tests.project.hoards import noise

MEGABYTE = 2**20


@contextmanager
def growing_less_than(megabytes, gateway):
    process, done = psutil.Process(gateway.process.pid), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    assert (max(sizes) - sizes[0]) / MEGABYTE < megabytes


@pytest.mark.parametrize("kind", ["one value", "many versions", "delta channel"])
def test_history_of_a_large_state(launch, project, kind):
    edits = kind == "many versions"
    config, size = project("revisions"), MEGABYTE if edits else 2 * MEGABYTE
    writer = launch(config=config)
    thread = User(writer).thread("revisions")
    large = {"attachments": [noise(0, size)]} if kind == "delta channel" else {"text": noise(0, size)}
    thread.wait(large | {"steps": 40, "edits": edits})
    reader = launch(config=config, url=writer.database_url)
    thread = thread.by(thread.user.but(reader))
    with growing_less_than(70, reader):
        assert thread.history(limit=40, select=["next"]) == [{"next": []}] + [{"next": ["revise"]}] * 39
        response = thread.user.post(f"{thread.path}/history", json={"limit": 100, "select": ["values.steps"]})
        assert [one["values"].get("steps") for one in ok(response)] == [*range(41), None]
        with thread.user.http.stream("GET", f"{thread.path}/history?limit=40") as response:
            assert sum(map(len, response.iter_bytes())) > 40 * size


@pytest.mark.parametrize("route", ["/runs/{}/stream", "/stream"])
def test_stalled_readers_of_large_events(launch, jobs, route):
    gateway = launch(config=jobs)
    alice, bob = User(gateway), User(gateway)
    thread = alice.thread("firehose")
    thread.share(bob, "read")
    run_id = thread.start({"count": 3, "size": 10 * MEGABYTE, "pause": 0.5}, stream_mode="custom")
    thread.join(run_id)
    path, from_start = thread.path + route.format(run_id), {"Last-Event-ID": "-1"}
    with growing_less_than(200, gateway):
        with ExitStack() as stalled:
            for _ in range(40):
                stalled.enter_context(alice.http.stream("GET", path, headers=from_start))
            assert [event.data.get("n") for event in thread.by(bob).replay(run_id)] == [None, 0, 1, 2]
        assert [event.data.get("n") for event in thread.replay(run_id)] == [None, 0, 1, 2]


def test_many_stalled_readers_of_smaller_events(launch, jobs):
    gateway = launch(config=jobs)
    alice, bob = User(gateway), User(gateway)
    thread = alice.thread("firehose")
    thread.share(bob, "read")
    run_id = thread.start({"count": 30, "size": 400_000, "pause": 0.01}, stream_mode="custom")
    thread.join(run_id)
    url, headers = f"{gateway.url}{thread.path}/runs/{run_id}/stream", gateway.headers(alice.name)
    with growing_less_than(200, gateway):
        with ExitStack() as stalled:
            http = stalled.enter_context(httpx.Client(limits=httpx.Limits(max_connections=None), timeout=60))
            for _ in range(300):
                stalled.enter_context(http.stream("GET", url, headers=headers | {"Last-Event-ID": "-1"}))
            assert [event.data.get("n") for event in thread.by(bob).replay(run_id)] == [None, *range(30)]
        assert [event.data.get("n") for event in thread.replay(run_id)] == [None, *range(30)]


_BULKY = """
from typing import TypedDict

from langgraph.graph import START, StateGraph


class Bulk(TypedDict):
    size: int
    text: str


async def fill(state):
    return {"text": "x" * state["size"]}


graph = StateGraph(Bulk).add_node(fill).add_edge(START, "fill").compile()
"""


@pytest.mark.parametrize("route", ["/runs/stream", "/runs/wait", "/stream"])
def test_stalled_readers_keep_nothing_of_the_runs_that_they_followed_live(launch, project, route):
    config = project(graphs={"bulky": "./bulky.py:graph"}, files={"bulky.py": _BULKY})
    gateway = launch(config=config, thread_cache_bytes=0)
    alice, size = User(gateway), 10 * MEGABYTE
    threads = [alice.thread("bulky") for _ in range(20)]
    body = {"assistant_id": "bulky", "input": {"size": size}, "stream_mode": "values"}
    with ExitStack() as stalled:
        responses = []
        with growing_less_than(200, gateway):
            for thread in threads:
                method, json = ("GET", None) if route == "/stream" else ("POST", body)
                responses.append(stalled.enter_context(alice.http.stream(method, thread.path + route, json=json)))
                if json is None:
                    ok(alice.post(f"{thread.path}/runs", json=body))
                eventually(lambda: not sql(gateway.database_url, "SELECT 1 FROM threads WHERE open_runs > 0"))
        *others, last = responses
        for response in others:
            response.close()
        assert any(got >= size for got in accumulate(chunk.count(b"x") for chunk in last.iter_bytes()))
