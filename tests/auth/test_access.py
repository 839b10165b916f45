"""Promise 1: nobody sees or touches a thread that is not theirs."""

import json
import uuid
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI, Response
from fastapi.routing import iter_route_contexts

import threadgate
from tests.helpers import ADMIN, APPROVE, DELETE, READ, RESUME, RUN, User, ok, refused, said, unique
from threadgate.app import _include_routes
from threadgate.http.routing import GuardedRoute, guarded_router
from threadgate.project.manifest import HttpSection
from threadgate.settings import Settings

ALL = [READ, RUN, RESUME, APPROVE, DELETE]
INPUT = {"assistant_id": "chat", "input": said("hello")}
ITEM = {"namespace": ["notes"], "key": "k"}
CONTINUE = {"id": 1, "method": "run.start", "params": {"assistant_id": "payment"}}
CRON = {**INPUT, "schedule": "0 0 1 1 *"}

# Each row: method, route, body, the permissions of which one is enough, and the status that it then has.
ON_A_THREAD = [
    ("GET", "/threads/{thread_id}", None, [READ], 200),
    ("PATCH", "/threads/{thread_id}", {"metadata": {"a": 1}}, [RUN], 200),
    ("DELETE", "/threads/{thread_id}", None, [DELETE, ADMIN], 204),
    ("GET", "/threads/{thread_id}/retention", None, [READ], 200),
    ("GET", "/threads/{thread_id}/export", None, [READ], 200),
    ("PATCH", "/threads/{thread_id}", {"ttl": {"ttl": 600}}, [DELETE], 200),
    ("PUT", "/threads/{thread_id}/closed", None, [DELETE], 204),
    ("DELETE", "/threads/{thread_id}/closed", None, [DELETE], 204),
    ("PUT", "/threads/{thread_id}/hold", None, [ADMIN], 204),
    ("DELETE", "/threads/{thread_id}/hold", None, [ADMIN], 204),
    ("GET", "/threads/{thread_id}/state", None, [READ], 200),
    ("GET", "/threads/{thread_id}/state/{checkpoint_id}", None, [READ], 200),
    ("POST", "/threads/{thread_id}/state/checkpoint", {}, [READ], 200),
    ("POST", "/threads/{thread_id}/state", {"values": {"amount": 1}}, [APPROVE], 200),
    ("GET", "/threads/{thread_id}/history", None, [READ], 200),
    ("POST", "/threads/{thread_id}/history", {}, [READ], 200),
    ("POST", "/threads/{thread_id}/runs", INPUT, [RUN], 200),
    ("POST", "/threads/{thread_id}/runs/wait", INPUT, [RUN], 200),
    ("POST", "/threads/{thread_id}/runs/stream", INPUT, [RUN], 200),
    ("POST", "/threads/{thread_id}/runs/wait", {"assistant_id": "payment"}, [RESUME], 200),
    ("POST", "/threads/{thread_id}/runs/wait", {"assistant_id": "payment", "command": {"resume": 1}}, [APPROVE], 200),
    ("POST", "/threads/{thread_id}/runs/wait", {"assistant_id": "payment", "command": {"goto": "pay"}}, [APPROVE], 200),
    ("POST", "/threads/{thread_id}/runs/crons", CRON, [RUN], 200),
    ("POST", "/runs/batch", [{**INPUT, "thread_id": "{thread_id}"}], [RUN], 200),
    ("DELETE", "/threads/{thread_id}/runs/{run_id}", None, [DELETE], 204),
    ("GET", "/threads/{thread_id}/runs", None, [READ], 200),
    ("GET", "/threads/{thread_id}/runs/{run_id}", None, [READ], 200),
    ("GET", "/threads/{thread_id}/runs/{run_id}/join", None, [READ], 200),
    ("GET", "/threads/{thread_id}/runs/{run_id}/stream", None, [READ], 200),
    ("GET", "/threads/{thread_id}/stream", None, [READ], 200),
    ("POST", "/threads/{thread_id}/stream/events", {"channels": ["values"]}, [READ], 200),
    ("POST", "/threads/{thread_id}/commands", CONTINUE, [RESUME], 200),
    ("GET", "/runs/{run_id}/stream", None, [READ], 200),
    ("POST", "/threads/{thread_id}/runs/{run_id}/cancel", None, [RUN], 202),
    ("POST", "/runs/cancel", {"thread_id": "{thread_id}", "status": "all"}, [RUN], 204),
    ("GET", "/threads/{thread_id}/grants", None, [READ], 200),
    ("PUT", "/threads/{thread_id}/grants/{user_id}", {"permissions": ["read"]}, [RUN], 200),
    ("DELETE", "/threads/{thread_id}/grants/{user_id}", None, [RUN], 204),
    ("GET", "/approvals/{approval_id}", None, [READ, APPROVE], 200),
    ("POST", "/approvals/{approval_id}/decision", {"decision": "approve"}, [APPROVE], 200),
]
ON_AN_ASSISTANT = [
    ("GET", "/assistants/{assistant_id}", None, [READ], 200),
    ("PATCH", "/assistants/{assistant_id}", {"name": "new"}, [RUN], 200),
    ("DELETE", "/assistants/{assistant_id}", None, [DELETE], 204),
    ("POST", "/assistants/{assistant_id}/versions", {}, [READ], 200),
    ("POST", "/assistants/{assistant_id}/latest", {"version": 1}, [RUN], 200),
    ("GET", "/assistants/{assistant_id}/graph", None, [READ], 200),
    ("GET", "/assistants/{assistant_id}/schemas", None, [READ], 200),
    ("GET", "/assistants/{assistant_id}/subgraphs", None, [READ], 200),
    ("GET", "/assistants/{assistant_id}/subgraphs/{namespace}", None, [READ], 200),
    ("PUT", "/assistants/{assistant_id}/share", None, [ADMIN], 204),
    ("DELETE", "/assistants/{assistant_id}/share", None, [ADMIN], 204),
]
ON_A_CRON = [
    ("GET", "/runs/crons/{cron_id}", None, [READ], 200),
    ("PATCH", "/runs/crons/{cron_id}", {"schedule": "0 0 2 1 *"}, [RUN], 200),
    ("DELETE", "/runs/crons/{cron_id}", None, [DELETE], 204),
]
COPY = ("POST", "/threads/{thread_id}/copy", None, [READ], 200)  # takes RUN as well
ON_ONES_OWN = [
    ("POST", "/runs/crons", CRON, [RUN], 200),
    ("POST", "/runs/crons/search", {}, [READ], 200),
    ("POST", "/runs/crons/count", {}, [READ], 200),
    ("POST", "/threads", {}, [RUN], 200),
    ("PUT", "/tasks/{business_type}/{task_id}", None, [RUN], 200),
    ("POST", "/threads/search", {}, [READ], 200),
    ("POST", "/threads/count", {}, [READ], 200),
    ("POST", "/runs", INPUT, [RUN], 200),
    ("POST", "/runs/wait", INPUT, [RUN], 200),
    ("POST", "/runs/stream", INPUT, [RUN], 200),
    ("GET", "/approvals", None, [READ, APPROVE], 200),
    ("POST", "/assistants", {"graph_id": "chat"}, [RUN], 200),
    ("POST", "/assistants/search", {}, [READ], 200),
    ("POST", "/assistants/count", {}, [READ], 200),
    ("PUT", "/store/items", {**ITEM, "value": {}}, [RUN], 204),
    ("GET", "/store/items?namespace=notes&key=k", None, [READ], 200),
    ("DELETE", "/store/items", ITEM, [DELETE], 204),
    ("POST", "/store/items/search", {}, [READ], 200),
    ("POST", "/store/namespaces", {}, [READ], 200),
    ("GET", "/caller", None, [*ALL, ADMIN], 200),
    ("POST", "/threads/prune", {"thread_ids": []}, [DELETE, ADMIN], 200),
    ("POST", "/threads/delete", {"all": True}, [DELETE], 200),
    ("GET", "/export", None, [READ], 200),
    ("GET", "/admin/holds", None, [ADMIN], 200),
    ("DELETE", "/admin/users/{user_id}", None, [ADMIN], 200),
    ("GET", "/audit", None, [ADMIN], 200),
    ("GET", "/usage", None, [ADMIN], 200),
    ("GET", "/admin/threads", None, [ADMIN], 200),
    ("GET", "/admin/blocks", None, [ADMIN], 200),
    ("PUT", "/admin/blocks/{kind}/{name}", None, [ADMIN], 204),
    ("DELETE", "/admin/blocks/{kind}/{name}", None, [ADMIN], 204),
]
PUBLIC = {
    ("GET", path)
    for path in ("/ok", "/ready", "/info", "/metrics", "/console", "/console/{name}", "/docs", "/docs/{name}")
}
ERASE_TENANT = ("DELETE", "/admin/tenants/{tenant_id}")  # see privacy/test_erasure.py
TABLE = ON_A_THREAD + ON_AN_ASSISTANT + ON_A_CRON + ON_ONES_OWN


