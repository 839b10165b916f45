"""Sends a batch as two parameters, one JSON document and one run of bytes. Arrays cost far more to adapt."""

from collections.abc import Sequence
from typing import Any

import orjson


class Packed:
    """One item of a batch: its fields, and the bytes that they refer to (see `slice` in the migrations)."""

    __slots__ = ("_parts", "fields", "size")

    def __init__(self, **fields: Any) -> None:
        self.fields = fields
        self.size = 0
        self._parts: list[bytes] = []

    def attach(self, data: bytes | None) -> tuple[int, int] | None:
        if data is None:
            return None
        self._parts.append(data)
        self.size += len(data)
        return self.size - len(data), len(data)


def pack(items: Sequence[Packed]) -> dict[str, Any]:
    base = 0
    for item in items:
        item.fields["base"] = base
        base += item.size
    return {
        "batch": orjson.dumps([item.fields for item in items]).decode(),
        "payload": b"".join([part for item in items for part in item._parts]),
    }
