"""What LangGraph must store for a gate to hold. A change here would raise no error, so start-up looks for one."""

import asyncio
import contextvars
from typing import Annotated, Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.graph import StateGraph
from langgraph.types import Command, Send, interrupt
from langsmith import tracing_context

from threadgate.langgraph_adapter.internals import DELTA_COUNTERS, INTERRUPT, NULL_TASK_ID, TASKS
from threadgate.langgraph_adapter.pending_work import due_nodes, is_state_field


class _State(TypedDict):
    log: Annotated[list[str], DeltaChannel(lambda items, writes: [*items, *(one for many in writes for one in many)])]


async def broken_assumptions() -> list[str]:
    """Run a probe graph, and return what would go wrong for each assumption that does not hold."""
    try:
        held = await asyncio.create_task(_observe(), context=contextvars.Context())
    except Exception as error:
        return [f"its probe failed with {error!r}"]
    return [consequence for consequence, holds in held.items() if not holds]


async def _observe() -> dict[str, bool]:
    async def log(state: _State) -> _State:
        return {"log": ["ran"]}

    async def ask(state: _State) -> None:
        interrupt("?")

    builder = StateGraph(_State).add_node(log).add_node(ask).add_node("deferred", log, defer=True)
    builder.add_node("joined", log).add_edge(["log", "ask"], "joined")
    builder.add_edge(START, "log").add_edge("log", "deferred")
    builder.add_conditional_edges("log", lambda state: Send("ask", state))
    saver = InMemorySaver()
    graph = builder.compile(saver)
    config: RunnableConfig = {"configurable": {"thread_id": "probe"}}
    steer: Any = Command(update={"log": ["steered"]})
    with tracing_context(enabled=False):
        await graph.ainvoke({"log": []}, config)
        await graph.ainvoke(steer, config)
        paused = await saver.aget_tuple(config)
        await graph.aupdate_state(config, {"log": ["edited"]}, "joined")
    assert paused is not None
    writes, channels = paused.pending_writes or [], paused.checkpoint["channel_versions"]
    sources = [saved.metadata["source"] async for saved in saver.alist(config)]
    return {
        "a deferred node would outlive a rejection": due_nodes(paused.checkpoint) == {"deferred"},
        "a Send would outlive a rejection": bool(paused.checkpoint["channel_values"].get(TASKS)),
        "a join would outlive a rejection": list(filter(is_state_field, channels)) == ["log"],
        "a stored interrupt would not be seen": any(channel == INTERRUPT for _, channel, _ in writes),
        "anyone could replay a steering command": any(task_id == NULL_TASK_ID for task_id, _, _ in writes),
        "an edit or new input would pass for a step": (sources[0], sources[-1]) == ("update", "input"),
        "pruning would cut a DeltaChannel's history": "log" in dict[str, Any](paused.metadata).get(DELTA_COUNTERS, ()),
    }
