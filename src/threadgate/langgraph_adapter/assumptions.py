"""What LangGraph must store for a gate to hold. A change here would raise no error, so start-up looks for one."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterable
from typing import Annotated, Any, Self, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.graph import StateGraph
from langgraph.types import Command, Send, interrupt
from langsmith import tracing_context

from threadgate.langgraph_adapter.callers import caller_of, resuming_caller
from threadgate.langgraph_adapter.internals import DELTA_COUNTERS, INTERRUPT, NULL_TASK_ID, TASKS
from threadgate.langgraph_adapter.pending_work import due_nodes, is_state_field

# Runs a small graph. Its result says whether each assumption holds, under the words for what would go wrong if not.
Probe = Callable[[], Coroutine[Any, Any, dict[str, bool]]]


class _State(TypedDict):
    log: Annotated[list[str], DeltaChannel(lambda items, writes: [*items, *(one for many in writes for one in many)])]


async def broken_assumptions(probes: Iterable[Probe]) -> list[str]:
    """Run the probes, and return what would go wrong for each assumption that does not hold."""
    held: dict[str, bool] = {}
    try:
        for probe in probes:
            held |= await asyncio.create_task(probe(), context=contextvars.Context())
    except Exception as error:
        return [f"its probe failed with {error!r}"]
    return [consequence for consequence, holds in held.items() if not holds]


async def _observe_checkpoints() -> dict[str, bool]:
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


class ProbeSaver(InMemorySaver):
    def with_allowlist(self, extra_allowlist: Any) -> Self:
        """Like a run's saver. Under `LANGGRAPH_STRICT_MSGPACK` the stock one is copied, and a probe sees no copy."""
        return self


class _NotingSaver(ProbeSaver):
    """Notes which task each read and write is for, as a run's saver has to."""

    def __init__(self) -> None:
        super().__init__()
        self.writers: set[str | None] = set()
        self.resumers: set[str | None] = set()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        self.resumers.add(resuming_caller(config))
        return await super().aget_tuple(config)

    async def aput(self, config: RunnableConfig, *more: Any) -> RunnableConfig:
        self.writers.add(caller_of(config))
        return await super().aput(config, *more)


async def _observe_subgraph_calls() -> dict[str, bool]:
    """Two parallel tasks call one subgraph that has `checkpointer=True`, and are then resumed."""

    async def ask(state: _State) -> None:
        interrupt("?")

    subgraph = StateGraph(_State).add_node(ask).add_edge(START, "ask").compile(checkpointer=True)
    builder = StateGraph(_State).add_node("calls", subgraph)
    builder.add_conditional_edges(START, lambda state: [Send("calls", state)] * 2)
    saver = _NotingSaver()
    graph = builder.compile(saver)
    config: RunnableConfig = {"configurable": {"thread_id": "probe"}}
    with tracing_context(enabled=False):
        await graph.ainvoke({"log": []}, config)
        early = set(saver.resumers)
        tasks = {None, *(task.id for task in (await graph.aget_state(config)).tasks)}
        await graph.ainvoke(None, config)
    kept_apart = len(tasks) == 3 and early == {None} and saver.writers == saver.resumers == tasks
    return {"one answer would pass every call of a subgraph": kept_apart}


STORAGE_PROBES = _observe_checkpoints, _observe_subgraph_calls
