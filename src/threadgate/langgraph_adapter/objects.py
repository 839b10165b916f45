"""How LangGraph's serializer stores an object, changed so that it never names a class that cannot be found again."""

import dataclasses
import enum
import sys
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import EXT_CONSTRUCTOR_SINGLE_ARG, _msgpack_default
from pydantic import AnyUrl, BaseModel, networks

# LangGraph can store these only as pickles, though a model's own validation makes them from plain text.
URL_CLASSES = {
    kind: (kind.__module__, kind.__name__)
    for kind in vars(networks).values()
    if isinstance(kind, type) and issubclass(kind, AnyUrl)
}


def pack_object(value: Any) -> Any:
    """An object whose class was made in a function or in another class is stored as its data.

    LangGraph would load it as that too. With its name stored, it could not be told from a class that a deploy removed.
    """
    kind = type(value)
    if isinstance(value, AnyUrl):
        name = next(URL_CLASSES[base] for base in kind.__mro__ if base in URL_CLASSES)
        return ormsgpack.Ext(EXT_CONSTRUCTOR_SINGLE_ARG, ormsgpack.packb((*name, str(value))))
    if not hasattr(sys.modules.get(kind.__module__), kind.__name__):
        if isinstance(value, BaseModel):
            return value.model_dump()
        if isinstance(value, enum.Enum):
            return value.value
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return value._asdict()
    return _msgpack_default(value)
