"""Finds input that a graph cannot take, before it is stored and replaces anything."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.channels import BaseChannel
from langgraph.graph import add_messages
from pydantic import ValidationError

from threadgate.errors import InvalidRequest
from threadgate.fields import describe, errors_of
from threadgate.langgraph_adapter.internals import ROOT_CHANNEL
from threadgate.langgraph_adapter.pending_work import input_keys
from threadgate.langgraph_adapter.validation import (
    channels_at,
    copied,
    fields_of,
    first_schemas,
    has_own_rules,
    is_model,
    limits_what_is_gathered,
    managed_values,
    mended,
    refusal_of,
    state_model,
    values_of,
)
from threadgate.project.graphs import Graph

# A reducer makes an object of each, without yielding. So many hold up a replica for about a third of a second.
MOST_MESSAGES = 10_000


def check_message_count(graph: Graph, sent: Iterable[tuple[str, Any]]) -> None:
    """`sent` has all of one request's keys and values for the state."""
    count = sum(len(value) for key, value in sent if isinstance(value, list) and _holds_messages(graph, key))
    if count > MOST_MESSAGES:
        raise InvalidRequest(f"One request may add at most {MOST_MESSAGES} messages. Send the rest in another.")


def _holds_messages(graph: Graph, key: str) -> bool:
    return key.endswith("messages") or getattr(graph.channels.get(key), "operator", None) is add_messages


def judges_by_state(graph: Graph) -> bool:
    """Whether input that suits an empty thread may be refused for what another thread holds."""
    if not hasattr(graph, "builder"):
        return False
    first = list(filter(is_model, first_schemas(graph)))
    models = filter(None, first or [state_model(graph)])
    return any(map(has_own_rules, first)) or any(limits_what_is_gathered(one, graph.channels) for one in models)


def check_values(
    graph: Graph, field: str, values: Any, state: Mapping[str, Any] | None = None, *, starts_turn: bool = False
) -> None:
    """Apply the values to a copy of the state, and validate the result as the graph would.

    Without `state` a refusal is provisional: reducers and validators may look at what is there.
    """
    if not hasattr(graph, "builder") or ROOT_CHANNEL in graph.channels:
        return  # the functional API, or a state that is not a mapping
    if not isinstance(values, dict):
        raise InvalidRequest(f"{field} must be an object with keys of the graph's state.")
    taken = input_keys(graph) if starts_turn else graph.channels  # LangGraph drops other keys
    given = [key for key in values if key in taken and isinstance(graph.channels.get(key), BaseChannel)]
    model, managed, state = state_model(graph), managed_values(graph), state or {}
    if model and state:  # what an earlier node got wrong is not this request's fault
        state = _without_refused(graph, model, state, {key: values[key] for key in given})
    # Input goes to the first nodes' own models, which may take more than the state's and convert it.
    first = list(filter(is_model, first_schemas(graph))) if starts_turn else []
    models = first or ([model] if model else [])
    channels = channels_at(state, graph.channels, {*given, *(name for one in models for name in fields_of(one))})
    before = {key: state[key] for key in channels if key in state}
    for key in given:
        try:
            channels[key].update([copied(values[key])])
        except Exception as error:
            raise InvalidRequest(f"{field}.{key} does not fit the graph's state ({type(error).__name__}).") from error
    for one in models:
        if not (refusal := refusal_of(one, values_of(channels, fields_of(one)), managed)):
            continue
        if not isinstance(refusal, ValidationError):
            # Elsewhere a validator may count on fields which a node has yet to set.
            if first or (not starts_turn and refusal_of(one, before, managed) is None):
                raise InvalidRequest(f"{field} does not fit the graph's state ({type(refusal).__name__}).") from refusal
            continue
        errors = errors_of(refusal, *(given if len(given) == 1 else ()))
        if first:  # the run would fail at once. Managed values, such as remaining_steps, are LangGraph's to supply
            errors = [error for error in errors if not error["loc"] or error["loc"][0] not in managed]
        else:  # a node may yet set the other fields
            errors = [error for error in errors if error["type"] == "too_many" or set(error["loc"][:1]) & {*given}]
        if errors:
            raise InvalidRequest(f"{field}{'.' if errors[0]['loc'] else ': '}{describe(errors)}.")


def _without_refused(graph: Graph, model: type, state: Mapping[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    own = {key: state[key] for key in fields_of(model) if key in state}
    others = {key: value for key, value in state.items() if key not in own}
    return {**others, **mended(model, own, update, graph.channels, managed_values(graph))}
