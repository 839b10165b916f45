"""Puts the door into LangGraph, and proves at start-up that it is there."""

from importlib.metadata import version
from typing import Any

from langgraph.checkpoint.serde import jsonplus
from langgraph.prebuilt import tool_node as stock_tool_node
from langgraph.pregel import _messages, _runner, main

from threadgate.errors import StartupError
from threadgate.langgraph_adapter import model_events, objects, tasks, tool_node, validation
from threadgate.langgraph_adapter.assumptions import STORAGE_PROBES, broken_assumptions
from threadgate.langgraph_adapter.door_probes import DOOR_PROBES
from threadgate.langgraph_adapter.loops import GatedAsyncLoop, GatedSyncLoop
from threadgate.langgraph_adapter.postgres import StockSaver, StockStore

_REPLACED: list[tuple[Any, str, Any]] = [
    (main, "AsyncPregelLoop", GatedAsyncLoop),
    (main, "SyncPregelLoop", GatedSyncLoop),
    (main, "prepare_next_tasks", validation.prepare_tasks_to_look_at),
    (jsonplus, "_msgpack_default", objects.pack_object),
    (_runner, "arun_with_retry", tasks.arun_through_door),
    (_runner, "run_with_retry", tasks.run_through_door),
    (stock_tool_node, "_configs_for_tool_calls", tool_node.configs_for_tool_calls),
    (stock_tool_node.ToolNode, "_run_one", tool_node.run_one),
    (stock_tool_node.ToolNode, "_arun_one", tool_node.arun_one),
    (_messages.StreamMessagesHandler, "on_stream_event", model_events.on_stream_event),
    (_messages.StreamMessagesHandler, "on_llm_new_token", model_events.on_llm_new_token),
]
_SUBCLASSES = GatedAsyncLoop, GatedSyncLoop, StockSaver, StockStore


async def install_door() -> None:
    """Raises StartupError if this LangGraph would start a task, or pass a breakpoint, without asking the door."""
    for owner, name, replacement in _REPLACED:
        if not hasattr(owner, name):
            raise _unsupported(f"it has no {name}")
        setattr(owner, name, replacement)
    if idle := [name for ours in _SUBCLASSES for name in overriding_nothing(ours)]:
        raise _unsupported(f"it has no {idle[0]}")
    if broken := await broken_assumptions((*DOOR_PROBES, *STORAGE_PROBES)):
        raise _unsupported("; ".join(broken))


def overriding_nothing(subclass: type) -> list[str]:
    """The methods marked `@override` that LangGraph's classes lack. Nothing would call them, and nothing would fail."""
    ours = [one for one in subclass.__mro__ if one.__module__.startswith("threadgate.")]
    stock = {name for one in subclass.__mro__ if one not in ours for name in vars(one)}
    marked = {name for one in ours for name, member in vars(one).items() if hasattr(member, "__override__")}
    return sorted(marked - stock)


def _unsupported(reason: str) -> StartupError:
    return StartupError(
        f"Threadgate cannot gate the tasks of LangGraph {version('langgraph')}: {reason}."
        " Install a version of LangGraph that this release supports."
    )
