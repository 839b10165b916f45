"""Graphs that rely on what `langgraph dev` gives them."""

import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from typing import Annotated, Any

from chats import Model
from effects import line, record
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableLambda
from langgraph.config import get_config, get_store
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from langgraph_sdk.cache import cache_get, cache_set, swr
from pydantic import BaseModel, ConfigDict, Field, HttpUrl
from typing_extensions import TypedDict

IDS = "graph_id", "assistant_id", "thread_id", "run_id"


class Seen(TypedDict, total=False):
    seen: Any
    note: Any


class Careful(Seen, total=False):
    checked: bool


def shaped(config):
    """With `careful`, it has another node and another key."""
    given = config["configurable"]
    told = {
        "for_execution": given["__is_for_execution__"],
        "metadata": {key: config["metadata"].get(key) for key in ("of_thread", "of_run")},
        "ids": [key for key in IDS if key in given and config["metadata"].get(key) == given[key]],
        "tags": config["tags"],
        "recursion_limit": config["recursion_limit"],
        "ambient": get_config()["configurable"]["thread_id"] == given["thread_id"],
    }
    record(given["thread_id"], f"{told['for_execution']},{given.get('user_id')},{given.get('key')}")
    if not given.get("careful"):
        return line(Seen, ("tell", lambda state: {"seen": told}))

    def check(state):
        return {"checked": interrupt("sure?")}

    def leave(state):
        record(given["thread_id"] + "-edge", get_config()["configurable"].get("key"))
        return END

    builder = StateGraph(Careful).add_node(check).add_edge(START, "check").add_conditional_edges("check", leave)
    return builder.compile().with_config(config)


def look_at_labels(state, config):
    if state.get("note") == "ask":
        interrupt("go on?")
    return {"seen": {key: config["metadata"].get(key) for key in "abcd"}}


class Output(TypedDict, total=False):
    answer: str
    log: Annotated[list[str], operator.add]


class Whole(Output, total=False):
    question: str
    scratch: str


def think(state):
    return {"scratch": "hidden thought"}


def draft(state):
    return {"scratch": "hidden draft", "log": ["drafted"]}


def answer(state):
    if state["question"] == "ask":
        interrupt("go on?")
    return {"answer": "42"}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = "small"
    most: int = Field(1, alias="limit")


def look_at_context(state, config, runtime: Runtime[Strict]):
    return {"seen": [runtime.context.model, runtime.context.most, config["configurable"].get("other")]}


class Loose(TypedDict, total=False):
    model: str
    tenant_id: str


def show_context(state, runtime):
    return {"seen": runtime.context}


class Provider(Model):
    """Asked to, it also reports its chunks by itself, as some providers do."""

    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        how = messages[-1].text
        calls = [{"name": "send", "id": "c1", "args": '{"tag":', "index": 1}, {"args": '"x"}', "index": 1}]
        chunks = [AIMessageChunk("", id="from-provider")] if how == "with an id" else []
        chunks += [AIMessageChunk(word) for word in ("one ", "two ", "three")]
        chunks += [AIMessageChunk("", tool_call_chunks=[call]) for call in calls]
        for chunk in [ChatGenerationChunk(message=message) for message in chunks]:
            if how != "quietly" and run_manager:
                await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
            yield chunk


async def speak(state):
    return {"messages": [await (await Provider().astream_events(state["messages"], version="v3"))]}


async def first_cached(key, value):
    if await cache_get(key) is None:
        await cache_set(key, value)
    return await cache_get(key)


async def use_cache(state):
    """The note that was cached first under a plain key: here, by `swr`, and in a thread with no context."""

    async def load():
        return state["note"]

    with ThreadPoolExecutor() as pool:
        in_thread = await asyncio.wrap_future(pool.submit(asyncio.run, first_cached("in thread", state["note"])))
    loaded = await swr("note", load, fresh_for=timedelta(hours=1))
    return {"seen": [await first_cached("note", state["note"]), loaded.value, in_thread]}


async def caching_factory(config):
    key = await first_cached("key", config["configurable"].get("key"))
    return line(Seen, look_at_labels, ("tell", lambda state: {"seen": key}))


async def factory_with_store(config):
    """Keeps the first token that it is given."""
    given = config["configurable"]

    async def look_up(key):
        return await get_store().aget(("tokens",), key)

    if "token" in given and not await look_up("first"):
        await get_store().aput(("tokens",), "first", {"token": given["token"]}, index=False)
    found = await RunnableLambda(look_up).ainvoke("first")
    return line(Seen, ("tell", lambda state: {"seen": found.value["token"]})).with_config(config)


class Source(BaseModel):
    url: HttpUrl
    read_on: date


async def find_sources(state):
    source = Source(url="https://example.com/a", read_on="2025-01-02")
    await get_store().aput(("sources",), "a", {"source": source, "on": source.read_on, "tags": {"x"}}, index=False)
    return {"note": [source, source.url, *await get_store().asearch(("sources",))]}


def review_sources(state):
    source, url, item = state["note"]
    interrupt(item)
    return {"seen": [source.url.host, url.path, item.key]}


def show_token(state, config):
    interrupt("go on?")
    return {"seen": config["configurable"].get("github_token")}


def embed(texts):
    return [[float("cat" in text), float("dog" in text), 0.1] for text in texts]


stores_objects = line(Seen, find_sources, review_sources)
token_after_pause = line(Seen, show_token)
caches = line(Seen, use_cache)
caches_when_approved = line(Seen, ("ask", lambda state: interrupt("go on?") and None), use_cache)
labelled = line(Seen, look_at_labels)
discreet = (
    StateGraph(Whole, output_schema=Output).add_sequence([think, draft, answer]).add_edge(START, "think").compile()
)
strict_context = line(Seen, look_at_context, context_schema=Strict)
plain_context = line(Seen, show_context)
typed_context = line(Seen, show_context, context_schema=Loose)
model_events = line(MessagesState, speak)
