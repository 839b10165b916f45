"""Keeps a thread usable when its state no longer passes the graph's own validation.

LangGraph validates a node's input and never its output, so a bad value is stored first and noticed later. It then
builds that input again wherever it lists tasks: to read a checkpoint, to edit it, and to discard it for new input.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast, override
from weakref import WeakKeyDictionary

import structlog
from langchain_core.messages import BaseMessage
from langgraph._internal._constants import CONF, CONFIG_KEY_RESUMING
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, DeltaChannel, LastValue
from langgraph.constants import START
from langgraph.pregel import _algo
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._read import PregelNode
from langgraph.types import Command
from pydantic import BaseModel, ValidationError
from pydantic.dataclasses import is_pydantic_dataclass

from threadgate.langgraph_adapter.pending_work import has_pending_work, input_keys

_Values = Mapping[str, Any]
# A field, or one of its items.
_Part = tuple[str, Any]
_WHOLE = object()
# A bad output is at the end of its list, since nothing runs after it. Each suspect costs a validation.
_SUSPECT_ITEMS = 32
# The model and the input's keys. By each graph's START node, since a loop is given the nodes and not the graph.
_MODELS: WeakKeyDictionary[PregelNode, tuple[type, Collection[str]]] = WeakKeyDictionary()


def is_model(schema: Any) -> bool:
    """Whether building the class can refuse a value."""
    if not isinstance(schema, type):
        return False
    checks = dataclasses.is_dataclass(schema) and (hasattr(schema, "__post_init__") or is_pydantic_dataclass(schema))
    return checks or issubclass(schema, BaseModel)


def fields_of(model: type) -> Mapping[str, Any]:
    return model.model_fields if issubclass(model, BaseModel) else cast(Any, model).__dataclass_fields__


def has_own_rules(model: type) -> bool:
    """Whether the model has code of its own, which may judge one field by another."""
    if not issubclass(model, BaseModel):
        return True
    found = model.__pydantic_decorators__
    validators = found.model_validators, found.field_validators, found.root_validators, found.validators
    return any(validators) or model.__pydantic_post_init__ is not None


def limits_what_is_gathered(model: type, channels: _Values) -> bool:
    """Whether a field with a reducer has a constraint or a validator too, which judges the old value and the new."""
    return issubclass(model, BaseModel) and any(
        len(field.metadata) > 1 and not isinstance(channels.get(key), LastValue)  # one of them is the reducer
        for key, field in model.model_fields.items()
    )


def state_model(graph: Any) -> type | None:
    """The graph's state, if that is a model which some node or edge takes."""
    schema: Any = getattr(getattr(graph, "builder", None), "state_schema", None)
    return cast(type, schema) if is_model(schema) and graph.schema_to_mapper.get(schema) else None


def managed_values(graph: Any) -> _Values:
    """The state's fields that LangGraph supplies, such as `remaining_steps`."""
    return cast(_Values, graph.builder.managed)


def first_schemas(graph: Any) -> set[Any]:
    """The schemas that the state is certain to be given to straight after new input."""
    builder = graph.builder
    nodes = [builder.nodes[end] for start, end in builder.edges if start == START and end in builder.nodes]
    edges = builder.branches.get(START, {}).values()
    return {one.input_schema or builder.state_schema for one in (*nodes, *edges)}


def mend_state_at_each_turn(graph: Any) -> None:
    if model := state_model(graph):
        _MODELS[graph.nodes[START]] = model, input_keys(graph)


def refusal_of(model: type, values: _Values, managed: _Values) -> Exception | None:
    """What the model raises when it is built as LangGraph builds it. Pydantic lets a validator's TypeError through."""
    given = copied(dict(values))
    for key in managed.keys() & fields_of(model).keys():
        with contextlib.suppress(Exception):  # a project's own kind may need more of a real step
            given[key] = managed[key].get(SimpleNamespace(step=0, stop=25))
    try:
        model(**given)
    except Exception as error:
        return error
    return None


