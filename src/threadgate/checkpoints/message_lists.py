"""Encodes each message of a thread once. After that, a step only compares it, and a turn only copies it."""

from collections.abc import Callable
from itertools import starmap
from typing import Any, NamedTuple, Self

from langchain_core.messages import BaseMessage

from threadgate.checkpoints import messages

_CONTAINERS = frozenset({list, dict})


class _Item(NamedTuple):
    """One item of a list, as it was when it was encoded. No node ever sees these `fields`."""

    packed: bytes
    # None unless it is a plain message.
    kind: type[BaseMessage] | None
    fields: dict[str, Any]
    # The fields that are lists or dicts, each with a function that copies it.
    containers: list[tuple[str, Any, Callable[[Any], Any]]]
    # Where the fields begin in `packed`, if `==` could miss a change: to it 1 is 1.0 and True, and keys have no order.
    fields_at: int | None


class MessageList:
    """The items that one channel holds."""

    def __init__(self) -> None:
        self.data = b""
        self._items: list[_Item] = []
        # An object's id is only a hint. What counts is that the object is still the same as the item.
        self._by_object: dict[int, _Item] = {}

    @classmethod
    def read(cls, data: bytes) -> Self | None:
        """From a stored value, if that is a list of messages."""
        if not (items := messages.split(data)):
            return None
        known = cls()
        known.data, known._items = data, list(starmap(_item, items))
        return known

    def pack(self, value: list[Any], *, is_current: bool) -> bytes:
        """The bytes that LangGraph's serializer would give. `is_current` makes them this channel's `data`."""
        try:
            find = self._by_object.get
            items = [
                item
                if (item := find(id(one)))
                and item.kind is type(one)
                and (
                    item.fields == one.__dict__
                    if item.fields_at is None
                    else item.packed.startswith(messages.pack_fields(one), item.fields_at)
                )
                and not one.__pydantic_extra__
                else _encode(one)
                for one in value
            ]
        except TypeError, ValueError:  # a field now holds something that cannot be compared, such as an object
            items = list(map(_encode, value))
        # The header of a list of as many one-byte items.
        header = messages.pack([None] * len(items))[: -len(items)]
        data = b"".join([header, *[item.packed for item in items]])
        if is_current:
            self.data, self._items, self._by_object = data, items, {}
        self._by_object.update(zip(map(id, value), items, strict=True))
        return data

    def unpack(self, load: Callable[[bytes], Any]) -> list[Any]:
        """New objects, which share only strings and numbers with any others. `load` decodes what is not plain."""
        value = []
        for packed, kind, fields, containers, _ in self._items:
            if kind is None:
                value.append(load(packed))
                continue
            own = fields.copy()
            for name, container, copy in containers:
                own[name] = copy(container)
            value.append(messages.construct(kind, own))
        self._by_object = dict(zip(map(id, value), self._items, strict=True))
        return value

    def size(self) -> int:
        """About the bytes that it holds beside `data`."""
        return 2 * len(self.data) + 800 * len(self._items)


def is_message_list(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], BaseMessage)


def _encode(item: Any) -> _Item:
    packed = messages.pack(item)
    fields = messages.plain_fields(item)
    return _item(packed, None, {}) if fields is None else _item(packed, type(item), fields)


def _item(packed: bytes, kind: type[BaseMessage] | None, fields: dict[str, Any]) -> _Item:
    containers = [(name, one, _copier(one)) for name, one in fields.items() if type(one) in _CONTAINERS]
    is_text = all(one is None or type(one) is str or one in ([], {}) for one in fields.values())
    return _Item(packed, kind, fields, containers, None if is_text else messages.start_of_fields(packed))


def _copier(container: Any) -> Callable[[Any], Any]:
    inner = container.values() if type(container) is dict else container
    return type(container).copy if _CONTAINERS.isdisjoint(map(type, inner)) else _deep_copy


def _deep_copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _deep_copy(one) for key, one in value.items()}
    return [_deep_copy(one) for one in value] if type(value) is list else value
