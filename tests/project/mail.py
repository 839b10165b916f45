"""A graph that is written for Agent Inbox."""

from typing import TypedDict

from effects import line, record
from langgraph.types import interrupt


class Mail(TypedDict, total=False):
    tag: str
    to: str
    may_accept: bool
    outcome: str


def review(state):
    allowed = {"allow_accept": state.get("may_accept", True), "allow_edit": True, "allow_respond": True}
    request = {"action_request": {"action": "send", "args": {"to": state["to"]}}, "config": allowed}
    (answer,) = interrupt([request])
    if answer["type"] in ("accept", "edit"):
        record(state["tag"], answer["args"]["args"]["to"] if answer["type"] == "edit" else state["to"])
    return {"outcome": answer["type"]}


mail = line(Mail, review)