def copied(value: Any) -> Any:
    """Validators and reducers may change the containers that they are given."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value


def mended(model: type, values: _Values, update: _Values, channels: _Values, managed: _Values) -> _Values:
    """`values` without what the model refuses. `update` is about to be applied, and the newest fields come last."""

    def refusal(state: _Values) -> Exception | None:
        return refusal_of(model, state, managed)

    def without_named(state: _Values) -> _Values:
        return _without_named(refusal, state, channels)

    def passes(state: _Values) -> bool:
        try:
            return refusal(_updated(without_named(state), update, channels, fields_of(model))) is None
        except Exception:
            return False  # a reducer's refusal

    if refusal(values) is None:
        return values
    kept = without_named(values)
    error = refusal(kept)
    if error is None or passes(kept):
        return kept
    if _names_fields(error):
        for key in _refused(error, kept):
            kept = _without_surplus(refusal, kept, key, without_named)
        return kept
    # A rule of the whole model may only be waiting for better input, so it never costs a conversation its messages.
    suspects = _suspects(model, kept, channels, items=not isinstance(error, ValueError))
    return without_named(_without(kept, _culprits(suspects, lambda parts: passes(_without(kept, parts)))))


def _without_surplus(
    refusal: Callable[[_Values], Exception | None], values: _Values, key: str, tidy: Callable[[_Values], _Values]
) -> _Values:
    """A gathered list or dict that is refused as a whole loses the newest items that make it so, unless messages."""
    value = values.get(key)
    if not isinstance(value, list | dict) or any(isinstance(item, BaseMessage) for item in value):
        return values
    for error in _errors(refusal(values)):
        if error["loc"] == (key,) and error["type"] == "too_long":
            most = error["ctx"]["max_length"]
            values = tidy({**values, key: value[:most] if isinstance(value, list) else dict([*value.items()][:most])})

    def fits_without(left_out: list[_Part]) -> bool:
        return key not in _refused(refusal(_without(values, left_out)), values)

    if fits_without([]):
        return values
    return _without(values, _culprits(_newest_items(key, values[key]), fits_without))


def _newest_items(key: str, value: list[Any] | dict[Any, Any]) -> list[_Part]:
    steps = [*value] if isinstance(value, dict) else range(len(value))
    return [(key, step) for step in reversed(steps[-_SUSPECT_ITEMS:])]


def _errors(refusal: Exception | None) -> Sequence[_Values]:
    return refusal.errors(include_input=False) if isinstance(refusal, ValidationError) else ()


def _updated(state: _Values, update: _Values, channels: _Values, keys: Collection[str]) -> _Values:
    copies = channels_at(state, channels, keys)
    for key in update.keys() & copies.keys():
        copies[key].update([copied(update[key])])
    return values_of(copies, keys)


def channels_at(state: _Values, channels: _Values, keys: Collection[str]) -> dict[str, BaseChannel[Any, Any, Any]]:
    """Copies of these channels, which hold the state's values."""
    return {
        key: channel.from_checkpoint(copy.copy(state[key]) if key in state else MISSING)
        for key in keys
        if isinstance(channel := channels.get(key), BaseChannel)
    }


def _names_fields(error: Exception) -> bool:
    return any(one["loc"] for one in _errors(error))


def _suspects(model: type, values: _Values, channels: _Values, *, items: bool) -> list[_Part]:
    """Lists the fields and items whose removal might make an invalid state valid, likeliest first."""
    fields: list[_Part] = []
    inside: list[_Part] = []
    for key, value in reversed([*values.items()]):
        if isinstance(value, list | dict):
            inside += _newest_items(key, value) if items else []
        elif isinstance(channels[key], LastValue) and _has_default(fields_of(model)[key]):
            fields.append((key, _WHOLE))
    return fields + inside


def _has_default(field: Any) -> bool:
    if isinstance(field, dataclasses.Field):
        return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
    return not field.is_required()


