"""Streams behind a proxy, in numbers, and with a reader or a database that does not keep up."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import httpx
import psutil
import psycopg

from tests.faults.support import program
from tests.helpers import User, events_of, eventually, free_port, ok, refused, said, sql
from threadgate.streams.frames import HEARTBEAT

NGINX = """
daemon off; pid {folder}/pid; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}/1; proxy_temp_path {folder}/2; fastcgi_temp_path {folder}/3;
    uwsgi_temp_path {folder}/4; scgi_temp_path {folder}/5;
    # The default of 60 s is the one setting that is changed, so that the test need not be silent for minutes.
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {gateway}; proxy_read_timeout 8s; }} }}
}}
"""
MEGABYTE = 2**20


def test_nginx_neither_buffers_tokens_nor_closes_a_silent_stream(gateway, alice, effects, tag):
    thread, port = alice.thread("tokens"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        Path(folder, "nginx.conf").write_text(NGINX.format(folder=folder, port=port, gateway=gateway.url))
        body = {"assistant_id": "tokens", "input": said(tag), "stream_mode": "messages-tuple"}
        effects.hold(tag)
        with (
            program("nginx", "-e", "stderr", "-c", Path(folder, "nginx.conf"), port=port),
            alice.http.stream("POST", f"http://127.0.0.1:{port}{thread.path}/runs/stream", json=body) as response,
        ):
            lines = response.iter_lines()
            assert any('"w9 "' in line for line in lines)  # the model holds the rest back
            for _ in range(2):
                assert ": heartbeat" in lines
            effects.release(tag)
            assert any('"w19 "' in line for line in lines)


async def test_two_hundred_streams_on_a_pool_of_five(launch, jobs, effects, tag):
    running, watching = launch(2, config=jobs, database_pool_size=5)
    alice = User(running)
    thread = alice.thread("steps")
    effects.hold(tag)
    path = f"{thread.path}/runs/{thread.start({'tag': tag}, stream_mode='updates')}/stream"
    options = {"headers": watching.headers(alice.name), "limits": httpx.Limits(max_connections=None), "timeout": 60}
    async with httpx.AsyncClient(base_url=watching.url, **options) as http, contextlib.AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(http.stream("GET", path, headers={"Last-Event-ID": "-1"}))
            for _ in range(200)
        ]
        assert ok(await http.get(thread.path))["status"] == "busy"
        effects.release(tag)
        bodies = {body.replace(HEARTBEAT, b"") for body in await asyncio.gather(*(one.aread() for one in streams))}
    assert [body.count(b"event: updates") for body in bodies] == [3]


def test_memory_levels_off_when_a_reader_or_the_database_stalls(launch, jobs):
    gateway = launch(config=jobs)
    alice, process = User(gateway), psutil.Process(gateway.process.pid)
    flood = {"count": 1500, "size": 100_000, "pause": 0.08}  # 150 MB
    alice.thread("firehose").stream(flood | {"count": 100}, stream_mode="custom")
    at_rest, peak = process.memory_info().rss, []

    def has_ended(thread):
        peak.append(process.memory_info().rss)
        return sql(gateway.database_url, "SELECT 1 FROM threads WHERE thread_id = %s AND open_runs = 0", thread.id)

    thread = alice.thread("firehose")
    body = {"assistant_id": "firehose", "input": flood, "stream_mode": "custom"}
    with alice.http.stream("POST", f"{thread.path}/runs/stream", json=body) as unread:
        eventually(lambda: has_ended(thread), 90)
        assert max(peak) - at_rest < 100 * MEGABYTE
        assert [event.data.get("n") for event in events_of(unread)] == [None, *range(1500)]

    thread = alice.thread("firehose")
    with psycopg.connect(gateway.database_url) as slow:
        slow.execute("LOCK run_events IN SHARE MODE")
        run_id = thread.start(flood, stream_mode="custom")
        eventually(lambda: has_ended(thread) or gateway.logs(event="node_finished", run_id=run_id), 90)
    assert thread.join(run_id)["__error__"]["code"] == "event_backlog"
    assert max(peak) - at_rest < 200 * MEGABYTE


def test_a_users_open_streams_are_limited(launch, project):
    gateway = launch(config=project("chat"), max_streams_per_user=2)
    alice, bob = User(gateway), User(gateway)
    thread = alice.thread()
    run_id = thread.start(said("later"), after_seconds=3600)
    run, body = f"{thread.path}/runs/{run_id}", {"assistant_id": "chat", "input": said("hi")}
    with alice.http.stream("GET", f"{thread.path}/stream") as feed, alice.http.stream("GET", f"{run}/join") as join:
        assert (feed.status_code, join.status_code) == (200, 200)
        responses = [
            *map(alice.get, [f"{thread.path}/stream", f"{run}/join", f"{run}/stream", f"/runs/{run_id}/stream"]),
            *(alice.post(f"{at}/runs/{how}", json=body) for at in ("", thread.path) for how in ("wait", "stream")),
            alice.post(f"{thread.path}/stream/events", json={"channels": ["values"]}),
        ]
        for response in responses:
            assert "2 streams" in refused(response, 429, "too_many_open")
            assert response.headers["retry-after"]
        assert [one["run_id"] for one in thread.runs()] == [run_id]
        bob.thread().wait(said("hi"))
        thread.cancel(run_id)
    eventually(lambda: thread.send(said("hi")).is_success)
