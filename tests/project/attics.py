"""A graph whose large values change in every way that real ones do. Each turn's `steps` say which."""

import asyncio
import operator
from typing import Annotated, Any, TypedDict

from hoards import concatenate, noise
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Send, interrupt
from pydantic import BaseModel


class Shelf(BaseModel):
    books: list[str] = []


class Attic(TypedDict, total=False):
    steps: str
    turns: Annotated[int, operator.add]
    messages: Annotated[list, add_messages]
    files: dict[str, str]
    window: list[str]
    text: str
    shelf: Shelf
    journal: Annotated[list[str], DeltaChannel(concatenate, snapshot_frequency=3)]


def changes(state, size):
    """What each word of `steps` writes. With `size`, it first fills the value with that many items."""
    turn, messages = state["turns"], state["messages"]
    items = [noise((turn, n), 600) for n in range(size or 1)]
    said = [
        kind([{"type": "text", "text": text}] if n % 3 else text, id=f"{turn}.{n}")
        for n, text in enumerate(items)
        for kind in [(AIMessage, HumanMessage)[n % 2]]
    ]
    text, files = state.get("text", ""), state.get("files", {})
    middle = len(text) // 2
    return {
        "say": {"messages": said},
        "trim": {"messages": [*(RemoveMessage(one.id) for one in messages[:1]), *said]},
        "reword": {"messages": [AIMessage(items[0], id=messages[len(messages) // 2].id)] if messages else said},
        "file": {"files": files | {f"{(turn * 7 + n) % 400}.txt": one for n, one in enumerate(items)}},
        "slide": {"window": state.get("window", [])[1:] + items},
        "insert": {"text": text[:middle] + "".join(items) + text[middle:]},
        "shelve": {"shelf": Shelf(books=state.get("shelf", Shelf()).books + items)},
        "log": {"journal": ["".join(items) * 8]},
    }


def change(state: Attic) -> dict[str, Any]:
    words = state["steps"].split()
    written: dict[str, Any] = {"turns": 1}
    for word, update in changes(state, next(map(int, filter(str.isdigit, words)), 0)).items():
        written |= update if word in words else {}
    if "mutate" in words and state["messages"]:
        first, last = state["messages"][0], state["messages"][-1]
        first.additional_kwargs.setdefault("seen", []).append(state["turns"])
        if isinstance(last.content, list):
            last.content[0]["text"] += "!"
        else:
            last.content += "!"
        # Without a write to its channel, LangGraph stores no new version of a value.
        written |= {"messages": written.get("messages", [])} if "quietly" not in words else {}
    if "recast" in words:
        # Each value is equal to the one before it.
        first, turn = state["messages"][0], state["turns"]
        first.response_metadata = dict([("score", (1, 1.0, True)[turn % 3]), ("rank", 0)][:: (1, -1)[turn % 2]])
        written["messages"] = [first]
    return written


def repeat(state: Attic):
    return {
        "messages": [AIMessage(state["messages"][-1].text[:50] if state["messages"] else "", id=f"r{state['turns']}")]
    }


async def hang(state: Attic):
    await asyncio.sleep(120)


def ask(state: Attic):
    return {"text": state.get("text", "") + interrupt("go on?")}


NODES = {"inner": "inner", "ask": "ask", "hang": "pause"}


def route(state: Attic):
    words = state["steps"].split()
    return [Send("repeat", state)] * ("send" in words) + [node for word, node in NODES.items() if word in words]


class Inner(TypedDict):
    messages: Annotated[list, add_messages]


def answer(state: Inner):
    return {"messages": [AIMessage("from inside", id=f"i{len(state['messages'])}")]}


attic = (
    StateGraph(Attic)
    .add_node(change)
    .add_node(repeat)
    .add_node(ask)
    .add_node("pause", hang)
    .add_node("inner", StateGraph(Inner).add_node(answer).add_edge(START, "answer").compile())
    .add_edge(START, "change")
    .add_conditional_edges("change", route)
    .compile()
)
