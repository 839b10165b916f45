"""Pattern 1: searchers run side by side and write to one state. Input: {"question": "..."}."""

from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel

from threadgate.graph import Event, View, event, event_log, guard_loop, unique

# Stands in for search tools. The two sources overlap, as real ones do.
SOURCES = {
    "wiki": {"refunds": "Refunds take five days.", "shipping": "Shipping is free over 50."},
    "tickets": {"refunds": "Refunds take five days.", "invoices": "Invoices are sent monthly."},
}


class Finding(BaseModel):
    topic: str
    text: str


class State(TypedDict, total=False):
    question: str
    findings: Annotated[list[Finding], unique(Finding, key="topic")]
    events: Annotated[list[Event], event_log()]
    answer: str
    searches: dict[str, int]


def count(searches, source):
    searches[source] = searches.get(source, 0) + 1
    return searches


# Version 1 of the event held only the source's name. Old threads still have such events.
SEARCHES = View(
    "searches",
    initial={},
    handlers={("searched", 1): count, ("searched", 2): lambda searches, data: count(searches, data["source"])},
)


def relevant(state: State) -> list[Finding]:
    return [finding for finding in state["findings"] if finding.topic in state["question"].lower()]


def supervise(state: State):
    return {"searches": SEARCHES.read(state["events"])}


def delegate(state: State):
    if relevant(state):
        return "answer"
    return [Send("search", {"source": source, "question": state["question"]}) for source in SOURCES]


def search(task: dict):
    pages = SOURCES[task["source"]]
    found = [Finding(topic=topic, text=text) for topic, text in pages.items() if topic in task["question"].lower()]
    return {"findings": found, "events": event("searched", {"source": task["source"], "found": len(found)}, version=2)}


def answer(state: State):
    text = " ".join(finding.text for finding in relevant(state))
    return {"answer": text, "events": SEARCHES.snapshot(state["events"])}


def give_up(state: State):
    return {"answer": "Nothing was found.", "events": event("gave_up", state["question"])}


builder = StateGraph(State)
for node in (supervise, search, answer, give_up):
    builder.add_node(node)
builder.add_edge(START, "supervise")
builder.add_conditional_edges("supervise", delegate, ["search", "answer"])
builder.add_edge("search", "supervise")
builder.add_edge("answer", END)
builder.add_edge("give_up", END)
guard_loop(builder, "supervise", limit=3, on_limit="give_up", exits=["answer"])
graph = builder.compile()
