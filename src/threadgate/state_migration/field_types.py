"""The declared types of a graph's fields as JSON, which outlasts the code, and whether a stored value fits one.

A type is described by its shape alone, so renaming a class or spelling an annotation another way changes nothing.
Whatever cannot be described takes any value.
"""

import dataclasses
import datetime
import decimal
import enum
import types
import typing
import uuid
from collections import abc
from typing import Any

import typing_extensions
from langchain_core.messages import BaseMessage
from langgraph.channels import BinaryOperatorAggregate, LastValue
from pydantic import BaseModel

from threadgate.checkpoints.fidelity import Unbuilt
from threadgate.langgraph_adapter.pending_work import is_state_field
from threadgate.project.graphs import Graph

# One of {"any_of": [Shape]}, {"one_of": [value]}, {"scalar": name}, {"items": Shape}, {"values": Shape},
# {"fields": {name: Shape}}, or {} for any value.
Shape = dict[str, Any]
# By subgraph ("" for the graph itself), and then by field.
FieldTypes = dict[str, dict[str, Shape]]

# The classes of the values that each scalar type takes.
_SCALARS: dict[str, Any] = {
    "bool": bool,
    "int": int,
    "float": int | float,
    "str": str,
    "bytes": bytes | bytearray,
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "UUID": uuid.UUID,
}
_WRAPPERS = typing.Annotated, typing.Required, typing.NotRequired, typing_extensions.ReadOnly
_COLLECTIONS = list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet
# Recursive types end here.
_MAX_DEPTH = 8


def types_of(graph: Graph) -> FieldTypes:
    return {name: declared_in(part) for name, part in [("", graph), *graph.get_subgraphs(recurse=True)]}


def declared_in(graph: Any) -> dict[str, Shape]:
    """The fields of one graph whose checkpoints hold their value as it is."""
    return {
        name: shape_of(channel.ValueType)
        for name, channel in getattr(graph, "channels", {}).items()
        if is_state_field(name) and isinstance(channel, LastValue | BinaryOperatorAggregate)
    }


def shape_of(hint: Any, around: tuple[Any, ...] = ()) -> Shape:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if len(around) > _MAX_DEPTH or any(hint is outer for outer in around):
        return {}
    inside = *around, hint
    if origin in _WRAPPERS and arguments:
        return shape_of(arguments[0], around)
    if isinstance(hint, typing.NewType):
        return shape_of(hint.__supertype__, around)
    if type(hint).__name__ == "TypeAliasType":  # typing's, or typing_extensions'
        return shape_of(hint.__value__, inside)
    if origin in (typing.Union, types.UnionType):
        return {"any_of": [shape_of(one, around) for one in arguments]}
    if origin is typing.Literal:
        return _one_of(arguments)
    if hint is None or hint is types.NoneType:
        return {"one_of": []}
    if not isinstance(origin, type):
        return {}
    if issubclass(origin, enum.Enum):
        return {} if issubclass(origin, enum.Flag) else _one_of(origin)
    if origin.__name__ in _SCALARS and origin.__module__ in ("builtins", "datetime", "decimal", "uuid"):
        return {"scalar": origin.__name__}
    if origin in _COLLECTIONS:  # a tuple is stored as a list
        items = [shape_of(one, inside) for one in arguments if one is not ...]
        return {"items": {"any_of": items} if items else {}}
    if origin in (dict, abc.Mapping, abc.MutableMapping):
        return {"values": shape_of(arguments[1], inside) if len(arguments) == 2 else {}}
    fields = _fields_of(origin)
    return {} if fields is None else {"fields": {name: shape_of(one, inside) for name, one in fields.items()}}


def _one_of(members: abc.Iterable[Any]) -> Shape:
    values = [one.value if isinstance(one, enum.Enum) else one for one in members if one is not None]
    is_json = all(
        (isinstance(one, str) and one.isprintable()) or (isinstance(one, int) and abs(one) < 2**63) for one in values
    )
    return {"one_of": sorted(values, key=repr)} if is_json else {}


def _fields_of(cls: type) -> dict[str, Any] | None:
    if issubclass(cls, BaseMessage):
        return {}  # their fields are LangChain's to change
    if issubclass(cls, BaseModel):
        is_root = cls.__pydantic_root_model__
        return None if is_root else {name: field.annotation for name, field in cls.model_fields.items()}
    if not (dataclasses.is_dataclass(cls) or typing_extensions.is_typeddict(cls)):
        return None
    try:
        return typing.get_type_hints(cls)
    except Exception:  # evaluating an annotation can raise anything, and often names what only a type checker imports
        return {}


def fits(value: Any, shape: Shape) -> bool:
    """Whether a value has this shape. None fits every shape, since it holds no data."""
    if value is None or isinstance(value, Unbuilt):
        return True
    plain = value.value if isinstance(value, enum.Enum) else value
    match shape:
        case {"any_of": alternatives}:
            return any(fits(value, one) for one in alternatives)
        case {"one_of": allowed}:
            return isinstance(plain, str | int | float) and plain in allowed
        case {"scalar": name}:
            return isinstance(plain, _SCALARS.get(name, object))
        case {"items": item}:
            is_collection = isinstance(value, abc.Sequence | abc.Set) and not isinstance(value, str | bytes)
            return is_collection and all(fits(one, item) for one in value)
        case {"values": item}:
            return isinstance(value, abc.Mapping) and all(fits(one, item) for one in value.values())
        case {"fields": fields} if isinstance(value, abc.Mapping):  # clients send objects as dicts
            return all(fits(value.get(name), one) for name, one in fields.items())
        case {"fields": fields}:
            is_object = isinstance(value, BaseModel) or dataclasses.is_dataclass(value)
            return is_object and all(fits(getattr(value, name, None), one) for name, one in fields.items())
    return True
