"""Keeps a thread usable when its state no longer passes the graph's own validation.

LangGraph validates a node's input and never its output, so a bad value is stored first and noticed later. It then
builds that input again wherever it lists tasks: to read a checkpoint, to edit it, and to discard it for new input.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

import structlog
from langgraph._internal._constants import CONF, CONFIG_KEY_RESUMING
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, DeltaChannel, LastValue
from langgraph.constants import START
from langgraph.pregel import _algo
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._read import PregelNode
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from threadgate.langgraph_adapter.pending_work import has_pending_work

# By each graph's START node, since a loop is given the nodes and not the graph.
_MODELS: WeakKeyDictionary[PregelNode, type[BaseModel]] = WeakKeyDictionary()


def state_model(graph: Any) -> type[BaseModel] | None:
    """The graph's state, if that is a Pydantic model which some node or edge takes."""
    schema = getattr(getattr(graph, "builder", None), "state_schema", None)
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        return None
    return schema if graph.schema_to_mapper.get(schema) else None


def first_schemas(graph: Any) -> set[Any]:
    """The schemas that the state is certain to be given to straight after new input."""
    builder = graph.builder
    nodes = [builder.nodes[end] for start, end in builder.edges if start == START and end in builder.nodes]
    edges = builder.branches.get(START, {}).values()
    return {one.input_schema or builder.state_schema for one in (*nodes, *edges)}


def mend_state_at_each_turn(graph: Any) -> None:
    if model := state_model(graph):
        _MODELS[graph.nodes[START]] = model


def refusal_of(model: type[BaseModel], values: Mapping[str, Any]) -> ValidationError | None:
    """What the model says when it is built as LangGraph builds it."""
    try:
        model(**copied(dict(values)))
    except ValidationError as error:
        return error
    except Exception:
        return None  # a validator that counts on fields which are not there yet
    return None


def copied(value: Any) -> Any:
    """Validators and reducers may change the containers that they are given."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value


def mended(model: type[BaseModel], values: Mapping[str, Any], channels: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without what the model refuses: single items of a list or a dict if that helps, or else the field."""
    kept, refused = dict(values), _refused(model, values)
    for key, items in refused.items():
        if not isinstance(values[key], list | dict):
            del kept[key]
        elif items and isinstance(values[key], list):
            kept[key] = [item for index, item in enumerate(values[key]) if index not in items]
        elif items:
            kept[key] = {name: item for name, item in values[key].items() if name not in items}
    for key in _refused(model, kept) if refused else ():
        if isinstance(channels[key], LastValue):  # what a reducer has gathered is never thrown away whole
            del kept[key]
    return kept


def _refused(model: type[BaseModel], values: Mapping[str, Any]) -> dict[str, set[int | str]]:
    """Each field that has an error, with the path steps of its errors. A union puts its own step before an index."""
    refused: dict[str, set[int | str]] = {}
    refusal = refusal_of(model, values)
    for error in refusal.errors(include_url=False, include_input=False) if refusal else ():
        key, *path = error["loc"] or ("",)
        if isinstance(key, str) and key in values:
            is_list = isinstance(values[key], list)
            steps = [step for step in path if isinstance(step, int)] if is_list else path
            refused.setdefault(key, set()).update(steps[:1])
    return refused


def prepare_tasks_to_look_at(
    checkpoint: Any, writes: Any, nodes: Mapping[str, PregelNode], *more: Any, **options: Any
) -> Any:
    """Stands in for `prepare_next_tasks` in reads and edits, which run none of the tasks."""
    try:
        return _algo.prepare_next_tasks(checkpoint, writes, nodes, *more, **options)
    except Exception:
        return _algo.prepare_next_tasks(checkpoint, writes, _unvalidated(nodes), *more, **options)


def _unvalidated(nodes: Mapping[str, PregelNode]) -> dict[str, PregelNode]:
    # A cache's key function expects the validated input.
    return {
        name: one.copy({"mapper": None, "cache_policy": None}) if one.mapper else one for name, one in nodes.items()
    }


class MendingLoop(PregelLoop):
    """New input starts from a state without the values that earlier turns left and the model refuses."""

    _mended: Collection[str] = ()

    def _first(self, *, input_keys: str | Sequence[str], updated_channels: set[str] | None) -> set[str] | None:
        nodes, goes_on = self.nodes, self.input is None or isinstance(self.input, Command)
        if self.checkpoint["channel_versions"] and not self.config[CONF].get(CONFIG_KEY_RESUMING, goes_on):
            if START in nodes and (model := _MODELS.get(nodes[START])):
                self._mend(model)
            if has_pending_work(self.checkpoint):
                self.nodes = _unvalidated(nodes)  # LangGraph prepares those tasks only to discard them
        try:
            return super()._first(input_keys=input_keys, updated_channels=updated_channels)
        finally:
            self.nodes = nodes

    def _mend(self, model: type[BaseModel]) -> None:
        channels, versions = (
            cast(dict[str, BaseChannel[Any, Any, Any]], self.channels),
            self.checkpoint["channel_versions"],
        )
        values = values_of(channels, model.model_fields)
        kept = mended(model, values, channels)
        changed = [key for key in values if kept.get(key, MISSING) is not values[key] and key in versions]
        for key in changed:
            channels[key] = channels[key].from_checkpoint(kept.get(key, MISSING))
            versions[key] = self.checkpointer_get_next_version(versions[key], None)
        if changed:
            self._mended = changed
            structlog.get_logger().warning("state_mended", fields=changed)

    def _put_checkpoint(self, metadata: Any) -> None:
        # A DeltaChannel is replayed from its writes, which would bring the value back.
        if self._mended:
            deltas = [key for key in self._mended if isinstance(self.channels[key], DeltaChannel)]
            self._delta_channels_forced_snapshot.update(deltas)
            self._mended = ()
        super()._put_checkpoint(metadata)


def values_of(channels: Mapping[str, BaseChannel[Any, Any, Any]], keys: Collection[str]) -> dict[str, Any]:
    return {key: channels[key].get() for key in keys if key in channels and channels[key].is_available()}
