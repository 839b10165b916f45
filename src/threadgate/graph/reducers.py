"""A list that parallel workers share: each item is checked, and is kept once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import PendingWrite
from langgraph.errors import InvalidUpdateError
from langgraph.types import Overwrite
from pydantic import TypeAdapter, ValidationError

from threadgate.langgraph_adapter.internals import get_overwrite


def unique(item_type: Any, *, key: str | Callable[[Any], Hashable] | None = None) -> DeltaChannel[Any]:
    """For `Annotated[list[T], unique(T, key="url")]`. A node writes one item or a list of them.

    Of the items with one `key` (a field's name or a function; by default the whole item), the first stays.
    """
    return CheckedList(Merge(item_type, key))


@dataclass
class Merge:
    """Compared by value, so that a graph's input and state schemas may each declare the same channel."""

    item_type: Any
    key: str | Callable[[Any], Hashable] | None
    append_only: bool = False

    def __post_init__(self) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(self.item_type)

    def __call__(self, items: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
        merged, seen = list(items), set(map(self._key_of, items))
        for write in writes:
            for item in write:
                if (key := self._key_of(item)) not in seen:
                    seen.add(key)
                    merged.append(item)
        return merged

    def checked(self, item: Any) -> Any:
        return self._adapter.validate_python(item)

    def as_stored(self, item: Any) -> Any:
        """Validate a stored item, or keep it as it is: a stricter type must not make old threads unreadable."""
        try:
            return self.checked(item)
        except ValidationError:
            return item

    def _key_of(self, item: Any) -> Hashable:
        if self.key is None:
            return _frozen(item if isinstance(item, str) else self._adapter.dump_python(item, warnings=False))
        if callable(self.key):
            return self.key(item)
        return _frozen(item[self.key] if isinstance(item, dict) else getattr(item, self.key))


def _frozen(value: Any) -> Hashable:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return frozenset(value) if isinstance(value, set) else value


class CheckedList(DeltaChannel[Any]):
    """As a DeltaChannel, it stores what a step added rather than the whole list."""

    __slots__ = ()
    reducer: Merge

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckedList) and self.reducer == other.reducer

    def update(self, values: Sequence[Any]) -> bool:
        try:
            return super().update([self._prepared(value, self.reducer.checked) for value in values])
        except ValidationError as error:
            raise InvalidUpdateError(f"An item does not fit the state key {self.key!r}: {error}") from error

    def replay_writes(self, writes: Sequence[PendingWrite]) -> None:
        prepared = [(task, name, self._prepared(value, self.reducer.as_stored)) for task, name, value in writes]
        super().replay_writes(prepared)

    def _prepared(self, write: Any, read: Callable[[Any], Any]) -> Any:
        replaces, replacement = get_overwrite(write)
        if not replaces:
            return list(map(read, write if isinstance(write, list) else [write]))
        if self.reducer.append_only:
            raise InvalidUpdateError(f"The state key {self.key!r} is append-only, and cannot be overwritten.")
        return Overwrite(self.reducer([], [self._prepared(replacement or [], read)]))
