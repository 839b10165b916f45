"""Loads stored objects without loss. LangGraph drops a field that its class no longer has, and says nothing."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.types import Send
from pydantic import BaseModel

from threadgate.checkpoints.serde import StrictSerializer
from threadgate.errors import ClassNotAllowed
from threadgate.langgraph_adapter.internals import DeltaSnapshot

_CONSTRUCTORS = (
    jsonplus.EXT_CONSTRUCTOR_SINGLE_ARG,
    jsonplus.EXT_CONSTRUCTOR_POS_ARGS,
    jsonplus.EXT_CONSTRUCTOR_KW_ARGS,
    jsonplus.EXT_PYDANTIC_V1,
    jsonplus.EXT_PYDANTIC_V2,
)


class Unbuilt(dict[str, Any]):
    """The fields of a stored object that today's class cannot hold. An enum's member is {"value": ...}."""

    problem: str


def holds_data(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | dict | set | tuple) and not value)


def problems_in(value: Any) -> Iterator[str]:
    if isinstance(value, Unbuilt):
        yield value.problem
    elif isinstance(value, Send):
        yield from problems_in(value.arg)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from problems_in(item)


class FaithfulLoader:
    """Stands in for a reader's serializer."""

    def __init__(self, serde: StrictSerializer) -> None:
        self._serde = serde

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return self._unpack(data[1]) if data[0] == "msgpack" else self._serde.loads_typed(data)

    def _unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._load_object, option=ormsgpack.OPT_NON_STR_KEYS)

    def _load_object(self, code: int, data: bytes) -> Any:
        whole = "msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(self._unpack(data))
        if code not in _CONSTRUCTORS:
            return self._serde.loads_for_display(whole)
        module, name, stored, *_ = self._unpack(data)
        problem = next(problems_in(stored), None)
        if problem is None:
            try:
                built = self._serde.loads_typed(whole)
                if self._serde.constructs((module, name)):  # a foreign object is restored with all that was stored
                    problem = _loss(built, stored, f"{module}.{name}")
            except ClassNotAllowed:
                problem = f"the class {module}.{name} no longer exists"
            if problem is None:
                return built
        unbuilt = Unbuilt(stored if isinstance(stored, dict) else {"value": stored})
        unbuilt.problem = problem
        return unbuilt


def _loss(built: Any, stored: Any, name: str) -> str | None:
    if built is None or (type(built) is type(stored) and type(built).__name__ != name.rpartition(".")[2]):
        return f"the class {name} no longer takes the values that it was stored with"
    if isinstance(built, BaseModel) or dataclasses.is_dataclass(built):
        for field, value in stored.items():
            if holds_data(value) and not hasattr(built, field):
                return f"the class {name} no longer has the field {field}"
    return None
