"""What this process last wrote to each thread, so that the next turn neither reads it back nor stores it again."""

from dataclasses import dataclass, field

import orjson
from cachetools import TTLCache

from threadgate.checkpoints.message_lists import MessageList
from threadgate.content.writing import Content
from threadgate.db.changes import CheckpointRow
from threadgate.db.pool import Row

_IDLE_SECONDS = 600
_BYTES_PER_THREAD = 4096


@dataclass(frozen=True, slots=True)
class Newest:
    """A thread's newest checkpoint, which has no pending writes. It is bytes alone, so no node can change it."""

    row: CheckpointRow
    # Channel, type and value, as the reader's query gives them.
    values: list[list[bytes]]

    def as_read(self, thread_id: str) -> Row:
        read: Row = orjson.loads(orjson.dumps(self.row))
        return read | {"thread_id": thread_id, "channel_values": self.values, "pending_writes": None}


@dataclass(frozen=True, slots=True)
class HotThread:
    content: Content = field(default_factory=Content)
    message_lists: dict[str, MessageList] = field(default_factory=dict)
    newest: Newest | None = None

    def size(self) -> int:
        shared = {id(one.data) for one, _ in self.content.recent.values()}
        values = [data for _, _, data in self.newest.values if id(data) not in shared] if self.newest else []
        messages = sum(one.size() for one in self.message_lists.values())
        return _BYTES_PER_THREAD + self.content.size() + sum(map(len, values)) + messages


class HotThreads:
    """An entry is current only if its thread is still at the revision that it was left at: see db/commit.sql."""

    def __init__(self, max_bytes: int) -> None:
        self._threads: TTLCache[str, tuple[str, HotThread]] = TTLCache(
            max_bytes, _IDLE_SECONDS, getsizeof=lambda entry: entry[1].size()
        )

    def take(self, thread_id: str, revision: str | None) -> HotThread:
        """`revision` is the thread's from before the caller took its fence. The entry becomes the caller's alone."""
        left_at, thread = self._threads.pop(thread_id, (None, None))
        return thread if thread and left_at == revision else HotThread()

    def put(self, thread_id: str, revision: str, thread: HotThread) -> None:
        if thread.size() <= self._threads.maxsize:
            self._threads[thread_id] = revision, thread

    async def expire_once(self) -> int:
        return len(self._threads.expire())
