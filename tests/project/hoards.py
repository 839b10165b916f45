"""A graph with every way of holding state, each large enough to be stored as pieces."""

import asyncio
import hashlib
import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt


def noise(seed, size=1200):
    return hashlib.shake_128(repr(seed).encode()).hexdigest(size // 2)


def concatenate(items, batches):
    return sum(batches, items)


class Shared(TypedDict, total=False):
    notes: list[str]
    # What this turn does: any of "file", "child", "ask" and "hang".
    steps: str


class Hoard(Shared, total=False):
    items: Annotated[list[str], DeltaChannel(concatenate, snapshot_frequency=3)]
    # Few turns change it, so a fork inherits an old version.
    files: list[str]


class Diary(Shared, total=False):
    entries: Annotated[list[str], operator.add]


async def gather(state):
    notes = state.get("notes", [])
    filed = {"files": [*state.get("files", []), noise(("file", notes))]} if "file" in state["steps"] else {}
    return {"notes": [*notes, noise(notes)], "items": [noise(state.get("items"), 2200)], **filed}


async def note(state):
    return {"notes": [*state["notes"], noise(state["notes"])]}


async def pause(state):
    if "hang" in state["steps"]:
        await asyncio.sleep(120)
    if "ask" in state["steps"]:
        return {"notes": [*state["notes"], f"answer: {interrupt('go on?')}"]}


async def write_entry(state: Diary):
    return {"entries": [noise(state.get("entries"))]}


call = StateGraph(Shared).add_sequence([note, pause]).add_edge(START, "note").compile()
diary = StateGraph(Diary).add_node(write_entry).add_edge(START, "write_entry").compile(checkpointer=True)
hoard = (
    StateGraph(Hoard)
    .add_node(gather)
    .add_node(pause)
    .add_sequence([("diary", diary), ("child", call)])
    .add_edge(START, "gather")
    .add_conditional_edges("gather", lambda state: "diary" if "child" in state["steps"] else "pause")
    .compile()
)


async def chatter(state):
    return {"messages": [AIMessage(noise(state["messages"][-1].text, 800))]}


talk = StateGraph(MessagesState).add_node(chatter).add_edge(START, "chatter").compile()
nested_talk = StateGraph(MessagesState).add_node("child", talk).add_edge(START, "child").compile()


class Ledger(TypedDict, total=False):
    """Its fields are stored whole at different steps."""

    debits: Annotated[list[int], DeltaChannel(concatenate, snapshot_frequency=3)]
    credits: Annotated[list[int], DeltaChannel(concatenate, snapshot_frequency=5)]


async def book(state):
    return {name: [len(state[name])] for name in ("debits", "credits")}


ledger = StateGraph(Ledger).add_node(book).add_edge(START, "book").compile()


class Document(TypedDict):
    text: str
    steps: int
    edits: bool
    attachments: Annotated[list[str], DeltaChannel(concatenate)]


async def revise(state):
    return {"steps": state["steps"] - 1} | ({"text": state["text"] + "."} if state["edits"] else {})


revisions = (
    StateGraph(Document)
    .add_node(revise)
    .add_edge(START, "revise")
    .add_conditional_edges("revise", lambda state: "revise" if state["steps"] else END)
    .compile()
)
