"""Graphs whose gates rest on something that the requester can change: a draft in the store, or a key of the state."""

import itertools

from effects import line, record
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.func import task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from threadgate.graph import child_thread


class Order(MessagesState):
    tag: str
    amount: int


class Screened(Order):
    waived: bool


class Restated(Order):
    part: str


entries = itertools.count()


async def read_draft():
    return (await get_store().aget(("drafts",), "next")).value["amount"]


async def pay_draft(state):
    amount = await read_draft()
    interrupt({"pay": amount})
    record(state["tag"], amount)


async def through_task(state):
    await task(pay_draft)(state)


@tool
async def pay_tool(tag: str, drafted: bool) -> str:
    """Pay the draft, or do nothing."""
    if drafted:
        await pay_draft({"tag": tag})
    return "done"


async def call_tools(state):
    calls = [
        {"name": "pay_tool", "args": {"tag": state["tag"], "drafted": one}, "id": str(one)} for one in (True, False)
    ]
    return {"messages": [AIMessage("", tool_calls=calls)]}


async def through_edge(state):
    await pay_draft(state)
    return END


async def through_child(state):
    await child_thread("unreviewed_draft", "only", {"tag": state["tag"]})


async def ask_twice(state):
    amount = await read_draft()
    answers = interrupt({"pay": amount}), interrupt("sure?")
    record(state["tag"], "/".join(map(str, (amount, *answers))))


async def ask_other(state):
    interrupt("other?")


async def pay_what_child_approved(state):
    amount = await read_draft()
    await child_thread("transfer", "only", {"tag": f"{state['tag']}-child", "amount": amount})
    record(state["tag"], amount)


async def screen(state: Screened):
    if not state.get("waived"):
        interrupt({"pay": state["amount"]})
    record(state["tag"], state["amount"])
    return {"waived": False}


async def waive(state):
    return {"waived": True}


async def ask_on(state):
    interrupt("go on?")


def built_anew(part, amount):
    """Equal at each entry. These numbers share a slot, so their set keeps the order in which they were added."""
    return AIMessage(f"Pay {amount}") if part == "message" else set([amount, amount + 8][:: (-1) ** next(entries)])


async def restate(state: Restated):
    amount = await read_draft()
    interrupt({"pay": built_anew(state["part"], amount)})
    record(state["tag"], amount)


async def restate_for_child(state: Restated):
    amount = await read_draft()
    await child_thread(
        "asks_as_told", "only", {"tag": f"{state['tag']}-child", "request": built_anew(state["part"], amount)}
    )
    record(state["tag"], amount)


restated, restated_for_child = line(Restated, restate), line(Restated, restate_for_child)
draft = line(Order, pay_draft)
in_task = line(Order, through_task)
in_subgraph = line(Order, ("inner", draft))
in_edge = StateGraph(Order).add_conditional_edges(START, through_edge).compile()
in_tools = line(Order, call_tools, ("tools", ToolNode([pay_tool])))
in_child = line(Order, through_child)
asked_twice = line(Order, ask_twice)
for_child = line(Order, pay_what_child_approved)
beside = (
    StateGraph(Order)
    .add_node(pay_draft)
    .add_node(ask_other)
    .add_edge(START, "pay_draft")
    .add_edge(START, "ask_other")
    .compile()
)
waivable = StateGraph(Screened, input_schema=Order).add_node(screen).add_edge(START, "screen").compile()
waivable_by_edge = (
    StateGraph(Screened, input_schema=Order)
    .add_node(screen)
    .add_conditional_edges(START, lambda state: END if state.get("waived") else "screen")
    .compile()
)
waives = (
    StateGraph(Screened)
    .add_node(waive)
    .add_node(ask_on)
    .add_edge(START, "waive")
    .add_conditional_edges(START, lambda state: ["ask_on"] if state.get("amount") else [])
    .compile()
)
waivable_inside = line(Order, ("inner", line(Screened, screen, checkpointer=True)))
waives_inside = line(Order, ("inner", line(Screened, waive, checkpointer=True)))
