"""Small graphs that show at start-up whether the patched LangGraph asks the door, and obeys it."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypedDict, cast

from langgraph.constants import START
from langgraph.errors import GraphDrained
from langgraph.func import task
from langgraph.graph import StateGraph
from langgraph.runtime import RunControl
from langgraph.types import Command, interrupt
from langsmith import tracing_context

from threadgate.langgraph_adapter.assumptions import ProbeSaver
from threadgate.langgraph_adapter.door import Door, current_door


class _State(TypedDict):
    log: Annotated[list[str], operator.add]


_EXPECTED = ["enter", "enter", "in_task", "enter", "in_subgraph", "caller", "may_go_on", "passes"]


class _Probe(Door):
    def __init__(self) -> None:
        super().__init__(ProbeSaver())
        self.seen: list[str] = []

    async def enter(self, configurable: dict[str, Any]) -> None:
        self.seen.append("enter")

    def enter_blocking(self, configurable: dict[str, Any]) -> None:
        self.seen.append("enter")

    async def find_cache_scope(self) -> None:
        pass

    def find_cache_scope_blocking(self) -> None:
        pass

    def task_ended(self, name: str, started: float, error: BaseException | None) -> None:
        self.seen.append(name)

    def may_go_on(self, metadata: Mapping[str, Any], writes: Sequence[Any], messages: Any, *, forking: bool) -> bool:
        self.seen.append("may_go_on")
        return True

    def may_take_over(self, metadata: Mapping[str, Any]) -> bool:
        return True

    def distrusts(self, metadata: Mapping[str, Any]) -> bool:
        return False

    def require_input_keys(self, keys: set[str]) -> None:
        pass

    def step_finished(self, messages: Any) -> None:
        pass

    def passes(self, breakpoint_id: str) -> bool:
        self.seen.append("passes")
        return False

    def rejects(self, task: str) -> bool:
        return False

    def is_gated(self) -> bool:
        return False


async def _observe_door() -> dict[str, bool]:
    """A node that calls a `@task` and a sync subgraph, and then a breakpoint that a resume must not pass."""

    def nothing(state: _State) -> None:
        return None

    subgraph = StateGraph(_State).add_node("in_subgraph", nothing).add_edge(START, "in_subgraph").compile()
    as_task: Any = task(name="in_task")

    def caller(state: _State) -> None:
        as_task(nothing)(state).result()
        subgraph.invoke(state)

    builder = StateGraph(_State).add_node(caller).add_node("gated", nothing)
    current_door.set(door := _Probe())
    saver: Any = door.saver
    graph = builder.add_edge(START, "caller").add_edge("caller", "gated").compile(saver, interrupt_before=["gated"])
    with tracing_context(enabled=False):
        await graph.ainvoke({"log": []}, {"configurable": {"thread_id": "probe"}})
        await graph.ainvoke(None, {"configurable": {"thread_id": "probe"}})
    return {f"a task would start unasked, since the door saw only {door.seen}": door.seen == _EXPECTED}


async def _observe_answers() -> dict[str, bool]:
    async def ask(state: _State) -> None:
        interrupt("changed")

    door = _Probe()
    saver: Any = door.saver
    graph = StateGraph(_State).add_node(ask).add_edge(START, "ask").compile(saver)
    config: Any = {"configurable": {"thread_id": "probe"}}
    with tracing_context(enabled=False):
        (asked,) = (await graph.ainvoke({"log": []}, config))["__interrupt__"]
        door.shown = {asked.id: "shown"}
        (again,) = (await graph.ainvoke(Command(resume={asked.id: True}), config))["__interrupt__"]
    return {"an answer would count for another value than was shown": again.id in door.withheld}


class _RejectingProbe(_Probe):
    def may_go_on(self, metadata: Mapping[str, Any], writes: Sequence[Any], messages: Any, *, forking: bool) -> bool:
        self.seen.append("fork" if forking else "may_go_on")
        return True

    def rejects(self, task: str) -> bool:
        return "|ask:" in task


async def _observe_loop_states() -> dict[str, bool]:
    """loops.py compares a loop's `status`, and a checkpoint's `source`, with LangGraph's words for them."""

    async def nothing(state: _State) -> None:
        return None

    async def ask(state: _State) -> None:
        interrupt("?")

    subgraph = StateGraph(_State).add_node(ask).add_edge(START, "ask").compile()
    builder = StateGraph(_State).add_node("asks", subgraph).add_node("beside", nothing).add_node("behind", nothing)
    door, control = _RejectingProbe(), RunControl()
    saver: Any = door.saver
    graph = builder.add_edge(START, "asks").add_edge(START, "beside").add_edge("asks", "behind").compile(saver)
    rejected, stopped, drained = (cast(Any, {"configurable": {"thread_id": name}}) for name in "abc")
    current_door.set(door)
    control.request_drain()
    with tracing_context(enabled=False):
        await graph.ainvoke({"log": []}, stopped, interrupt_before=["asks"])
        held_tasks = [len(stop.tasks) for stop in door.stops.values()]
        await graph.ainvoke({"log": []}, rejected)
        paused = await saver.aget_tuple(rejected)
        await graph.ainvoke(None, rejected)
        await graph.ainvoke(None, paused.config)
        with suppress(GraphDrained):
            await graph.ainvoke({"log": []}, drained, control=control)
    return {
        "a graph would go on after a rejection in its subgraph": "behind" not in door.seen,
        "a breakpoint would claim the nodes beside it": held_tasks == [1],
        "a fork would pass for a resume": "fork" in door.seen,
        "a hand-over would pass for the end of a subgraph": door.drained,
    }


DOOR_PROBES = _observe_door, _observe_answers, _observe_loop_states
