"""A project's own routes, middleware and packages, and what browsers need."""

import httpx
from langgraph_sdk import get_sync_client

from tests.helpers import RUN, User, ok, refused, said, texts
from threadgate.app import create_app
from threadgate.settings import load_settings

WEBAPP = """
import asyncio
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Request
from langgraph_sdk import get_client
from threadgate.dependencies import CurrentCaller, Permission, ThreadAccess, requires, thread_values

async def failure(after=None):
    if after:
        await after.wait()
    try:
        await get_client().threads.search()
    except RuntimeError as error:
        return str(error)

@asynccontextmanager
async def lifespan(app):
    app.state.greeting = "hello"
    app.state.at_start = await failure()
    yield {"punctuation": "!"}

app = FastAPI(lifespan=lifespan)

@app.middleware("http")
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = request.app.state.greeting
    return response

@app.get("/careless")
@app.get("/health")
def careless(request: Request):
    return request.app.state.greeting + request.state.punctuation

@app.post("/relay")
async def relay(request: Request):
    method, path, body = await request.json()
    response = await get_client().http.client.request(method, path, json=body)
    return [response.status_code, response.json()]

@app.post("/leave")
async def leave():
    app.state.left = asyncio.Event()
    app.state.task = asyncio.create_task(failure(app.state.left))

@app.get("/health/failures")
async def failures():
    app.state.left.set()
    return [app.state.at_start, await failure(), await app.state.task]

@app.get("/me")
def me(caller: CurrentCaller):
    return caller.user_id

@app.get("/threads/{thread_id}/length")
async def length(request: Request, access: Annotated[ThreadAccess, requires(Permission.READ)]):
    return len((await thread_values(request, access))["messages"])
"""
DEEP = """
import os
from chats import Model
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

class Writer(Model):
    def _generate(self, messages, *args, **kwargs):
        if messages[-1].type != "human":
            return super()._generate(messages)
        arguments = {"file_path": f"/{messages[-1].text}.txt", "content": os.environ["FROM_ENV_FILE"]}
        answer = AIMessage("", tool_calls=[{"name": "write_file", "args": arguments, "id": messages[-1].text}])
        return ChatResult(generations=[ChatGeneration(message=answer)])

graph = create_deep_agent(Writer(), interrupt_on={"write_file": True})
"""


def test_a_project_with_its_own_app_under_a_prefix(launch, project):
    config = project(
        "chat",
        "calls_api",
        graphs={"deep": "my_package.deep:graph"},
        files={"webapp.py": WEBAPP, "src/my_package/deep.py": DEEP, "vars.env": "FROM_ENV_FILE=noted"},
        env="vars.env",
        http={"app": "./webapp.py:app", "mount_prefix": "/agent", "cors": {"allow_origins": ["https://app.example"]}},
    )
    gateway = launch(config=config, public_paths="/health,/health/failures")
    alice, bob, anonymous = User(gateway), User(gateway), httpx.Client(base_url=gateway.url)

    client = get_sync_client(url=f"{gateway.url}/agent", api_key=gateway.token(alice.name))
    path = f"/agent/threads/{client.threads.create()['thread_id']}"
    parts = list(client.runs.stream(path.rpartition("/")[2], "chat", input=said("hi")))
    assert texts(parts[-1].data) == ["hi", "hi"]
    assert alice.get(path).headers["x-stamp"] == "hello"
    assert ok(anonymous.get("/agent/openapi.json"))["servers"] == [{"url": "/agent"}]

    for own in ("/agent/careless", "/careless", "/agent/me", "/agent/health/../careless"):
        refused(anonymous.get(own), 401)
    assert ok(anonymous.get("/agent/health")) == ok(alice.get("/agent/careless")) == "hello!"
    assert ok(alice.get("/agent/me")) == alice.name
    assert ok(alice.get(f"{path}/length")) == 2
    refused(bob.get(f"{path}/length"), 404, "thread_not_found")
    refused(alice.but(permissions=[RUN]).get(f"{path}/length"), 403)

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (("https://app.example", "https://app.example"), ("https://other.example", None)):
        asked = anonymous.options("/agent/threads", headers=preflight | {"Origin": origin})
        refusal = anonymous.get(path, headers={"Origin": origin})
        assert {one.headers.get("access-control-allow-origin") for one in (asked, refusal)} == {allowed}
    exposed = alice.get(path, headers={"Origin": "https://app.example"}).headers["access-control-expose-headers"]
    assert {"content-location", "location", "x-pagination-next"} <= set(exposed.split(", "))

    def relayed(user, *call):
        return ok(user.post("/relay", json=call))

    assert [relayed(user, "GET", path, None)[0] for user in (alice, bob, alice.but(permissions=[RUN]))] == [
        200,
        404,
        403,
    ]
    status, result = relayed(alice, "POST", f"{path}/runs/wait", {"assistant_id": "chat", "input": said("more")})
    assert (status, texts(result)) == (200, ["hi", "hi", "more", "hi | more"])
    own_wait = ["POST", "/relay", ["POST", "/threads/SELF/runs/wait", {"assistant_id": "chat", "input": said("hi")}]]
    ((_, (status, _)),) = alice.thread("calls_api").wait({"calls": [own_wait]})["answers"]
    assert status == 409  # a route that a graph calls is under that graph's limits
    ok(alice.post("/leave"))
    at_start, in_public, left_behind = ok(anonymous.get("/health/failures"))
    assert "lifespan" in at_start and "THREADGATE_PUBLIC_PATHS" in in_public and "has ended" in left_behind

    deep = alice.thread("deep")
    for name in ("one", "two"):
        assert "__interrupt__" in deep.wait(said(name))
        decision = f"/approvals/{deep.pending()[0]['approval_id']}/decision"
        assert relayed(alice, "POST", decision, {"decision": "approve"})[0] == 403
        deep.join(ok(alice.decide(deep.pending()[0]))["run_id"])
    assert {name: "noted" in file["content"] for name, file in deep.state()["values"]["files"].items()} == {
        "/one.txt": True,
        "/two.txt": True,
    }


def test_browsers_are_shut_out_by_default(alice):
    assert "access-control-allow-origin" not in alice.get("/ok", headers={"Origin": "http://localhost:3000"}).headers


async def test_routes_added_to_create_app_need_a_token(gateway, project, monkeypatch):
    for name, value in gateway.environment.items():
        monkeypatch.setenv(name, value)
    app = create_app(load_settings(), project("steps"))
    app.get("/extra")(lambda: "mine")
    async with (
        app.state.threadgate.connected(),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http,
    ):
        refused(await http.get("/extra"), 401)
        assert ok(await http.get("/extra", headers=gateway.headers())) == "mine"
        assert ok(await http.post("/threads", headers=gateway.headers()))["status"] == "idle"
