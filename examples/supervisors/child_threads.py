"""Pattern 3: each supplier has a buyer with its own thread, memory and approvals. Input: {"orders": {"north": 30}}."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from threadgate.graph import ChildFailed, child_thread

BUDGET = 100


class Account(TypedDict, total=False):
    amount: int
    spent: int


def buy(state: Account):
    spent = state.get("spent", 0) + state["amount"]
    if spent > BUDGET and not interrupt({"amount": state["amount"], "would_have_spent": spent}):
        return {}
    return {"spent": spent}


buyer = StateGraph(Account).add_node(buy).add_edge(START, "buy").compile()


class Purchasing(TypedDict, total=False):
    orders: dict[str, int]
    report: Annotated[dict[str, str], operator.or_]


def assign(state: Purchasing):
    return [Send("order", {"supplier": supplier, "amount": amount}) for supplier, amount in state["orders"].items()]


async def order(task: dict):
    try:
        account = await child_thread("buyer", task["supplier"], {"amount": task["amount"]})
    except ChildFailed as failure:
        return {"report": {task["supplier"]: failure.code}}
    return {"report": {task["supplier"]: f"{account.get('spent', 0)} spent so far"}}


graph = StateGraph(Purchasing).add_node(order).add_conditional_edges(START, assign, ["order"]).compile()
