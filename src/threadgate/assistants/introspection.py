"""A graph's drawing and schemas."""

from collections.abc import Callable
from typing import Any

from langgraph.pregel import Pregel

from threadgate.logs import log
from threadgate.registry.graphs import Graph


async def drawing(graph: Graph, xray: bool | int) -> dict[str, Any]:
    return (await graph.aget_graph(xray=xray)).to_json()


def schemas(graph: Graph, graph_id: str) -> dict[str, Any]:
    def state_schema() -> dict[str, Any]:
        whole = graph.copy({"output_channels": graph.stream_channels_asis})
        return Pregel.get_output_jsonschema(whole)

    makers: dict[str, Callable[[], Any]] = {
        "input_schema": graph.get_input_jsonschema,
        "output_schema": graph.get_output_jsonschema,
        "state_schema": state_schema,
        "config_schema": graph.get_context_jsonschema,
        "context_schema": graph.get_context_jsonschema,
    }
    return {"graph_id": graph_id} | {name: _or_none(name, make) for name, make in makers.items()}


def subgraph_schemas(graph: Graph, graph_id: str, namespace: str | None, recurse: bool) -> dict[str, Any]:
    found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
    return {name: schemas(subgraph, graph_id) for name, subgraph in found if isinstance(subgraph, Pregel)}


def _or_none(name: str, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except Exception as error:  # a state may hold types that JSON Schema cannot describe
        log.info("schema_unavailable", schema=name, error=type(error).__name__)
        return None
