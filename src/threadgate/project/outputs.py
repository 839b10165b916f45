"""A graph's `output_schema`: the keys of its state that a run's results leave out."""

from collections.abc import Collection
from typing import Any

import orjson

from threadgate.project.graphs import Graph


def private_keys(graph: Graph) -> list[str]:
    state, output = graph.stream_channels, graph.output_channels
    if state is None or isinstance(state, str) or isinstance(output, str) or state == output:
        return []
    return sorted(set(state).difference(output))


def without_keys(values: Any, keys: Collection[str]) -> Any:
    return {key: value for key, value in values.items() if key not in keys} if isinstance(values, dict) else values


def json_without_keys(values: bytes, keys: Collection[str] | None) -> bytes:
    """Remove these keys from a JSON object. A large state often has none, so its bytes are searched first."""
    if keys and any(orjson.dumps(key) + b":" in values for key in keys):
        return orjson.dumps(without_keys(orjson.loads(values), keys))
    return values
