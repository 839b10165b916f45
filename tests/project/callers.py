"""Graphs that call the API with the SDK's `get_client()`."""

import asyncio
import json
from typing import Any, TypedDict

import httpx
from effects import line, record, wait_while_held
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from langgraph_sdk import get_client

client = get_client()
left_behind = set()


class Calls(TypedDict, total=False):
    tag: str
    # Each is a method, a path and perhaps a body. SELF and THIS_RUN stand for the ids of the thread and the run.
    calls: list
    headers: dict
    answers: Any


class Tag(TypedDict):
    tag: str


async def call(state, config):
    ids, answers = config["configurable"], []
    text = json.dumps(state["calls"]).replace("SELF", ids["thread_id"]).replace("THIS_RUN", ids["run_id"])
    if tag := state.get("tag"):
        record(tag, "calling")
        await wait_while_held(tag)
    for method, path, *body in json.loads(text):
        response = await client.http.client.request(
            method, path, json=next(iter(body), None), headers=state.get("headers")
        )
        answers.append([response.status_code, response.json() if response.content else None])
    return {"answers": answers}


def ask(state):
    interrupt("go on?")


def call_in_own_loop(state):
    async def wait():
        return await get_client().runs.wait(None, "whoami", input={})

    return {"answers": asyncio.run(wait())["seen"]["server_user"]}


async def stream(state):
    given = {"messages": [{"type": "human", "content": state["tag"]}]}
    async for part in client.runs.stream(None, "tokens", input=given, stream_mode="messages-tuple"):
        if part.event == "messages":
            record(state["tag"], "token")


async def write_much(state):
    tag = state["tag"]

    async def write(number):
        await client.store.put_item(["imported"], str(number), {"tag": tag})
        await client.threads.create(metadata={"tag": tag})
        await client.assistants.create("chat", name=tag)
        await client.runs.create(None, "chat", input={"messages": [tag]}, after_seconds=600)
        record(tag, "written")

    async def keep_writing(first):
        for number in range(first, 2000, 40):
            await write(number)

    await asyncio.gather(*map(keep_writing, range(40)))


async def leave_client_behind(state):
    async def later(tag):
        await wait_while_held(tag)
        try:
            await client.store.put_item(["late"], tag, {})
        except (RuntimeError, httpx.HTTPError) as error:
            record(tag, type(error).__name__)
        else:
            record(tag, "served")

    left_behind.add(asyncio.create_task(later(state["tag"])))
    record(state["tag"], "left")
    await wait_while_held(f"{state['tag']}-node")


joins_after_gate = (
    StateGraph(Calls, input_schema=Tag)
    .add_node(ask)
    .add_node("beside", lambda state: None)
    .add_node("joined", lambda state: {"answers": "joined"})
    .add_edge(START, "ask")
    .add_edge(START, "beside")
    .add_edge(["ask", "beside"], "joined")
    .compile()
)
calls_api = line(Calls, call)
calls_api_when_approved = line(Calls, ask, call)
calls_api_in_own_loop = line(Calls, call_in_own_loop)
streams_from_api = line(Calls, stream)
leaves_client_behind = line(Calls, leave_client_behind)
writes_through_api = line(Calls, write_much)
