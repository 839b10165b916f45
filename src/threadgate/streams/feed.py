"""The events of a run that this process is executing: from memory to local listeners, and in batches to the log."""

import asyncio
import functools
from typing import Any

from threadgate.content.writing import MIN_BYTES, Content, size_of
from threadgate.db.changes import EventRow
from threadgate.db.packing import Chunks
from threadgate.db.writer import ThreadWriter
from threadgate.encoding import dumps
from threadgate.streams.frames import Page, around_data
from threadgate.waiting import Pacer, Signal

_HELD_DELAY_SECONDS = 0.005
_LOG_DELAY_SECONDS = 0.1
# Events that come faster than anyone can read them share one write to the socket.
_WRITE_SECONDS = 0.02
_ROW_BYTES = 256 * 1024
# Logged frames beyond this leave memory. A listener that is further behind reads the log.
_KEPT_BYTES = 64 * 1024
# How long a closed feed keeps more than that, which is enough for the listeners that are keeping up.
_LAST_READ_SECONDS = 0.1
# Each event of these modes may repeat the thread's whole state.
_REPEATING = {"values", "updates", "checkpoints", "tasks", "debug", "events"}


class Feed:
    def __init__(self, writer: ThreadWriter, content: Content, logged_id: int, first_id: int) -> None:
        self.changed = Signal()
        self._pacer = Pacer(self.changed, burst=4, seconds=_WRITE_SECONDS)
        self.closed = False
        # The body that /wait answers with. None on a closed feed: only the database knows the rest of the run.
        self.result: bytes | None = None
        self.backlog_bytes = 0
        # A listener that has had this event can be served from memory.
        self.floor = logged_id
        self.visible_id = logged_id
        self.last_id = first_id - 1
        self._writer, self._content = writer, content
        self._frames: list[bytes] = []
        self._bytes = 0
        self._logged_id, self._held_id = logged_id, 0

    def add(self, event: str, data: Any, *, hold: bool = False) -> None:
        """Publish an event to the listeners, and add it to the run's next commit.

        A held event, and all that follow it, are shown only once it is in the log.
        """
        if self.closed:
            return
        (head, tail), json = around_data(event, self.last_id + 1), dumps(data)
        encoded = b"".join((head, json, tail))
        self.last_id += 1
        self._frames.append(encoded)
        self._bytes += len(encoded)
        self.backlog_bytes += len(encoded)
        if len(json) >= MIN_BYTES and (mode := event.partition("|")[0]) in _REPEATING:
            self._log(head + tail, self._content.store(self._writer.changes.pieces, mode, json), len(head))
        else:
            self._log(encoded)
        if hold:
            self._held_id = self.last_id
        elif self._held_id <= self._logged_id:
            self.visible_id = self.last_id
            self._pacer.fire()
        self._writer.flush_within(_HELD_DELAY_SECONDS if hold else _LOG_DELAY_SECONDS)

    def read(self, after_id: int, max_bytes: int) -> Page:
        """The visible frames after an id that is at least `floor`."""
        if after_id >= self.visible_id:
            return Page(b"", after_id, self.closed)
        before_first = self.last_id - len(self._frames)
        start, end = max(after_id - before_first, 0), self.visible_id - before_first
        if count := _fitting(self._frames, start, end, max_bytes):
            return Page(b"".join(self._frames[start : start + count]), before_first + start + count)
        return Page(b"", after_id, too_large=len(self._frames[start]))

    def close(self, result: bytes | None) -> None:
        """A stalled listener keeps the feed for long after the run, and no budget counts what the feed holds."""
        self.closed, self.result = True, result
        del self._writer, self._content
        if self._bytes + len(result or b"") > _KEPT_BYTES:
            asyncio.get_running_loop().call_later(_LAST_READ_SECONDS, self._empty)
        self.changed.fire()

    def _empty(self) -> None:
        self._frames, self._bytes, self.result = [], 0, None

    def _log(self, stored: bytes, reference: bytes | None = None, reference_at: int = 0) -> None:
        """Add a frame to the run's next commit. With a `reference`, `stored` is the frame without its data."""
        rows = self._writer.changes.events
        if not rows or _size(rows[-1]) >= _ROW_BYTES or (reference and rows[-1].reference):
            rows.append(EventRow(self.last_id, Chunks()))
            self._writer.when_durable(functools.partial(self._logged, rows[-1], self._logged_id))
        row = rows[-1]
        if reference:
            row.reference, row.reference_at = reference, len(row.frames) + reference_at
        row.last_id = self.last_id
        row.frames.append(stored)

    def _logged(self, row: EventRow, earlier_id: int) -> None:
        last_id = row.last_id
        self.backlog_bytes -= _size(row)
        # Only what an earlier commit logged is dropped: listeners have not had the chance to read this one's yet.
        if self._bytes > _KEPT_BYTES and (count := earlier_id - (self.last_id - len(self._frames))) > 0:
            self._bytes -= sum(map(len, self._frames[:count]))
            del self._frames[:count]
            self.floor = earlier_id
        self._logged_id = last_id
        self.visible_id = self.last_id if self._held_id <= last_id else max(self.visible_id, last_id)
        self.changed.fire()


def _size(row: EventRow) -> int:
    return len(row.frames) + (size_of(row.reference) if row.reference else 0)


def _fitting(frames: list[bytes], start: int, end: int, max_bytes: int) -> int:
    """How many frames from `start` fit in `max_bytes`."""
    size = 0
    for position in range(start, end):
        size += len(frames[position])
        if size > max_bytes:
            return position - start
    return end - start
