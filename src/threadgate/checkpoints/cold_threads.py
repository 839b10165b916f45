"""What a run learns from the checkpoint of a thread that is not hot, so that it does not store all of it again."""

import orjson

from threadgate.checkpoints.message_lists import MessageList
from threadgate.db.pool import Database, Row

# For a smaller state, sending its pieces again costs less than a query.
_WORTH_ASKING_BYTES = 32 * 1024


async def stored_pieces(db: Database, row: Row) -> set[str]:
    """The digests of trees that the checkpoint's thread has. They stay for as long as the caller keeps its fence."""
    if sum(len(data or b"") for _, _, data in row["channel_values"] or ()) <= _WORTH_ASKING_BYTES:
        return set()
    versions = orjson.dumps(row["checkpoint"]["channel_versions"]).decode()
    (found,) = await db.fetch(
        "SELECT upper_pieces(%(thread)s, %(ns)s, %(versions)s::jsonb) AS digests",
        {"thread": row["thread_id"], "ns": row["checkpoint_ns"], "versions": versions},
    )
    return {digest.hex for digest in found["digests"]}


def add_message_lists(lists: dict[str, MessageList], row: Row) -> None:
    """Reads the checkpoint's lists of messages, for the channels that `lists` lacks."""
    for name, kind, data in row["channel_values"] or ():
        if kind == b"msgpack" and name.decode() not in lists and (read := MessageList.read(data)):
            lists[name.decode()] = read
