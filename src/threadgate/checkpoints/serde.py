"""Strict deserialization: a stored row can name any callable, so only known data classes are ever built."""

import dataclasses
import enum
import importlib
import importlib.util
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.pregel import Pregel
from pydantic import BaseModel

from threadgate.checkpoints import messages
from threadgate.errors import ClassNotAllowed
from threadgate.langgraph_adapter.internals import build_serde_allowlist, object_loader

ClassName = tuple[str, ...]
_LIBRARIES = ("langchain", "langchain_core", "langgraph", "deepagents")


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
    """Allows the classes in the graphs' schemas, and data classes of the project's own modules or of LangChain's.

    LangGraph's strict mode turns any other class into a dict in silence. Here that is an error.
    """

    def __init__(self, project_folders: Sequence[Path] = (), allowed: Iterable[ClassName] = ()) -> None:
        self._folders = project_folders
        self._allowed: set[ClassName] = set()
        self._inner = _allowing(set())
        self._allow(allowed)

    def allow_schemas_of(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        for part in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
            if isinstance(part, Pregel):
                builder = getattr(part, "builder", None)
                self._allow(
                    build_serde_allowlist(schemas=list(getattr(builder, "schemas", ())), channels=part.channels)
                )

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        return ("msgpack", messages.pack(value)) if type(value) in (list, dict) else self._inner.dumps_typed(value)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        value, blocked = self._load(data)
        if blocked and all(map(self._is_own_data_class, blocked)):
            self._allow(blocked)
            value, blocked = self._load(data)
        if blocked:
            name = next((one for one in blocked if not self._is_own_data_class(one)), min(blocked))
            raise ClassNotAllowed(
                f"The thread's state holds a {'.'.join(name)}, which no longer exists or is not allowed. Restore the"
                " class, name it in the state schema, or list it under checkpointer.serde.allowed_msgpack_modules."
            )
        return value

    def loads_for_display(self, data: tuple[str, bytes]) -> Any:
        """A class that may not be built is shown as its fields, so its thread can still be read."""
        try:
            return self.loads_typed(data)
        except ClassNotAllowed:
            return self._inner.loads_typed(data)

    def _load(self, data: tuple[str, bytes]) -> tuple[Any, set[ClassName]]:
        names = _blocked.names = []
        try:
            return self._inner.loads_typed(data), set(names)
        finally:
            _blocked.names = None

    def _allow(self, names: Iterable[ClassName]) -> None:
        if new := set(names) - self._allowed:
            self._allowed |= new
            self._inner = _allowing(self._allowed)

    def _is_own_data_class(self, name: ClassName) -> bool:
        module_name, class_name = name
        try:
            if not self._is_own_package(module_name.partition(".")[0]):
                return False
            found = getattr(importlib.import_module(module_name), class_name)
        except (ImportError, AttributeError, ValueError):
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
