"""Stores a large value as a tree of pieces, and sends only the pieces that its thread lacks.

A piece's bytes are its `data`, followed by the bytes of its `parts`. The SQL function `whole` puts them together.
"""

from dataclasses import dataclass, field
from itertools import count, islice, pairwise

from threadgate.content.chunking import Chunked, cut, digest_of
from threadgate.db.changes import PieceRow

# A smaller value costs less where it is than its pieces would.
MIN_BYTES = 2048
# In front of the `type` of a checkpoint's value whose `blob` is a reference.
REFERENCE_TYPE = "ref:"
_MOST_PARTS = 64
_OTHERS_COMPARED = 3
_BYTES_PER_DIGEST = 150


def digest_in(stored: bytes) -> str | None:
    """A reference is the byte 1, with which no JSON starts, the root piece's digest in hex, and the value's size."""
    return stored[1:33].decode() if stored.startswith(b"\x01") else None


def size_of(reference: bytes) -> int:
    return int(reference[33:])


@dataclass(slots=True)
class Content:
    """What one writer knows of its thread's pieces. It holds only as long as nobody else has had the thread's fence."""

    # Each of these is stored with all that is below it.
    stored: set[str] = field(default_factory=set)
    # The last value of each series, such as one channel's versions, with its reference. The newest is last.
    recent: dict[str, tuple[Chunked, bytes]] = field(default_factory=dict)

    def store(self, new: list[PieceRow], series: str, data: bytes) -> bytes:
        """Adds the missing pieces to `new`, and returns the value's reference."""
        earlier = self.recent.pop(series, None)
        if earlier is None or earlier[0].data != data:
            others = islice(reversed(self.recent.values()), _OTHERS_COMPARED)
            chunked = cut(data, [one for one, _ in ((earlier, *others) if earlier else others)])
            earlier = chunked, b"\x01%b%d" % (self._store_tree(new, chunked).encode(), len(data))
        self.recent[series] = earlier
        return earlier[1]

    def forget(self) -> None:
        """Forget which pieces the thread has, because some that were sent may not have been stored."""
        self.stored.clear()
        self.recent.clear()

    def size(self) -> int:
        return sum(len(one.data) for one, _ in self.recent.values()) + _BYTES_PER_DIGEST * len(self.stored)

    def _store_tree(self, new: list[PieceRow], chunked: Chunked) -> str:
        # One digest in 16 ends a group. What follows the last group stays in the root, so appending changes no group.
        level, groups = chunked.digests[1:], dict[str, list[str]]()
        loose: list[str] = []
        while ends := _ends_of_groups(level):
            loose[:0] = level[ends[-1] :]
            grouped = [level[start:end] for start, end in pairwise([0, *ends])]
            level = [digest_of(b"", parts) for parts in grouped]
            groups.update(zip(level, grouped, strict=True))
        head = chunked.chunk(0)
        root = digest_of(head, level + loose)
        groups[root] = level + loose
        waiting, lookups = [root], count()
        while waiting:
            if (digest := waiting.pop()) in self.stored:
                continue
            self.stored.add(digest)
            if (parts := groups.get(digest)) is not None:
                new.append(PieceRow(digest, head if digest == root else b"", f"{{{','.join(parts)}}}"))
                waiting += reversed(parts)
            else:
                new.append(PieceRow(digest, chunked.chunk(chunked.position_of(digest, next(lookups))), None))
        return root


def _ends_of_groups(digests: list[str]) -> list[int]:
    """Every group has at least two parts, so each level is shorter than the one below it."""
    ends, start = [], 0
    for end in [*(at for at, digest in enumerate(digests, 1) if digest < "1"), len(digests) + 1]:
        while end - start > _MOST_PARTS:
            ends.append(start := start + _MOST_PARTS)
        if start + 2 <= end <= len(digests):
            ends.append(start := end)
    return ends
