"""Reads several values of one thread at once. The SQL function `whole` would send what they share again for each."""

from collections.abc import Collection, Iterator, Mapping

from psycopg.rows import tuple_row

from threadgate.content.writing import digest_in
from threadgate.db.functions import versioned
from threadgate.db.pool import Connection

_PIECES = versioned("SELECT * FROM pieces_below(%s, %s::uuid[])")
_DIGEST_BYTES = 16
# By its digest, a piece's data and the digests of its parts, one after another.
Pieces = Mapping[bytes, tuple[bytes, bytes | None]]


class MissingPiece(Exception):
    """A part of a value is gone: its thread was pruned or deleted while it was being read."""


async def read_values(conn: Connection, thread_id: str, references: Collection[bytes]) -> dict[bytes, bytes]:
    """The value of each reference."""
    roots = {reference: str(digest_in(reference)) for reference in references}
    async with conn.cursor(binary=True, row_factory=tuple_row) as cursor:
        await cursor.execute(_PIECES, (thread_id, f"{{{','.join(roots.values())}}}"))
        pieces = {digest: (data, parts) for digest, data, parts in await cursor.fetchall()}
    try:
        return {reference: joined(pieces, bytes.fromhex(root)) for reference, root in roots.items()}
    except KeyError:
        raise MissingPiece from None


def joined(pieces: Pieces, root: bytes) -> bytes:
    return b"".join(_chunks(pieces, root))


# Nested in its caller, this would refer to itself, and keep every read's pieces until the cycle collector came by.
def _chunks(pieces: Pieces, digests: bytes) -> Iterator[bytes]:
    for at in range(0, len(digests), _DIGEST_BYTES):
        data, parts = pieces[digests[at : at + _DIGEST_BYTES]]
        yield data
        if parts:
            yield from _chunks(pieces, parts)
