"""Routes are FastAPI's own, behind guards that come before the body."""

import socket
from typing import Annotated

import httpx
import pytest
from fastapi import APIRouter, Depends, Response
from fastapi.routing import iter_route_contexts
from starlette.responses import PlainTextResponse

from tests.helpers import ADMIN, READ, RUN, ok, refused, said
from threadgate.app import create_app
from threadgate.errors import NotAllowed
from threadgate.http.guards import CallerWithRun
from threadgate.http.parts import Provided, Provider, by_class, provider_of
from threadgate.http.responses import reply
from threadgate.http.routing import guarded_router
from threadgate.http.shortcut import Shortcut, add_shortcuts
from threadgate.protocols.thread_scoped import routes as thread_scoped
from threadgate.runs.responses import RunResponder
from threadgate.runs.submission import RunSubmitter
from threadgate.settings import load_settings
from threadgate.threads.guards import ReadAccess
from threadgate.threads.models import ThreadPatch


@pytest.fixture
async def app(gateway, project, monkeypatch):
    for name, value in gateway.environment.items():
        monkeypatch.setenv(name, value)
    policy = {"threadgate.toml": '[graphs.transfer]\nreviewers = ["finance"]'}
    app = create_app(load_settings(), project("steps", "transfer", files=policy))
    async with app.state.threadgate.connected():
        yield app


@pytest.fixture
async def http(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        yield client


def refuse():
    raise NotAllowed("The extra check ran.")


def shortcuts(app):
    return {route.path for route in app.routes if isinstance(route, Shortcut)}


@pytest.mark.parametrize("where", ["nowhere", "parameter", "route", "include", "app"])
async def test_an_extra_dependency_runs_even_where_a_shortcut_is_asked_for(app, http, gateway, where):
    async def plain(caller: CallerWithRun, body: ThreadPatch) -> Response:
        return reply(body.metadata)

    async def checked(caller: CallerWithRun, body: ThreadPatch, _: Annotated[None, Depends(refuse)]) -> Response:
        return reply(body.metadata)

    extra = {name: [Depends(refuse)] if name == where else [] for name in ("route", "include", "app")}
    router, endpoint = guarded_router("test"), checked if where == "parameter" else plain
    router.post("/extra", dependencies=extra["route"])(endpoint)
    app.router.dependencies += extra["app"]
    app.include_router(router, dependencies=extra["include"])
    add_shortcuts(app, [endpoint])

    assert ("/extra" in shortcuts(app)) == (where == "nowhere")
    refused(await http.post("/extra"), 401)
    response = await http.post("/extra", json={"metadata": {"a": 1}}, headers=gateway.headers())
    if where == "nowhere":
        assert ok(response) == {"a": 1}
    else:
        assert refused(response, 403) == "The extra check ran."


@pytest.mark.parametrize("kind", ["starlette", "websocket", "mount", "plain router"])
def test_a_route_that_no_guard_checks_stops_start_up(gateway, project, monkeypatch, kind):
    async def leak(): ...

    router = APIRouter() if kind == "plain router" else guarded_router("test")
    add = {"starlette": router.add_route, "websocket": router.add_api_websocket_route, "mount": router.mount}
    add.get(kind, router.add_api_route)("/leak", leak)
    monkeypatch.setattr(thread_scoped, "router", router)
    for name, value in gateway.environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TypeError, match=r"Nothing would check access to .*/leak"):
        create_app(load_settings(), project("steps"))


async def test_a_route_need_not_validate_the_id_of_the_run_that_it_follows(app, http, gateway, alice):
    async def follow(access: ReadAccess, run_id: str, responder: Provided[RunResponder]) -> Response:
        return (await responder.follow_existing(access, run_id)).stream()

    router = guarded_router("test")
    router.get("/extra/{thread_id}/{run_id}")(follow)
    app.include_router(router)
    response = await http.get(f"/extra/{alice.thread().id}/latest", headers=gateway.headers(alice.name))
    assert refused(response, 422) == "run_id must be a UUID."


