"""Factories that work only with a live token, only in a run, or only with the API."""

from typing import TypedDict

from effects import is_held, line, record
from langgraph.types import interrupt
from langgraph_sdk import get_client


class Order(TypedDict, total=False):
    tag: str


def ask(state):
    interrupt("pay?")


def pay(state, config):
    record(state["tag"], config["configurable"].get("token"))


def with_token(config):
    token = config["configurable"].get("token")
    if is_held(token):
        raise ConnectionError(f"the tool server refuses {token}")
    return line(Order, ask, pay)


async def with_client():
    await get_client().store.put_item(["visits"], "last", {})
    return line(Order, ask, pay)


async def with_lookup(config):
    thread_id, client = config["configurable"].get("thread_id"), get_client()
    await client.store.list_namespaces()
    if thread_id and (await client.threads.get(thread_id))["metadata"].get("reads_itself"):
        await client.threads.get_state(thread_id)
    return line(Order, ask, pay)