def _culprits(suspects: list[_Part], passes_without: Callable[[list[_Part]], bool]) -> list[_Part]:
    """One suspect if that is enough, or else those that cannot be put back. None if leaving all out does not help."""
    for one in suspects:
        if passes_without([one]):
            return [one]
    left_out = suspects if passes_without(suspects) else []
    for one in 2 * left_out[::-1]:  # twice, since a field may fit only once another is back
        if one in left_out and passes_without(rest := [other for other in left_out if other != one]):
            left_out = rest
    return left_out


def _without(values: _Values, parts: list[_Part]) -> _Values:
    kept = dict(values)
    for key in {key for key, _ in parts}:
        if (key, _WHOLE) in parts:
            del kept[key]
        elif isinstance(kept[key], list):
            kept[key] = [item for index, item in enumerate(kept[key]) if (key, index) not in parts]
        else:
            kept[key] = {name: item for name, item in kept[key].items() if (key, name) not in parts}
    return kept


def _without_named(refusal: Callable[[_Values], Exception | None], values: _Values, channels: _Values) -> _Values:
    """Leaves out what the errors name: single items of a list or a dict if that helps, or else the field."""
    kept, refused = dict(values), _refused(refusal(values), values)
    for key, items in refused.items():
        if not isinstance(values[key], list | dict):
            del kept[key]
        elif items and isinstance(values[key], list):
            kept[key] = [item for index, item in enumerate(values[key]) if index not in items]
        elif items:
            kept[key] = {name: item for name, item in values[key].items() if name not in items}
    for key in _refused(refusal(kept), kept) if refused else ():
        if isinstance(channels[key], LastValue):  # what a reducer has gathered is never thrown away whole
            del kept[key]
    return kept


def _refused(refusal: Exception | None, values: _Values) -> dict[str, set[int | str]]:
    """Each field that has an error, with the path steps of its errors. A union puts its own step before an index."""
    refused: dict[str, set[int | str]] = {}
    for error in _errors(refusal):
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

    @override
    def _first(self, *, input_keys: str | Sequence[str], updated_channels: set[str] | None) -> set[str] | None:
        nodes, goes_on = self.nodes, self.input is None or isinstance(self.input, Command)
        if self.checkpoint["channel_versions"] and not self.config[CONF].get(CONFIG_KEY_RESUMING, goes_on):
            if START in nodes and (found := _MODELS.get(nodes[START])):
                self._mend(*found)
            if has_pending_work(self.checkpoint):
                self.nodes = _unvalidated(nodes)  # LangGraph prepares those tasks only to discard them
        try:
            return super()._first(input_keys=input_keys, updated_channels=updated_channels)
        finally:
            self.nodes = nodes

    def _mend(self, model: type, input_keys: Collection[str]) -> None:
        channels, versions = (
            cast(dict[str, BaseChannel[Any, Any, Any]], self.channels),
            self.checkpoint["channel_versions"],
        )
        keys = sorted(fields_of(model), key=lambda key: (key in versions, versions.get(key, 0)))
        given = self.input if isinstance(self.input, dict) else getattr(self.input, "__dict__", {})
        values, update = values_of(channels, keys), {key: given[key] for key in input_keys if key in given}
        kept = mended(model, values, update, channels, self.managed)
        changed = [key for key in values if kept.get(key, MISSING) is not values[key] and key in versions]
        for key in changed:
            channels[key] = channels[key].from_checkpoint(kept.get(key, MISSING))
            versions[key] = self.checkpointer_get_next_version(versions[key], None)
        if changed:
            self._mended = changed
            structlog.get_logger().warning("state_mended", fields=changed)

    @override
    def _put_checkpoint(self, metadata: Any) -> None:
        # A DeltaChannel is replayed from its writes, which would bring the value back.
        if self._mended:
            deltas = [key for key in self._mended if isinstance(self.channels[key], DeltaChannel)]
            self._delta_channels_forced_snapshot.update(deltas)
            self._mended = ()
        super()._put_checkpoint(metadata)


def values_of(channels: Mapping[str, BaseChannel[Any, Any, Any]], keys: Collection[str]) -> dict[str, Any]:
    return {key: channels[key].get() for key in keys if key in channels and channels[key].is_available()}
