"""A graph's drawing and schemas."""

import typing
import weakref
from collections.abc import Callable
from typing import Any

import typing_extensions
from langgraph.pregel import Pregel
from pydantic import TypeAdapter

from threadgate.logs import log
from threadgate.project.graphs import Graph

_schemas: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()


async def drawing(graph: Graph, xray: bool | int) -> dict[str, Any]:
    return (await graph.aget_graph(xray=xray)).to_json()


def schemas(graph: Graph, graph_id: str) -> dict[str, Any]:
    # Each use of a graph is a copy, and the copies share their builder.
    builder = getattr(graph, "builder", graph)
    if builder not in _schemas:
        _schemas[builder] = _make_schemas(graph)
    return {"graph_id": graph_id, **_schemas[builder]}


def _make_schemas(graph: Graph) -> dict[str, Any]:
    def state_schema() -> dict[str, Any]:
        whole = graph.copy({"output_channels": graph.stream_channels_asis})
        return Pregel.get_output_jsonschema(whole)

    builder = getattr(graph, "builder", None)
    context = _describe(graph.get_context_jsonschema, graph.context_schema)
    return {
        "input_schema": _describe(graph.get_input_jsonschema, getattr(builder, "input_schema", None)),
        "output_schema": _describe(graph.get_output_jsonschema, getattr(builder, "output_schema", None)),
        "state_schema": _describe(state_schema),
        "config_schema": context,
        "context_schema": context,
    }


def subgraph_schemas(graph: Graph, graph_id: str, namespace: str | None, recurse: bool) -> dict[str, Any]:
    found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
    return {name: schemas(subgraph, graph_id) for name, subgraph in found if isinstance(subgraph, Pregel)}


def _describe(make: Callable[[], Any], declared: Any = None) -> Any:
    try:
        if typing.is_typeddict(declared):  # before Python 3.12, pydantic takes only typing_extensions' TypedDict
            hints = typing.get_type_hints(declared, include_extras=True)
            typed_dict: Any = typing_extensions.TypedDict
            return TypeAdapter(typed_dict(declared.__name__, hints, total=declared.__total__)).json_schema()
        return make()
    except Exception as error:  # a state may hold types that JSON Schema cannot describe
        log.info("schema_unavailable", schema=make.__name__, error=type(error).__name__)
        return None
