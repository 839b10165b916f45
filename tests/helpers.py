"""A user of the API, and ways to wait for things."""

import json
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg.rows import dict_row

from threadgate.db.functions import versioned

PROJECT = Path(__file__).parent / "project"
READ, RUN, RESUME, APPROVE, DELETE = (f"thread:{name}" for name in ("read", "run", "resume", "approve", "delete"))
ADMIN = "tenant:admin"
CLERK = [READ, RUN, RESUME]


def unique(prefix="x"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return result


def at_once(calls):
    calls = list(calls)
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def sql(url, query, *params):
    with psycopg.connect(url, autocommit=True, row_factory=dict_row) as conn:
        cursor = conn.execute(versioned(query), params or None)
        return cursor.fetchall() if cursor.description is not None else []


def tables_holding(url, text):
    """Looks in every column of every table, bytea too."""
    tables = [
        row["tablename"] for row in sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    ]
    query = " UNION ".join(
        f"SELECT '{table}' AS name FROM {table} AS t WHERE strpos(t::text, %(text)s) + strpos(t::text, %(hex)s) > 0"
        for table in tables
    )
    with psycopg.connect(url) as conn:
        return {name for (name,) in conn.execute(query, {"text": text, "hex": text.encode().hex()})}


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def refused(response, status, code=None):
    assert response.status_code == status, response.text
    body = response.json()
    assert body.keys() == {"detail", "code", "request_id"}
    assert code in (None, body["code"]), body
    return body["detail"]


def said(text):
    return {"messages": [{"type": "human", "content": text}]}


def texts(values):
    return [message["content"] for message in values["messages"]]


def assert_one_chain(history):
    assert [state["parent_checkpoint_id"] for state in history] == [s["checkpoint_id"] for s in history[1:]] + [None]


@dataclass
class Event:
    name: str
    data: object
    id: int | None


def events_of(response):
    assert response.status_code == 200, response.read()
    fields = {}
    for line in response.iter_lines():
        if line and not line.startswith(":"):
            name, _, value = line.partition(": ")
            fields[name] = value
        elif not line and fields:
            yield Event(fields["event"], json.loads(fields["data"]), int(fields["id"]) if "id" in fields else None)
            fields = {}


class Effects:
    """What the graphs in tests/project did outside the database, and a way to hold them inside a node."""

    def __init__(self, folder):
        self.folder = folder

    def of(self, tag):
        return [what for what, _ in self.with_pids(tag)]

    def with_pids(self, tag):
        file = self.folder / tag
        return (
            [(line.split()[0], int(line.split()[1])) for line in file.read_text().splitlines()] if file.exists() else []
        )

    def reach(self, tag, what, times=1):
        eventually(lambda: self.of(tag).count(what) >= times)

    def hold(self, tag):
        (self.folder / f"{tag}.hold").touch()

    def release(self, tag):
        (self.folder / f"{tag}.hold").unlink(missing_ok=True)

    @contextmanager
    def holding(self, tag):
        self.hold(tag)
        try:
            yield
        finally:
            self.release(tag)


class User:
    def __init__(self, gateway, name=None, tenant="acme", **claims):
        self.gateway, self.name, self.tenant, self.claims = gateway, name or unique("user"), tenant, claims
        self.http = gateway.client(self.name, tenant, **claims)
        self.get, self.post, self.put = self.http.get, self.http.post, self.http.put
        self.patch, self.delete = self.http.patch, self.http.delete

    def but(self, gateway=None, **claims):
        """The same person, with another token or through another replica."""
        return User(gateway or self.gateway, self.name, self.tenant, **self.claims | claims)

    def thread(self, graph="chat", **body):
        return Thread(self, ok(self.post("/threads", json=body))["thread_id"], graph)

    def inbox(self, **params):
        return ok(self.get("/approvals", params=params))

    def decide(self, approval, decision="approve", **body):
        return self.post(f"/approvals/{approval['approval_id']}/decision", json={"decision": decision, **body})


class Thread:
    def __init__(self, user, thread_id, graph):
        self.user, self.id, self.graph, self.path = user, thread_id, graph, f"/threads/{thread_id}"

    def by(self, user):
        return Thread(user, self.id, self.graph)

    def send(self, input=None, *, route="/runs/wait", headers=None, **body):
        body = {"assistant_id": self.graph, "input": input, **body}
        return self.user.post(self.path + route, json=body, headers=headers)

    def wait(self, input=None, **body):
        return ok(self.send(input, **body))

    def start(self, input=None, **body):
        return ok(self.send(input, route="/runs", **body))["run_id"]

    def resume(self, value, **body):
        return self.send(command={"resume": value}, **body)

    @contextmanager
    def streaming(self, input=None, **body):
        body = {"assistant_id": self.graph, "input": input, **body}
        with self.user.http.stream("POST", f"{self.path}/runs/stream", json=body) as response:
            yield events_of(response)

    def stream(self, input=None, **body):
        with self.streaming(input, **body) as events:
            return list(events)

    @contextmanager
    def rejoining(self, run_id, last_id=-1, **params):
        headers = {} if last_id is None else {"Last-Event-ID": str(last_id)}
        with self.user.http.stream(
            "GET", f"{self.path}/runs/{run_id}/stream", headers=headers, params=params
        ) as response:
            yield events_of(response)

    def replay(self, run_id, last_id=-1, **params):
        with self.rejoining(run_id, last_id, **params) as events:
            return list(events)

    def join(self, run_id):
        return ok(self.user.get(f"{self.path}/runs/{run_id}/join"))

    def run(self, run_id):
        return ok(self.user.get(f"{self.path}/runs/{run_id}"))

    def runs(self):
        return ok(self.user.get(f"{self.path}/runs", params={"limit": 1000}))

    def cancel(self, run_id, action="interrupt"):
        return ok(self.user.post(f"{self.path}/runs/{run_id}/cancel", params={"wait": 1, "action": action}))

    def get(self):
        return ok(self.user.get(self.path))

    def state(self, **params):
        return ok(self.user.get(f"{self.path}/state", params=params))

    def history(self, **body):
        return ok(self.user.post(f"{self.path}/history", json={"limit": 1000, **body}))

    def edit(self, values, **body):
        return self.user.post(f"{self.path}/state", json={"values": values, **body})

    def share(self, user, *permissions):
        return ok(self.user.put(f"{self.path}/grants/{user.name}", json={"permissions": permissions}))

    def pending(self, **params):
        return self.user.inbox(thread_id=self.id, status="pending", **params)
