"""Factories that work only with a live token, or only in a run."""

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
    await get_client().store.list_namespaces()
    return line(Order, ask, pay)
