"""The event stream of a thread: where it starts, and what one subscriber is sent."""

import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from threadgate.errors import Denied
from threadgate.protocols.thread_scoped.models import Subscription
from threadgate.protocols.thread_scoped.translation import ProtocolEvent, Translation
from threadgate.runs.responses import follow_thread
from threadgate.runs.timeline import Cursor, RunEnded, RunFrames, RunStarted, Timeline
from threadgate.streams.frames import frame
from threadgate.threads.access import ThreadAccess
from threadgate.threads.guards import AccessWatch

_WATCHER_CHANNELS = {"lifecycle", "input"}
_WATCHER_GRACE_SECONDS = 0.25


async def replay_start_us(timeline: Timeline, access: ThreadAccess, wanted: Subscription) -> int:
    """Picks the run at which a subscription starts.

    With no `since`, the newest run alone is replayed: clients take any run's end for that of their own.
    """
    head = await timeline.head(access, up_to_us=wanted.since)
    if wanted.since is not None:
        return head.newest_start_us
    if head.newest_run_id and not head.is_running and set(wanted.channels) == _WATCHER_CHANNELS:
        # The Python SDK opens this stream at the same moment as it sends its command.
        await timeline.wait(access, head.version, _WATCHER_GRACE_SECONDS)
        head = await timeline.head(access)
    return head.newest_start_us + head.outdated


async def event_frames(
    timeline: Timeline, watch: AccessWatch, wanted: Subscription, start_us: int
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(follow_thread(timeline, watch, Cursor(start_us), 0)) as events:
            async for event in events:
                match event:
                    case RunStarted(run) if not run.expired:
                        translation = Translation(run)
                        # The thread has not kept a cancelled run's half-written message, but a page would.
                        silent = wanted.since is None and run.status == "interrupted"
                        yield _frames(translation.begin(), wanted, silent)
                    case RunFrames(_, frames):
                        yield _frames(translation.translate(frames), wanted, silent)
                    case RunEnded(run) if not run.expired:
                        yield _frames(translation.end(run), wanted, silent)
                    case _:
                        yield b""
    except Denied as denial:
        yield frame("error", {"type": "error", "id": None, "error": "permission_denied", "message": denial.detail})


def _frames(events: Iterable[ProtocolEvent], wanted: Subscription, silent: bool) -> bytes:
    if silent:
        events = (one for one in events if one.channel != "messages")
    now, since = int(time.time() * 1000), wanted.since or 0
    return b"".join(_frame(one, now) for one in events if one.seq > since and wanted.wants(one.channel, one.namespace))


def _frame(event: ProtocolEvent, timestamp: int) -> bytes:
    params = {"namespace": event.namespace, "timestamp": timestamp, "data": event.data}
    if event.node:
        params["node"] = event.node
    body = {"type": "event", "event_id": event.event_id, "seq": event.seq, "method": event.method, "params": params}
    return frame(event.method, body, event.seq)
