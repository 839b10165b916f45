"""Finds the nodes of a graph that call `interrupt()`, by reading their code. Nothing is run."""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.runnables import Runnable
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import interrupt

from threadgate.langgraph_adapter.tasks import MIDDLEWARE_MODULE

# Their own code asks nobody, apart from LangChain's middleware and the demo. What they wrap may.
_LIBRARIES = {
    "langchain",
    "langchain_core",
    "langgraph",
    "langsmith",
    "pydantic",
    "threadgate",
    *sys.stdlib_module_names,
}
_MOST_OBJECTS = 2000


def stops_in(graph: Pregel[Any, Any, Any, Any]) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The path of each node that may stop the graph, and whether that is at a breakpoint."""
    for name, node in graph.nodes.items():
        if name == "__start__":
            continue
        if any(nodes == "*" or name in nodes for nodes in (graph.interrupt_before_nodes, graph.interrupt_after_nodes)):
            yield (name,), True
        if _reaches_interrupt(node.bound):
            yield (name,), False
        for subgraph in node.subgraphs:
            if isinstance(subgraph, Pregel):
                yield from (((name, *path), is_breakpoint) for path, is_breakpoint in stops_in(subgraph))


def _reaches_interrupt(start: Any) -> bool:
    waiting, seen = [start], {id(start): start}
    while waiting and len(seen) < _MOST_OBJECTS:
        for one in _used_by(waiting.pop()):
            if one is interrupt:
                return True
            if id(one) not in seen:
                seen[id(one)] = one  # kept alive, so that its id is not used again
                waiting.append(one)
    return False


def _used_by(thing: Any) -> Iterator[Any]:
    if isinstance(thing, ToolNode):
        yield from (*thing.tools_by_name.values(), thing._wrap_tool_call, thing._awrap_tool_call)
    elif isinstance(thing, Runnable) and not isinstance(thing, Pregel):
        yield from (vars(thing).get(name) for name in ("func", "afunc", "coroutine", "bound", "first", "last"))
        yield from (inspect.getattr_static(thing, name, None) for name in ("_run", "_arun"))
    elif isinstance(thing, functools.partial):
        yield from (thing.func, *thing.args)
    elif isinstance(thing, MethodType) and thing.__module__ == MIDDLEWARE_MODULE:
        is_per_call = getattr(thing.__self__, "interrupt_mode", None) == "per_call"
        if thing.__name__.endswith("wrap_tool_call" if is_per_call else "after_model"):
            yield interrupt
    elif isinstance(thing, MethodType):
        yield thing.__func__
        # And the other methods of its class, any of which it may call.
        yield from (one for one in vars(type(thing.__self__)).values() if isinstance(one, FunctionType))
    elif isinstance(thing, FunctionType):
        yield from _used_by_function(thing)
    elif callable(thing) and not isinstance(thing, type):  # such as a `@task`
        yield from (inspect.getattr_static(thing, name, None) for name in ("__call__", "__wrapped__"))


def _used_by_function(function: FunctionType) -> Iterator[Any]:
    module = function.__module__ or ""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if not name.endswith("wrap_tool_call_wrapper"):  # an agent's model node only asks whether there is one
            with suppress(ValueError):  # an empty cell
                yield cell.cell_contents
    if module.partition(".")[0] in _LIBRARIES and not module.startswith("threadgate.demo."):
        return
    names = set(_names(function.__code__))
    if "interrupt" in names and any(name.startswith("langgraph") for name in names):  # imported in the function
        yield interrupt
    for found in (function.__globals__[name] for name in names & function.__globals__.keys()):
        if isinstance(found, ModuleType):
            yield from (vars(found).get(name) for name in names)
        else:
            yield found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