async def test_a_run_id_in_the_path_does_not_open_the_thread_to_a_past_reviewer(app, http, gateway, office, tag):
    async def report(access: ReadAccess, run_id: str) -> Response:
        return reply(access.thread_id)

    router = guarded_router("test")
    router.get("/extra/{thread_id}/{run_id}")(report)
    app.include_router(router)
    thread = office.request("transfer", {"tag": tag})
    run_id = office.decide(thread)["run_id"]
    clerk, reviewer = (one.http.headers for one in (office.clerk, office.reviewer))
    ok(await http.get(f"/extra/{thread.id}/{run_id}", headers=clerk))
    ok(await http.get(f"{thread.path}/runs/{run_id}", headers=reviewer))
    refused(await http.get(f"/extra/{thread.id}/{run_id}", headers=reviewer), 404, "thread_not_found")


async def test_the_busiest_routes_keep_their_shortcuts_and_can_be_overridden(app, http, gateway):
    assert shortcuts(app) == {"/threads", "/threads/search"} | {
        f"/threads/{{thread_id}}/{end}" for end in ("runs/wait", "runs/stream", "state", "history")
    }
    app.dependency_overrides[provider_of(RunSubmitter)] = refuse
    response = await http.post("/threads/any/runs/wait", json={"assistant_id": "steps"}, headers=gateway.headers())
    assert refused(response, 403) == "The extra check ran."


@pytest.mark.parametrize("body", ["", "[]", "null", "{", '{"assistant_id": 5, "stream_mode": "loud"}'])
def test_a_shortcut_refuses_a_body_as_fastapi_does(alice, body):
    path = alice.thread().path
    assert len({refused(alice.post(f"{path}/runs{end}", content=body), 422) for end in ("", "/wait", "/stream")}) == 1


def test_a_shortcut_refuses_a_query_as_fastapi_does(alice):
    path = alice.thread().path
    assert len({refused(alice.get(f"{path}/state{end}?subgraphs=maybe"), 422) for end in ("", "/1")}) == 1
    ok(alice.get(f"{path}/state?subgraphs="))


async def test_every_part_that_a_route_asks_for_exists(app):
    def asked_for(dependant):
        for one in dependant.dependencies:
            yield from [one.call.kind] if isinstance(one.call, Provider) else asked_for(one)

    dependants = [getattr(route, "dependant", None) for route in iter_route_contexts(app.routes)]
    kinds = {kind for dependant in dependants if dependant for kind in asked_for(dependant)}
    assert RunSubmitter in kinds
    assert kinds <= by_class(vars(app.state.threadgate).values()).keys()


async def test_head_is_answered_as_get_and_reaches_nothing_of_a_project_without_a_token(app, http, gateway):
    app.mount("/", PlainTextResponse("mine"))
    assert (await http.head("/ok")).headers["content-type"] == "application/json"
    assert (await http.head("/other")).status_code == (await http.head("/caller")).status_code == 401
    assert (await http.get("/other", headers=gateway.headers())).text == "mine"


@pytest.mark.parametrize("end", ["/runs/wait", "/runs", "/history"])
def test_a_refusal_does_not_wait_for_the_body(gateway, alice, bob, end):
    path = alice.thread().path + end
    callers = {401: "none", 403: gateway.token(alice.name, permissions=[ADMIN])}
    if end == "/history":  # a run's body says what access it needs
        callers[404] = gateway.token(bob.name)
    for status, token in callers.items():
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=10) as conn:
            head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: 100\r\n\r\n"
            conn.sendall(head.encode())
            assert conn.recv(4096).startswith(f"HTTP/1.1 {status}".encode())


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_its_content_type(alice, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    assert ok(alice.post("/threads", content='{"metadata": {"a": 1}}', headers=headers))["metadata"]["a"] == 1


def test_every_route_with_a_limit_holds_it_to_the_page_size(alice):
    user, document = alice.but(permissions=[READ, RUN, ADMIN]), ok(alice.get("/openapi.json"))
    thread = alice.thread()
    thread.wait(said("hi"))
    paged = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            model = document["components"]["schemas"].get(body.get("$ref", "").rpartition("/")[2], {})
            if "limit" in model.get("properties", ()):
                paged.append((method, path, {"json": {"limit": 1001}}))
            elif any(parameter["name"] == "limit" for parameter in operation.get("parameters", ())):
                paged.append((method, path, {"params": {"limit": 1001}}))
    assert len(paged) >= 14
    for method, path, options in paged:
        response = user.http.request(method, path.format(thread_id=thread.id, assistant_id="chat"), **options)
        assert refused(response, 422) == "limit: a page holds at most 1000 entries.", path
