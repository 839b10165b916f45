"""Approved work that fails, in a node that catches the error and asks what to do."""

import asyncio

from effects import line, record
from gates import Request, graph_of
from langgraph.func import task
from langgraph.graph import START
from langgraph.types import interrupt
from payments import ask


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code, self.connection = code, object()


def charge(state):
    record(state["tag"], "charge")
    raise Declined(code=51)


async def charge_slowly(state):
    record(state["tag"], "charge")
    await asyncio.sleep(60)


async def decline_later(state):
    await asyncio.sleep(0.2)
    raise Declined(code=51)


def follow_up(error):
    return {"seen": [interrupt("what now?"), interrupt("sure?"), str(error), error.code]}


def catching(call):
    async def node(state):
        try:
            await call(state)
        except Declined as error:
            return follow_up(error)

    return line(Request, ask, ("catch", node))


def catch_in_thread(state):
    try:
        line(Request, charge).invoke(state)
    except Declined as error:
        return follow_up(error)


async def in_time(state):
    try:
        await asyncio.wait_for(task(charge_slowly)(state), 0.2)
    except TimeoutError:
        raise Declined(code=51) from None


async def lose_the_connection(state):
    try:
        await task(charge)(state)
    except Declined as error:
        interrupt(str(error.connection is None))


catches_task = catching(task(charge))
catches_subgraph = catching(line(Request, charge).ainvoke)
catches_sibling = catching(graph_of((START, "a"), (START, "b"), a=charge_slowly, b=decline_later).ainvoke)
catches_timeout = catching(in_time)
catches_in_thread = line(Request, ask, catch_in_thread)
catches_too_much = line(Request, ask, lose_the_connection)