def rows(table):
    return pytest.mark.parametrize("row", table, ids=lambda row: f"{row[0]} {row[1]} {row[3][0]}")


def scene(owner, row):
    """What the route's path needs, all of it the owner's."""
    names = dict.fromkeys(["user_id", "business_type", "task_id", "namespace", "name"], unique()) | {"kind": "users"}
    if row in ON_AN_ASSISTANT:
        names["assistant_id"] = ok(owner.post("/assistants", json={"graph_id": "chat"}))["assistant_id"]
    if row in ON_A_CRON:
        names["cron_id"] = ok(owner.post("/runs/crons", json=CRON))["cron_id"]
    if row in (*ON_A_THREAD, COPY):
        thread = owner.thread("payment")
        thread.wait({"tag": unique()})
        run_id = thread.start(after_seconds=600) if row[1].endswith("cancel") else thread.runs()[0]["run_id"]
        (approval,) = thread.pending()
        names |= {"thread_id": thread.id, "run_id": run_id}
        names |= {name: approval[name] for name in ("approval_id", "checkpoint_id")}
    return names


def call(http, row, names):
    method, path, body, _, _ = row
    body = json.loads(json.dumps(body).replace("{thread_id}", names.get("thread_id", "")))
    with http.stream(method, path.format(**names), json=body) as response:
        if response.is_error or not path.startswith("/threads/{thread_id}/stream"):  # those never end
            response.read()
    return response


