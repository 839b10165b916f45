"""The one encoder of the write path: typed values become a JSON document and one run of bytes.

A dataclass becomes an object with its field names as keys. A `bytes` field, anywhere inside, becomes [offset, length]
in the payload, which the SQL function `slice` reads back. Arrays of parameters would cost far more to adapt.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson


class Packed(NamedTuple):
    document: bytes
    payload: bytes


class Chunks:
    """Bytes that arrive in pieces, and are joined only when they are sent."""

    __slots__ = ("_size", "parts")

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def append(self, data: bytes) -> None:
        self.parts.append(data)
        self._size += len(data)


def pack(item: Any) -> Packed:
    """Encode a dataclass. Its fields that are None, False or an empty table are left out, so SQL can test with `?`."""
    parts: list[bytes] = []
    size = 0

    def attach(value: Any) -> Any:
        nonlocal size
        if not isinstance(value, bytes | Chunks):
            raise TypeError(f"A {type(value).__name__} cannot be sent to the database.")
        parts.extend(value.parts if isinstance(value, Chunks) else [value])
        size += len(value)
        return size - len(value), len(value)

    fields = {
        name: list(value.values()) if type(value) is Rows else value
        for name, value in vars(item).items()
        if value or not (value is None or isinstance(value, bool | Rows | list))
    }
    return Packed(orjson.dumps(fields, default=attach), b"".join(parts))


class Rows(dict[Any, Any]):
    """Rows by their primary key, so that one statement writes each at most once. It is sent as a list."""


def as_parameters(items: Sequence[Packed]) -> dict[str, Any]:
    """The `batch` and `payload` of one statement. Each item's `part` says where its own bytes are."""
    documents, offset = [], 0
    for document, payload in items:
        documents.append(b'{"part":[%d,%d],%b' % (offset, len(payload), document[1:]))
        offset += len(payload)
    return {"batch": (b"[%b]" % b",".join(documents)).decode(), "payload": b"".join([one.payload for one in items])}
