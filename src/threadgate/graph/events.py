"""An append-only log in a graph's state, and views that are computed from it."""

import copy
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langgraph.channels import DeltaChannel
from pydantic import ConfigDict, Field, JsonValue, TypeAdapter, with_config

from threadgate.graph.reducers import CheckedList, Merge


@with_config(ConfigDict(extra="forbid", strict=True))
class Event(TypedDict):
    """Plain JSON, so that it outlives the classes of the code that wrote it."""

    id: str
    type: str
    version: Annotated[int, Field(ge=1)]
    data: JsonValue


_EVENT = TypeAdapter(Event)


def event_log() -> DeltaChannel[Any]:
    """For `Annotated[list[Event], event_log()]`. Nothing in it can be changed or removed."""
    return CheckedList(Merge(Event, "id", append_only=True))


def event(type: str, data: Any = None, *, version: int = 1, id: str | None = None) -> Event:
    """`version` is that of the shape of `data`. The log drops an event whose `id` it already has."""
    made = {"id": uuid.uuid4().hex if id is None else id, "type": type, "version": version, "data": data}
    return _EVENT.validate_python(made)


@dataclass(frozen=True)
class View[T]:
    """A JSON value that is folded from a log, by one handler for each type and version of event.

    A handler takes the value and the event's data, and returns the next value, which may be the same object changed.
    Raise `version` when the handlers change their meaning: snapshots of other versions are ignored.
    """

    name: str
    initial: T
    handlers: Mapping[tuple[str, int], Callable[[T, Any], T]]
    version: int = 1

    def read(self, events: Sequence[Event]) -> T:
        """Starts at the newest snapshot. Other types are skipped; an unknown version of a known type is an error."""
        value, covered = copy.deepcopy(self._newest_snapshot(events))
        known = {kind for kind, _ in self.handlers}
        for one in events[covered:]:
            if handler := self.handlers.get((one["type"], one["version"])):
                value = handler(value, copy.deepcopy(one["data"]))
            elif one["type"] in known:
                raise LookupError(f"The view {self.name} has no handler for version {one['version']} of {one['type']}.")
        return value

    def snapshot(self, events: Sequence[Event]) -> Event:
        """Append it to the log, and later reads skip the events that it covers."""
        data = {"value": self.read(events), "covers": len(events), "last": events[-1]["id"] if events else None}
        return event(self._snapshot_type, data, version=self.version)

    @property
    def _snapshot_type(self) -> str:
        return f"snapshot:{self.name}"

    def _newest_snapshot(self, events: Sequence[Event]) -> tuple[T, int]:
        wanted = self._snapshot_type, self.version
        for one in reversed(events):
            if (one["type"], one["version"]) == wanted:
                data: Any = one["data"]
                # One that a subgraph took does not hold if its parent merged other events in between.
                if 0 < data["covers"] < len(events) and events[data["covers"] - 1]["id"] == data["last"]:
                    return data["value"], data["covers"]
        return self.initial, 0
