"""Finds input that a graph cannot take, before it is stored and replaces anything."""

import copy
from collections.abc import Mapping
from typing import Any

from langgraph.channels import BaseChannel, LastValue
from pydantic import BaseModel, ValidationError

from threadgate.errors import InvalidRequest
from threadgate.fields import describe, errors_of
from threadgate.langgraph_adapter.internals import MISSING, ROOT_CHANNEL
from threadgate.project.graphs import Graph


def check_values(graph: Graph, field: str, values: Any, state: Mapping[str, Any] | None = None) -> None:
    """Try each value on its channel. Without `state` a refusal is provisional: reducers may look at what is there."""
    builder = getattr(graph, "builder", None)
    if builder is None or ROOT_CHANNEL in graph.channels:
        return  # the functional API, or a state that is not a mapping
    if not isinstance(values, dict):
        raise InvalidRequest(f"{field} must be an object with keys of the graph's state.")
    schema = builder.state_schema
    for key, value in values.items():
        channel = graph.channels.get(key)
        if not isinstance(channel, BaseChannel):
            continue
        if not isinstance(channel, LastValue):
            try:
                current = copy.copy(state[key]) if state and key in state else MISSING
                channel.from_checkpoint(current).update([_copied(value)])
            except Exception as error:
                raise InvalidRequest(
                    f"{field}.{key} does not fit the graph's state ({type(error).__name__})."
                ) from error
        elif isinstance(schema, type) and issubclass(schema, BaseModel):
            _check_field(schema, field, key, value)


def _check_field(schema: type[BaseModel], field: str, key: str, value: Any) -> None:
    try:
        schema.__pydantic_validator__.validate_assignment(schema.model_construct(), key, _copied(value))
    except ValidationError as error:
        own = [
            one for one in errors_of(error, key) if one["loc"][:1] == (key,) and not one["type"].startswith("frozen")
        ]
        if own:
            raise InvalidRequest(f"{field}.{describe(own)}.") from None
    except (AttributeError, KeyError):
        return  # a validator that needs the other fields


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
