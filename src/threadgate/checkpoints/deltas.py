"""The delta format: a value stored as a zstd frame whose dictionary is a blob of the same thread.

The row's `type` is `delta:` and a JSON array: the value's own type, then the base's namespace, channel and version.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import orjson
import zstandard

from threadgate.db.functions import versioned
from threadgate.db.pool import Connection

PREFIX = "delta:"
BlobKey = tuple[str, str, str]  # namespace, channel, version
WriteKey = tuple[str, str, str, int]  # namespace, checkpoint, task, index
Key = BlobKey | WriteKey

# zstd's fast strategies index no more of a dictionary than this.
_FAST_LEVELS_REACH = 2**24 - 2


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


def encode(value: Value, base_key: BlobKey, base: bytes) -> Value:
    """The delta has been decoded and compared before it is returned."""
    # The window must reach back over the whole base, and the tables must have room to index it.
    bits = max(len(base) + len(value.data), 2**13).bit_length()
    level = 3 if len(base) < _FAST_LEVELS_REACH else 6
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level, window_log=bits, hash_log=min(bits - 2, 24), chain_log=min(bits - 4, 20), write_checksum=True
    )
    frame = zstandard.ZstdCompressor(dict_data=_dictionary(base), compression_params=parameters).compress(value.data)
    delta = Value(PREFIX + orjson.dumps([value.type, *base_key]).decode(), frame)
    if _decode(delta, base) != value:
        raise RuntimeError("A delta does not decode to the value that it was made from.")
    return delta


def whole_size(delta: Value) -> int:
    return zstandard.frame_content_size(delta.data)


def _decode(delta: Value, base: bytes) -> Value:
    data = zstandard.ZstdDecompressor(dict_data=_dictionary(base)).decompress(delta.data)
    return Value(orjson.loads(delta.type[len(PREFIX) :])[0], data)


def _dictionary(base: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


class Blobs:
    """Some of a thread's blobs, and all that they are based on. Each is decoded once, when it is first asked for."""

    def __init__(self, stored: dict[BlobKey, Value]) -> None:
        self._values = stored

    def __getitem__(self, key: BlobKey) -> Value:
        if key not in self._values:
            raise MissingBase(f"The thread has no version {key[2]} of {key[1]!r}.")
        value = self._values[key] = self.whole(self._values[key])
        return value

    def whole(self, stored: Value) -> Value:
        base = base_of(stored.type)
        return _decode(stored, self[base].data) if base else stored


async def read_blobs(conn: Connection, thread_id: str, keys: Collection[BlobKey]) -> Blobs:
    params = thread_id, orjson.dumps(list(keys)).decode()
    query = versioned("SELECT * FROM blobs_with_bases(%s, %s::jsonb)")
    rows = await (await conn.execute(query, params, binary=True)).fetchall()
    return Blobs({(row["ns"], row["name"], row["number"]): Value(row["kind"], row["data"]) for row in rows})


def bases_of(values: Iterable[Value]) -> set[BlobKey]:
    return {base for value in values if (base := base_of(value.type))}


async def expand(conn: Connection, thread_id: str, values: Sequence[Value]) -> list[Value]:
    blobs = await read_blobs(conn, thread_id, bases_of(values))
    return await asyncio.to_thread(lambda: [blobs.whole(value) for value in values])
