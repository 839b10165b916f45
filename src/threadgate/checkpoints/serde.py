"""Strict deserialization: a stored row can name any callable, so only known data classes have their code run."""

import dataclasses
import enum
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import orjson
import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.pregel import Pregel
from langgraph.types import Interrupt
from pydantic import BaseModel

from threadgate.checkpoints import foreign, messages
from threadgate.encoding import dumps
from threadgate.errors import ClassNotAllowed
from threadgate.langgraph_adapter.internals import (
    SAFE_MSGPACK_TYPES,
    DeltaSnapshot,
    build_serde_allowlist,
    object_loader,
)
from threadgate.langgraph_adapter.objects import URL_CLASSES

ClassName = tuple[str, ...]
_LIBRARIES = ("langchain", "langchain_core", "langgraph", "deepagents")
# Wrappers that LangGraph stores and does not list. As plain text, a secret would be shown.
_SECRETS = {("pydantic.types", "SecretStr"), ("pydantic.types", "SecretBytes")}
_PLAIN_CLASSES = {("langgraph.store.base", "SearchItem"), *URL_CLASSES.values()}  # their constructors have no effects


class _Blocked(threading.local):
    names: list[ClassName] | None = None


_blocked = _Blocked()


def _note_blocked(event: SerdeEvent) -> None:
    if _blocked.names is not None and event["kind"] in ("msgpack_blocked", "msgpack_method_blocked"):
        _blocked.names.append((event["module"], event["name"]))


register_serde_event_listener(_note_blocked)


def _allowing(names: set[ClassName]) -> JsonPlusSerializer:
    stock = JsonPlusSerializer(allowed_msgpack_modules=names)
    return JsonPlusSerializer(
        allowed_msgpack_modules=names, __unpack_ext_hook__=messages.with_short_cut(object_loader(stock))
    )


class StrictSerializer:
    """Constructs the classes in the graphs' schemas, and data classes of the project's own modules or of LangChain's.

    Any other class is foreign: see foreign.py. Only a class that a deploy has taken away is an error.
    """

    def __init__(self, project_folders: Sequence[Path] = (), allowed: Iterable[ClassName] = ()) -> None:
        self._folders = project_folders
        self._allowed: set[ClassName] = set()
        self._foreign_enums: set[ClassName] = set()
        self._allow({*allowed, *_SECRETS, *_PLAIN_CLASSES})

    def allow_schemas_of(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        """Lets stored values be loaded as the classes in this graph's schemas. Call it for each subgraph too."""
        schemas = list(getattr(getattr(graph, "builder", None), "schemas", ()))
        self._allow(build_serde_allowlist(schemas=schemas, channels=graph.channels))

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        return ("msgpack", messages.pack(value)) if type(value) in (list, dict) else self._inner.dumps_typed(value)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        value, blocked = self._load(data)
        if blocked and self._admit(blocked):
            value, blocked = self._load(data)
        if not blocked:
            return value
        if gone := min(filter(self._is_gone, blocked), default=None):
            raise ClassNotAllowed(
                f"The thread's state holds a {'.'.join(gone)}, which no longer exists."
                " Restore the class, or give the graph a state migration."
            )
        return self._unpack(data[1])

    def loads_for_display(self, data: tuple[str, bytes]) -> Any:
        """A class that is gone is shown as its fields, so its thread can still be read."""
        try:
            return self.loads_typed(data)
        except ClassNotAllowed:
            return self._inner.loads_typed(data)

    def constructs(self, name: ClassName) -> bool:
        """Whether objects of this class, once one has been loaded, are made by calling it."""
        return name in self._allowed or name in SAFE_MSGPACK_TYPES

    def _load(self, data: tuple[str, bytes]) -> tuple[Any, set[ClassName]]:
        names = _blocked.names = []
        try:
            return self._inner.loads_typed(data), set(names)
        finally:
            _blocked.names = None

    def _unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._load_with_foreign, option=ormsgpack.OPT_NON_STR_KEYS)

    def _load_with_foreign(self, code: int, data: bytes) -> Any:
        """LangGraph's hook loads an object's parts by itself, so one that holds a foreign part is put together here."""
        value, blocked = self._load(("msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))))
        if not blocked or code == jsonplus.EXT_METHOD_SINGLE_ARG:
            return value
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(self._unpack(data))
        module, name, stored, *_ = self._unpack(data)
        if not self.constructs((module, name)):
            return foreign.restore(module, name, stored)
        try:
            kind = getattr(importlib.import_module(module), name)
            if code == jsonplus.EXT_CONSTRUCTOR_SINGLE_ARG:
                return kind(stored)
            return kind(*stored) if code == jsonplus.EXT_CONSTRUCTOR_POS_ARGS else kind(**stored)
        except Exception:
            return value

    def _admit(self, names: set[ClassName]) -> bool:
        """Allows the project's own data classes and any library's enums. False if there are none."""
        own = set(filter(self._is_own_data_class, names))
        enums = {name for name in names - own if foreign.is_enum(*name)}
        self._allow(own, enums)
        return bool(own or enums)

    def _allow(self, names: Iterable[ClassName], enums: Iterable[ClassName] = ()) -> None:
        names, enums = self._allowed.union(names), self._foreign_enums.union(enums)
        if (names, enums) != (self._allowed, self._foreign_enums):
            self._allowed, self._foreign_enums, self._inner = names, enums, _allowing(names | enums)

    def _is_gone(self, name: ClassName) -> bool:
        """Whether the project has lost this class, or no longer has its package at all."""
        package = name[0].partition(".")[0]
        try:
            if self._is_own_package(package):
                return not hasattr(importlib.import_module(name[0]), name[1])
            return package not in sys.modules and importlib.util.find_spec(package) is None
        except ImportError, ValueError:
            return name[0] not in sys.modules

    def _is_own_data_class(self, name: ClassName) -> bool:
        module_name, class_name = name
        try:
            if not self._is_own_package(module_name.partition(".")[0]):
                return False
            found = getattr(importlib.import_module(module_name), class_name)
        except ImportError, AttributeError, ValueError:
            return False
        # A class that the module has merely imported is not its own.
        return (
            isinstance(found, type)
            and found.__module__ == module_name
            and (issubclass(found, BaseModel | enum.Enum | tuple) or dataclasses.is_dataclass(found))
        )

    def _is_own_package(self, package: str) -> bool:
        if package in _LIBRARIES:
            return True
        spec = importlib.util.find_spec(package)  # for a top-level name, this runs no code
        paths = [Path(path) for path in (spec.origin, *(spec.submodule_search_locations or ())) if path] if spec else []
        return any(
            path.is_relative_to(folder) and "site-packages" not in path.relative_to(folder).parts
            for path in paths
            for folder in self._folders
        )


def storable(asked: Any, serde: SerializerProtocol) -> Any:
    """An interrupt is stored only to be shown. So if the serializer refuses it, the JSON that clients get will do."""
    try:
        serde.dumps_typed(asked)
    except TypeError, ValueError:
        if isinstance(asked, Interrupt):
            value, schema = orjson.loads(dumps([asked.value, asked.response_schema]))
            return Interrupt(value, asked.id, response_schema=schema)
    return asked
