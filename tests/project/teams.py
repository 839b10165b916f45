"""Graphs on threadgate.graph whose nodes write whatever the input tells them to."""

from typing import Annotated, Any, TypedDict

from langchain_core.language_models import ParrotFakeChatModel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from threadgate.graph import Event, event_log, guard_loop, unique


class Note(BaseModel):
    id: int
    text: str = ""


class Board(TypedDict, total=False):
    write: dict[str, Any]
    notes: Annotated[list[Note], unique(Note, key="id")]
    events: Annotated[list[Event], event_log()]
    classes: list[str]


def write(state):
    return state["write"]


def look(state):
    return {"classes": sorted({type(note).__name__ for note in state["notes"]})}


board = StateGraph(Board).add_sequence([write, look]).add_edge(START, "write").compile()


class Attempts(TypedDict, total=False):
    tries: int
    gave_up: bool


def attempt(state):
    interrupt("Try?")
    return {"tries": state["tries"] + 1}


builder = StateGraph(Attempts).add_node(attempt).add_node("give_up", lambda state: {"gave_up": True})
builder.add_edge(START, "attempt").add_conditional_edges("attempt", lambda state: "attempt")
guard_loop(builder, "attempt", limit=3, on_limit="give_up")
stubborn = builder.compile()


async def echo(state):
    return {"messages": [await ParrotFakeChatModel().ainvoke(state["messages"])]}


uncounted = StateGraph(MessagesState).add_node(echo).add_edge(START, "echo").compile()
