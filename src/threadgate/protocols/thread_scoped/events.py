"""The event stream of a thread: where it starts, and what one subscriber is sent."""

import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from threadgate.api.following import follow_thread
from threadgate.api.responses import BreakConnection
from threadgate.errors import Denied, InvalidToken
from threadgate.gateway import Gateway
from threadgate.protocols.thread_scoped.models import Subscription
from threadgate.protocols.thread_scoped.translation import Told, Translation
from threadgate.runs.timeline import Began, Cursor, Ended, Sent, Timeline
from threadgate.streams.frames import frame
from threadgate.threads.access import ThreadAccess

_WATCHER_CHANNELS = {"lifecycle", "input"}
_WATCHER_GRACE_SECONDS = 0.25


async def first_place(timeline: Timeline, access: ThreadAccess, wanted: Subscription) -> int:
    """With no `since`, the newest run alone is replayed: clients take any run's end for that of their own."""
    present = await timeline.present(access, up_to=wanted.since)
    if wanted.since is not None:
        return present.newest_place
    if present.newest_run_id and not present.is_running and set(wanted.channels) == _WATCHER_CHANNELS:
        # The Python SDK opens this stream at the same moment as it sends its command.
        await timeline.wait(access, present.version, _WATCHER_GRACE_SECONDS)
        present = await timeline.present(access)
    return present.newest_place + present.outdated


async def event_frames(
    gateway: Gateway, access: ThreadAccess, wanted: Subscription, place: int
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(follow_thread(gateway, access, Cursor(place), 0)) as happenings:
            async for happening in happenings:
                match happening:
                    case Began(turn) if not turn.expired:
                        translation = Translation(turn)
                        # The thread has not kept a cancelled run's half-written message, but a page would.
                        silent = wanted.since is None and turn.status == "interrupted"
                        yield _frames(translation.begin(), wanted, silent)
                    case Sent(_, frames):
                        yield _frames(translation.go_on(frames), wanted, silent)
                    case Ended(turn) if not turn.expired:
                        yield _frames(translation.end(turn), wanted, silent)
                    case _:
                        yield b""
    except InvalidToken:
        raise BreakConnection from None  # clients reconnect unasked, with a new token if they have one
    except Denied as denial:
        yield frame("error", {"type": "error", "id": None, "error": "permission_denied", "message": denial.detail})


def _frames(events: Iterable[Told], wanted: Subscription, silent: bool) -> bytes:
    if silent:
        events = (one for one in events if one.channel != "messages")
    now, since = int(time.time() * 1000), wanted.since or 0
    return b"".join(_frame(one, now) for one in events if one.seq > since and wanted.wants(one.channel, one.namespace))


def _frame(told: Told, timestamp: int) -> bytes:
    params = {"namespace": told.namespace, "timestamp": timestamp, "data": told.data}
    if told.node:
        params["node"] = told.node
    event = {"type": "event", "event_id": told.event_id, "seq": told.seq, "method": told.method, "params": params}
    return frame(told.method, event, told.seq)
