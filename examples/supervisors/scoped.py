"""Pattern 2: a pricing worker never sees the card. Input: {"items": {"tea": 2}, "card": "4242..."}."""

from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from threadgate.graph import scoped_worker

PRICES = {"tea": 4, "kettle": 60}


class Pricing(TypedDict, total=False):
    items: dict[str, int]
    subtotal: int
    total: int


def add_up(state: Pricing):
    return {"subtotal": sum(PRICES[name] * count for name, count in state["items"].items())}


def discount(state: Pricing):
    granted = state["subtotal"] >= 100 and interrupt({"discount": 10, "on": state["subtotal"]})
    return {"total": state["subtotal"] - (10 if granted else 0)}


pricing = StateGraph(Pricing).add_sequence([add_up, discount]).add_edge(START, "add_up").compile()


class Quote(BaseModel):
    total: int = Field(gt=0)


class Order(TypedDict, total=False):
    items: dict[str, int]
    card: str
    total: int
    receipt: str


def confirm(state: Order):
    return {"receipt": f"{state['total']} on the card that ends in {state['card'][-4:]}"}


builder = StateGraph(Order)
builder.add_node("price", scoped_worker(pricing, reads=["items"], returns=Quote))
builder.add_node(confirm)
builder.add_edge(START, "price")
builder.add_edge("price", "confirm")
graph = builder.compile()