def everything_about(owner, names):
    if "cron_id" in names:
        return ok(owner.get(f"/runs/crons/{names['cron_id']}"))
    if "thread_id" not in names:
        return ok(owner.get(f"/assistants/{names['assistant_id']}"))
    paths = [f"/threads/{names['thread_id']}{part}" for part in ("", "/history", "/runs", "/grants")]
    return [ok(owner.get(path)) for path in (*paths, "/approvals")]


def test_the_table_has_every_route(gateway):
    """It reads the routers too, because the OpenAPI document lacks those with `include_in_schema=False`."""
    app = FastAPI()
    _include_routes(app, Settings(), HttpSection())
    routes = [one for one in iter_route_contexts(app.routes) if isinstance(one.original_route, GuardedRoute)]
    served = {(method, one.path_format) for one in routes for method in one.methods}
    document = ok(gateway.client().get("/openapi.json"))  # with any route that was added past `_include_routes`
    served |= {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert served == {(row[0], row[1].partition("?")[0]) for row in (*TABLE, COPY, ERASE_TENANT)} | PUBLIC


def test_a_route_without_a_permission_cannot_be_declared():
    async def leak() -> Response: ...

    with pytest.raises(TypeError, match="declares no permission"):
        guarded_router("test").get("/leak")(leak)


def test_only_one_file_makes_a_thread_access():
    """One that was made elsewhere would pass for a check that nobody has made."""
    package = Path(threadgate.__file__).parent
    makers = [file for file in package.rglob("*.py") if "ThreadAccess(" in file.read_text()]
    assert makers == [package / "threads" / "access.py"]


@rows(TABLE)
def test_only_the_matching_permission_works(alice, row):
    _, _, _, enough, status = row
    names = scene(alice, row)
    with httpx.Client(base_url=alice.gateway.url, verify=False) as anonymous:
        refused(call(anonymous, row, names), 401)
    for permission in {*ALL, ADMIN} - set(enough):
        refused(call(alice.but(permissions=[permission]).http, row, names), 403)
    refused(call(alice.but(permissions={*ALL, ADMIN} - set(enough)).http, row, names), 403)
    for permission in enough:
        assert call(alice.but(permissions=[permission]).http, row, scene(alice, row)).status_code == status


@rows([*ON_A_THREAD, COPY, *ON_AN_ASSISTANT, *ON_A_CRON])
def test_strangers_get_the_answer_of_an_id_that_does_not_exist(gateway, alice, row):
    names = scene(alice, row)
    before = everything_about(alice, names)
    unknown = names | {name: str(uuid.uuid4()) for name in names if name.endswith("_id")}
    powers = {"permissions": [*ALL, ADMIN], "roles": ["finance"]}
    strangers = [User(gateway, alice.name, "globex", **powers), User(gateway, unique(), "globex", **powers)]
    if ADMIN not in row[3]:
        strangers += [User(gateway), User(gateway, **powers)]
    for stranger in strangers:
        assert refused(call(stranger.http, row, names), 404) == refused(call(stranger.http, row, unknown), 404)
    assert everything_about(alice, names) == before


@rows([row for row in ON_A_THREAD if "/grants" not in row[1] and row[3] != [ADMIN]])
def test_a_grant_allows_only_what_it_names(alice, bob, row):
    _, _, body, enough, status = row
    names = scene(alice, row)
    grant = f"/threads/{names['thread_id']}/grants/{bob.name}"
    if READ not in enough:
        ok(alice.put(grant, json={"permissions": list(set(ALL) - set(enough))}))
        refused(call(bob.http, row, names), 403)
    ok(alice.put(grant, json={"permissions": enough[:1]}))
    must_name_it = isinstance(body, dict) and "resume" in body.get("command", {})
    assert call(bob.http, row, names).status_code == (409 if must_name_it else status)


def test_a_client_cannot_set_an_identity(alice, bob):
    theirs = alice.thread("whoami")
    theirs.wait({})
    before = theirs.history()
    forged = {
        **dict.fromkeys(["user_id", "langgraph_auth_user_id", "langgraph_auth_user"], alice.name),
        **dict.fromkeys(["tenant_id", "session_id", "run_id", "request_id", "__pregel_checkpointer"], "forged"),
        "thread_id": theirs.id,
        "checkpoint_ns": "forged",
        "model": "large",
    }
    mine = bob.but(session="s1").thread("whoami")
    mine.wait({})
    checkpoint = {"thread_id": theirs.id, "checkpoint_id": mine.state()["checkpoint_id"]}
    for body in (
        {"config": {"configurable": forged, "metadata": forged, **forged}},
        {"context": forged, "metadata": forged, "checkpoint": checkpoint},
    ):
        seen = mine.wait({}, headers={"X-Request-ID": "r1"}, **body)["seen"]
        assert seen["configurable"] == {
            "tenant_id": "acme",
            "user_id": bob.name,
            "session_id": "s1",
            "thread_id": mine.id,
            "run_id": mine.runs()[0]["run_id"],
            "request_id": "r1",
            "langgraph_auth_user_id": bob.name,
            "model": "large",
        }
        assert seen["context"] == {"user_id": bob.name, "thread_id": mine.id, "model": "large", "api_key": 0}
        assert (seen["server_user"], seen["metadata_user"]) == (bob.name, None)
        assert mine.state()["metadata"]["user_id"] == bob.name
    foreign = {"checkpoint": before[0]["checkpoint"]}
    assert ok(bob.post(f"{mine.path}/state/checkpoint", json=foreign))["values"] == {}
    assert mine.history(**foreign) == []
    refused(mine.send({}, **foreign), 404)
    assert theirs.history() == before


def test_a_run_is_found_only_under_its_own_thread(alice, bob):
    theirs, mine = alice.thread(), bob.thread()
    run_id = theirs.start(said("private"), after_seconds=600)
    for method, part in (("GET", ""), ("GET", "/join"), ("GET", "/stream"), ("POST", "/cancel")):
        refused(bob.http.request(method, f"{mine.path}/runs/{run_id}{part}"), 404, "run_not_found")
    ok(bob.post("/runs/cancel", json={"thread_id": mine.id, "run_ids": [run_id]}), 204)
    ok(bob.post("/runs/cancel", json={"status": "all"}), 204)
    assert theirs.run(run_id)["status"] == "pending"


def test_changing_a_thread_does_not_show_it_to_a_token_that_cannot_read(alice):
    thread = alice.thread()
    thread.wait(said("private"))
    writer = alice.but(permissions=[RUN])
    assert "private" not in writer.patch(thread.path, json={"metadata": {}}).text
    assert "private" not in writer.post("/threads", json={"thread_id": thread.id, "if_exists": "do_nothing"}).text
