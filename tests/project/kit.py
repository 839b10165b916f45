"""Graphs that use threadgate.graph."""

import asyncio
from dataclasses import asdict
from typing import Any, TypedDict

from effects import is_held, line, record, wait_while_held
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from threadgate.graph import child_thread, context, idempotency_key, once


class Work(TypedDict, total=False):
    tag: str
    key: str
    checks: bool
    twice: bool
    calls: list
    result: Any


async def pay(state):
    tag = state["tag"]

    async def charge_card():
        record(tag, "enter")
        await wait_while_held(f"{tag}-inside")
        if is_held(f"{tag}-declined"):
            raise PermissionError
        record(tag, "charge")
        await wait_while_held(f"{tag}-unrecorded")
        if is_held(f"{tag}-times-out"):
            raise TimeoutError
        return idempotency_key("charge", key=state.get("key"))

    async def ask_the_bank():
        return "found" if is_held(f"{tag}-bank-has-it") else None

    record(tag, "before")
    await wait_while_held(f"{tag}-before")
    options = {"key": state.get("key"), "check": ask_the_bank if state.get("checks") else None}
    for _ in range(2 if state.get("twice") else 1):
        receipt = await once("charge", charge_card, nothing_done_on=(PermissionError,), **options)
    record(tag, "after")
    await wait_while_held(f"{tag}-after")
    return {"result": receipt}


async def pay_then_ask(state):
    return {"result": [(await pay(state))["result"], interrupt("keep the receipt?")]}


@tool
def headers() -> dict:
    """What an outside service would be sent."""
    return context().headers()


def know(state):
    interrupt("go on?")
    return {"result": asdict(context()) | {"headers": headers.invoke({})}}


async def delegate(state):
    """`calls` is a list of rounds. Those of one round run at once."""
    record(state["tag"], "delegate")
    rounds = [await asyncio.gather(*(child_thread(*call) for call in calls)) for calls in state["calls"]]
    return {"result": [values for results in rounds for values in results]}


async def delegate_one(state):
    await child_thread(*state["calls"])


charge = line(Work, pay)
charge_then_ask = line(Work, pay_then_ask)
knows = line(Work, know)
boss = line(Work, delegate)
boss_of_each = (
    StateGraph(Work)
    .add_node(delegate_one)
    .add_conditional_edges(START, lambda state: [Send("delegate_one", {"calls": one}) for one in state["calls"]])
    .compile()
)
