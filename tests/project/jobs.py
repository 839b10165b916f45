import asyncio
import logging
import operator
import os
import signal
import sys
import threading
import warnings
from typing import Annotated, Any, TypedDict

import structlog
from effects import block_while_held, line, record, wait_while_held
from langgraph.config import get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime


class Job(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    tag: str
    how: str
    pause: float
    count: int
    size: int
    note: Any


async def first(state):
    record(state["tag"], "first")
    return {"log": [f"first:{state['tag']}"]}


async def second(state):
    tag = state["tag"]
    record(tag, "second")
    get_stream_writer()({"at": "second"})
    await asyncio.sleep(state.get("pause", 0))
    match state.get("how"):
        case "block":
            block_while_held(tag)
        case "kill":
            await wait_while_held(tag)
            os.kill(os.getpid(), signal.SIGKILL)
        case "stubborn":
            while True:
                try:
                    await wait_while_held(tag)
                    break
                except asyncio.CancelledError:
                    continue
        case _:
            await wait_while_held(tag)
    return {"log": [f"second:{tag}"]}


def third(state):
    record(state["tag"], "third")
    return {"log": [f"third:{state['tag']}"]}


async def spray(state):
    write = get_stream_writer()
    for number in range(state["count"]):
        write({"n": number, "padding": "x" * state.get("size", 0)})
        if number % 20 == 0:
            await asyncio.sleep(state.get("pause", 0))
    return {"log": ["sprayed"]}


async def again(state):
    return {"count": state.get("count", 0) + 1}


async def misbehave(state, config):
    match state["how"]:
        case "raise":
            raise ValueError(f"internal detail hunter2 {config['configurable'].get('api_key')}")
        case "exit":
            sys.exit(3)
        case "interrupt":
            raise KeyboardInterrupt
        case "bad-update":
            return {"log": 5}
    odd_values = {
        "nan": float("nan"),
        "nul": "a\x00b",
        "surrogate": "a\ud83db",
        "huge": 2**70,
        "large-float": 1e300,
        "object": threading.Lock(),
        "fine": "fine",
    }
    return {"note": odd_values[state["how"]]}


def shout(state):
    logging.getLogger("some.library").info("from logging %s", "\n{", extra={"user_id": "forged"})
    structlog.get_logger().info("from structlog", thread_id="forged")
    warnings.warn(f"from warnings {state['tag']}", stacklevel=1)
    print("from print")
    return {}


async def remember(state, runtime: Runtime):
    """Uses the store the careless way, with no user in the namespace."""
    seen = [item.key for item in await runtime.store.asearch(("notes",))]
    await runtime.store.aput(("notes",), state["tag"], {"text": state["tag"]})
    return {"note": sorted(seen)}


def recall(state, runtime: Runtime):
    return {"log": [runtime.store.get(("notes",), state["tag"]).value["text"]]}


steps = line(Job, first, second, third)
nested_steps = line(Job, ("child", steps))
fan_out = (
    StateGraph(Job)
    .add_node(first)
    .add_node(second)
    .add_node(third)
    .add_edge(START, "first")
    .add_edge(START, "second")
    .add_edge(["first", "second"], "third")
    .compile()
)
firehose = line(Job, spray)
forever = StateGraph(Job).add_node(again).add_edge(START, "again").add_edge("again", "again").compile()
odd = line(Job, misbehave)
noisy = line(Job, shout)
memory = line(Job, remember, recall)
