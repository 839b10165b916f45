"""Chats whose replies compress about as badly as real text."""

import random
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

_seeded = random.Random(1)
_VOCABULARY = ["".join(_seeded.sample("abcdefghilmnoprstuw", _seeded.randint(2, 9))) for _ in range(5000)]


async def reply(state: MessagesState) -> dict[str, Any]:
    words = random.Random(state["messages"][-1].text).choices(_VOCABULARY, k=120)
    return {"messages": [AIMessage(" ".join(words))]}


chat = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
nested_chat = StateGraph(MessagesState).add_node("child", chat).add_edge(START, "child").compile()
