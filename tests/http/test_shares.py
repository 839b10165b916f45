"""Slow requests hold only their share of the connections, and stalled ones only their user's places."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from tests.helpers import ADMIN, User, eventually, ok, refused, said, sql, texts, unique
from threadgate.http import responses


def test_slow_requests_leave_connections_for_colleagues_other_tenants_and_runs(gateway):
    def stuck():
        query = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
        return len(sql(gateway.database_url, f"{query} AND query LIKE '%FROM%assistant_versions%'"))

    first, second, third = (unique() for _ in range(3))
    slow = []
    with ThreadPoolExecutor(30) as pool, psycopg.connect(gateway.database_url) as conn:
        conn.execute("LOCK assistant_versions")

        def crowd(tenant, users, until):
            for user in [User(gateway, tenant=tenant) for _ in range(users)]:
                slow.extend(pool.submit(user.post, "/assistants/count") for _ in range(4))
            eventually(lambda: stuck() >= until)

        crowd(first, 1, until=2)
        assert (ok(User(gateway, tenant=first).post("/threads/count")), stuck()) == (0, 2)
        crowd(first, 2, until=4)
        assert (ok(User(gateway, tenant=second).post("/threads/count")), stuck()) == (0, 4)
        crowd(second, 2, until=7)
        crowd(third, 2, until=7)
        assert (texts(User(gateway).thread().wait(said("hi"))), stuck()) == (["hi", "hi"], 7)
    assert {one.result().status_code for one in slow} == {200}


def test_stalled_readers_hold_up_only_their_own_users_reads(gateway, alice, bob):
    thread = alice.thread("odd")
    run_id = thread.start({"how": "fine", "tag": "x" * 8_000_000})
    thread.join(run_id)
    thread.share(bob, "read")

    def ask(path):
        conn = stack.enter_context(socket.socket())
        conn.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        conn.settimeout(30)
        conn.connect(("127.0.0.1", gateway.port))
        token = gateway.token(alice.name)
        conn.sendall(f"GET {thread.path}{path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
        return conn

    with ExitStack() as stack:
        stalled = [ask(path) for path in ("", "/state", "/export", f"/runs/{run_id}/join")]
        for conn in stalled:
            received = b""
            while b"xxxx" not in received:
                received += conn.recv(4096)
        waiting = ask("/grants")
        assert len(thread.by(bob).get()["values"]["tag"]) == 8_000_000
        assert texts(ok(alice.post("/runs/wait", json={"assistant_id": "chat", "input": said("hi")}))) == ["hi", "hi"]
        ok(User(gateway, permissions=[ADMIN]).put(f"/admin/blocks/users/{alice.name}"), 204)
        refused(alice.get(thread.path), 403, "blocked")
        stalled[0].close()
        # It had passed the token's check before the block, and has waited since.
        assert waiting.recv(4096).startswith(b"HTTP/1.1 403")


@pytest.mark.parametrize("message", [{"body": b"x" * 600_000}, {"body": b"x", "more_body": True}])
async def test_a_reader_that_holds_a_place_is_dropped_when_it_stalls(monkeypatch, message):
    monkeypatch.setattr(responses, "_STALL_SECONDS", 0)
    with pytest.raises(responses.BreakConnection):
        await responses.send_unless_stalled(lambda _: asyncio.Event().wait(), message)
