"""Cuts bytes into chunks at places that depend on the content, so that equal stretches give equal chunks.

Changing a constant here is safe for reading, but each thread would then store its values once more.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count

# The first chunk is short and has no digest. It holds a list's length, which changes whenever an item is added.
_HEAD_BYTES = 32
_MIN_BYTES, _MAX_BYTES, _WINDOW_BYTES, _LEAD_BYTES = 768, 6912, 512, 16
_LOOKUPS_WITHOUT_INDEX = 6
# Multiplying by this mixes each byte with the eight before it: a rolling hash, at the speed of C.
_MIXER = 0x9E3779B97F4A7C15
# One place in 683 matches, so a chunk has about 1.5 kB.
_ANCHOR = re.compile(rb"\xa7[\x00-\x5f]")


def digest_of(data: bytes | memoryview, parts: Sequence[str] = ()) -> str:
    digest = hashlib.sha256(f"{''.join(parts)}.".encode())
    digest.update(data)
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Chunked:
    data: bytes
    sizes: list[int]
    digests: list[str]

    @cached_property
    def offsets(self) -> list[int]:
        """Where each chunk starts, and where the last one ends."""
        return list(accumulate(self.sizes, initial=0))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(reversed(self.digests), range(len(self.digests) - 1, -1, -1), strict=True))

    def position_of(self, digest: str, lookups: int) -> int:
        """0 if it is not here. `lookups` counts those before this one: most values need too few for an index to pay."""
        if lookups >= _LOOKUPS_WITHOUT_INDEX:
            return self._positions.get(digest, 0)
        return self.digests.index(digest) if digest in self.digests else 0

    def chunk(self, position: int) -> bytes:
        return self.data[self.offsets[position] : self.offsets[position + 1]]

    def repeated_in(self, data: bytes, at: int, first: int) -> int:
        """How many of the chunks from `first` on are in `data` at `at`. The last, which no anchor ended, never is."""
        view, offsets, end, step = memoryview(self.data), self.offsets, first, 1
        growing = True
        while (step := min(step, len(self.sizes) - 1 - end)) > 0:
            if data.startswith(view[offsets[end] : offsets[end + step]], at + offsets[end] - offsets[first]):
                end += step
            else:
                growing = False
            step = step * 4 if growing else step // 2
        return end - first


def cut(data: bytes, similar: Sequence[Chunked] = ()) -> Chunked:
    """`similar` only saves time: a stretch that one of them shares is compared, which is quicker than cutting it."""
    at = min(_HEAD_BYTES, len(data))
    sizes, digests = [at], [""]
    for lookups in count():
        if at >= len(data):
            break
        chunk = data[at : _end_of_chunk(data, at)]
        sizes.append(len(chunk))
        digests.append(digest_of(chunk))
        at += len(chunk)
        for other in similar:
            if position := other.position_of(digests[-1], lookups):
                first = position + 1
                end = first + other.repeated_in(data, at, first)
                sizes += other.sizes[first:end]
                digests += other.digests[first:end]
                at += other.offsets[end] - other.offsets[first]
                break
    return Chunked(data, sizes, digests)


def _end_of_chunk(data: bytes, start: int) -> int:
    for at in range(start + _MIN_BYTES, min(start + _MAX_BYTES, len(data)), _WINDOW_BYTES):
        window = data[at - _LEAD_BYTES : at + _WINDOW_BYTES]
        mixed = (int.from_bytes(window, "little") * _MIXER).to_bytes(len(window) + 8, "little")
        if found := _ANCHOR.search(mixed, _LEAD_BYTES - 1, len(window)):
            return at - _LEAD_BYTES + found.end()
    return start + _MAX_BYTES
