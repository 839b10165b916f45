"""A graph's drawing and schemas."""

import weakref
from collections.abc import Callable
from typing import Annotated, Any, NotRequired, ReadOnly, Required, get_args, get_origin

from langgraph.channels import LastValue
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
        channels: dict[str, Any] = dict(graph.channels)
        for key in graph.stream_channels_list:
            channels[key] = LastValue(_describable(channels[key].ValueType))
        whole = graph.copy({"output_channels": graph.stream_channels_asis, "channels": channels})
        return Pregel.get_output_jsonschema(whole)

    context = _describe(graph.get_context_jsonschema)
    return {
        "input_schema": _describe(graph.get_input_jsonschema),
        "output_schema": _describe(graph.get_output_jsonschema),
        "state_schema": _describe(state_schema),
        "config_schema": _config_schema(context) if graph.context_schema else {},
        "context_schema": context,
    }


def _config_schema(context: dict[str, Any] | None) -> dict[str, Any] | None:
    """Clients build forms from it, which must not ask for the ids that the server sets."""
    if not context or "properties" not in context:
        return context
    ids = "thread_id", "checkpoint_id", "checkpoint_ns"
    return context | {"properties": {key: one for key, one in context["properties"].items() if key not in ids}}


def _describable(kind: Any) -> Any:
    """One key that JSON Schema cannot describe must not cost the others their schema."""
    try:
        kind = _unqualified(kind)
        TypeAdapter(kind).json_schema()
    except Exception:
        return Any
    return kind


def _unqualified(kind: Any) -> Any:
    """Pydantic takes NotRequired and its like only inside a TypedDict."""
    if get_origin(kind) is Annotated:
        inner, *notes = get_args(kind)
        return Annotated[_unqualified(inner), *notes]
    return _unqualified(get_args(kind)[0]) if get_origin(kind) in (NotRequired, ReadOnly, Required) else kind


def subgraph_schemas(graph: Graph, graph_id: str, namespace: str | None, recurse: bool) -> dict[str, Any]:
    found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
    return {name: schemas(subgraph, graph_id) for name, subgraph in found if isinstance(subgraph, Pregel)}


def _describe(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except Exception as error:  # a state may hold types that JSON Schema cannot describe
        log.info("schema_unavailable", schema=make.__name__, error=type(error).__name__)
        return None
