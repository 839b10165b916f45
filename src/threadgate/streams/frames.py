"""Server-sent events as bytes. A frame is encoded once, and is stored and sent as it is."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import orjson

from threadgate.encoding import dumps, raw

# Each attempt after a broken one numbers its events from the next multiple of this. A client may have seen events
# that the broken attempt never stored, and their ids must not be given to others.
IDS_PER_ATTEMPT = 10**9
HEARTBEAT = b": heartbeat\n\n"
_ALWAYS_SENT = {"metadata", "error", "gap"}


class StreamEvent(NamedTuple):
    name: str
    json: bytes
    id: int | None

    @property
    def data(self) -> Any:
        return orjson.loads(self.json)

    @property
    def encoded(self) -> Any:
        """The data, to be sent on without being decoded."""
        return raw(self.json)


class Page(NamedTuple):
    """Consecutive frames of one run. The fields after `last_id` say why there are none."""

    frames: bytes
    last_id: int
    run_is_over: bool = False
    expired: bool = False
    # The size of the next frames, if that is more than the reader allowed.
    too_large: int = 0


def frame(event: str, data: Any, event_id: int | str | None = None) -> bytes:
    return dumps(data).join(around_data(event, event_id))


def around_data(event: str, event_id: int | str | None) -> tuple[bytes, bytes]:
    """What a frame has before and after its data."""
    name = (event if event.isprintable() else " ".join(event.splitlines())).encode(errors="replace")
    return b"event: %s\ndata: " % name, b"\n\n" if event_id is None else b"\nid: %s\n\n" % str(event_id).encode()


def split(frames: bytes) -> list[bytes]:
    return [one + b"\n\n" for one in frames.split(b"\n\n")[:-1]]


def last_frames(frames: bytes, count: int) -> bytes:
    """The last `count` frames, without a copy if that is all of them."""
    return frames if frames.count(b"\n\n") <= count else b"".join(split(frames)[-count:])


def parse(frames: bytes) -> Iterator[StreamEvent]:
    for one in split(frames):
        name, data, event_id = (line.partition(b": ")[2] for line in one.split(b"\n")[:3])
        yield StreamEvent(name.decode(), data, int(event_id) if event_id else None)


def only_modes(frames: bytes, modes: Collection[str]) -> bytes:
    return b"".join(one for one in split(frames) if (mode := _mode(one)) in modes or mode in _ALWAYS_SENT)


def _mode(one: bytes) -> str:
    name = one[len(b"event: ") : one.index(b"\n")].decode().partition("|")[0]
    return "messages-tuple" if name == "messages" else name.partition("/")[0]
