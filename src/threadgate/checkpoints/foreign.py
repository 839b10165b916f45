"""Restores objects of other libraries' classes, such as a model provider's, which a graph has put in its state.

A stored row chooses the class and the arguments, so nothing is imported and no constructor or validator is called:
the stored fields are set on a bare instance. What cannot be restored in that way stays the plain data that was stored.
"""

import dataclasses
import enum
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import PydanticUndefined


def is_enum(module: str, name: str) -> bool:
    """Calling an enum that has members only looks one up."""
    kind = _imported_class(module, name)
    return kind is not None and issubclass(kind, enum.Enum) and bool(kind.__members__)


def restore(module: str, name: str, stored: Any) -> Any:
    kind = _imported_class(module, name)
    if kind is not None and isinstance(stored, dict):
        with suppress(TypeError, AttributeError, KeyError):  # the class has changed, or cannot be made bare
            return _instance(kind, stored)
    return stored


def _imported_class(module: str, name: str) -> type | None:
    # Not getattr, with which a package may import more of itself.
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


def _instance(kind: type, fields: dict[str, Any]) -> Any:
    if hasattr(kind, "__del__"):  # it would act on the stored fields
        return fields
    if issubclass(kind, BaseModel):
        return _model(kind, fields)
    if issubclass(kind, tuple) and set(names := getattr(kind, "_fields", ())) == fields.keys():
        return tuple.__new__(kind, [fields[name] for name in names])
    if dataclasses.is_dataclass(kind) and {field.name for field in dataclasses.fields(kind)} == fields.keys():
        made = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(made, name, value)
        return made
    return fields


def _model(kind: type[BaseModel], fields: dict[str, Any]) -> BaseModel:
    declared = kind.__pydantic_fields__
    values = {
        name: _as_declared(field.annotation, fields[name]) if name in fields else field.default
        for name, field in declared.items()
        if name in fields or field.default is not PydanticUndefined
    }
    private = {name: one.default for name, one in kind.__private_attributes__.items()}
    state = {
        "__dict__": values,
        "__pydantic_fields_set__": fields.keys() & declared.keys(),
        "__pydantic_extra__": {name: value for name, value in fields.items() if name not in declared},
        "__pydantic_private__": {name: value for name, value in private.items() if value is not PydanticUndefined},
    }
    made = object.__new__(kind)
    BaseModel.__setstate__(made, state)
    return made


def _as_declared(annotation: Any, value: Any) -> Any:
    """A model's inner models are stored as dicts, so only its annotations say what they were."""
    for option in _options(annotation):
        origin, arguments = get_origin(option), get_args(option)
        if isinstance(value, dict) and origin is None and _is_dump_of(option, value):
            return _instance(option, value)
        if isinstance(value, dict) and origin is dict and arguments:
            return {key: _as_declared(arguments[-1], item) for key, item in value.items()}
        if isinstance(value, list) and origin is list and arguments:
            return [_as_declared(arguments[0], item) for item in value]
    return value


def _options(annotation: Any) -> Iterator[Any]:
    """The members of a union, or the one type."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _options(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _options(member)
    else:
        yield annotation


def _is_dump_of(kind: Any, value: dict[str, Any]) -> bool:
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return False
    return all(
        (get_origin(field.annotation) is not Literal or value[name] in get_args(field.annotation))
        if name in value
        else not field.is_required()
        for name, field in kind.__pydantic_fields__.items()
    ) and (kind.model_config.get("extra") == "allow" or value.keys() <= kind.__pydantic_fields__.keys())
