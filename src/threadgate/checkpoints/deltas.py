"""Reads the deltas that release 0.1 wrote. A delta is a zstd frame whose dictionary is a blob of the same thread.

The row's `type` is `delta:` and a JSON array: the value's own type, then the base's namespace, channel and version.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import orjson
import zstandard

from threadgate.content.writing import REFERENCE_TYPE, size_of
from threadgate.db.functions import versioned
from threadgate.db.pool import Connection

PREFIX = "delta:"
BlobKey = tuple[str, str, str]  # namespace, channel, version
WriteKey = tuple[str, str, str, int]  # namespace, checkpoint, task, index
Key = BlobKey | WriteKey

# A larger value is decoded again when it is needed again, so that a chain of them is never in memory at once.
_KEPT_BYTES = 4 * 1024 * 1024


class MissingBase(Exception):
    """A stored value is gone: its thread was pruned or deleted while it was being read."""


class Value(NamedTuple):
    type: str
    data: bytes


def base_of(stored_type: str) -> BlobKey | None:
    if not stored_type.startswith(PREFIX):
        return None
    _, namespace, channel, version = orjson.loads(stored_type[len(PREFIX) :])
    return namespace, channel, version


def whole_size(stored: Value) -> int:
    if stored.type.startswith(REFERENCE_TYPE):
        return size_of(stored.data)
    return zstandard.frame_content_size(stored.data) if stored.type.startswith(PREFIX) else len(stored.data or b"")


def _decode(delta: Value, base: bytes) -> Value:
    dictionary = zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    data = zstandard.ZstdDecompressor(dict_data=dictionary).decompress(delta.data)
    return Value(orjson.loads(delta.type[len(PREFIX) :])[0], data)


class Blobs:
    """Some of a thread's blobs, and all that they are based on. Each is decoded when it is asked for."""

    def __init__(self, stored: dict[BlobKey, Value]) -> None:
        self._values = stored

    def __getitem__(self, key: BlobKey) -> Value:
        if key not in self._values:
            raise MissingBase(f"The thread has no version {key[2]} of {key[1]!r}.")
        value = self.whole(self._values[key])
        if len(value.data) <= _KEPT_BYTES:
            self._values[key] = value
        return value

    def whole(self, stored: Value) -> Value:
        base = base_of(stored.type)
        return _decode(stored, self[base].data) if base else stored


async def expand(conn: Connection, thread_id: str, values: Sequence[Value]) -> list[Value]:
    """The values, with each delta decoded."""
    if not (bases := {base for value in values if (base := base_of(value.type))}):
        return list(values)
    query, params = (
        versioned("SELECT * FROM blobs_with_bases(%s, %s::jsonb)"),
        (thread_id, orjson.dumps(list(bases)).decode()),
    )
    rows = await (await conn.execute(query, params, binary=True)).fetchall()
    blobs = Blobs({(row["ns"], row["name"], row["number"]): Value(row["kind"], row["data"]) for row in rows})
    return await asyncio.to_thread(lambda: [blobs.whole(value) for value in values])
