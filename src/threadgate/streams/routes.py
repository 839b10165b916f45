"""The thread feed: the events of a thread's runs, one run after another, for as long as the client stays."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated
from urllib.parse import quote

from fastapi import Query, Request, Response

from threadgate.auth.caller import Permission
from threadgate.errors import GatewayError, InvalidRequest, Unavailable
from threadgate.http.parts import Provided
from threadgate.http.places import current_place, streaming
from threadgate.http.responses import EVENT_STREAM, LongResponse
from threadgate.http.routing import guarded_router
from threadgate.logs import current_ids
from threadgate.runs.responses import follow_thread
from threadgate.runs.timeline import Cursor, RunEnded, RunFrames, RunStarted, StateChanged, ThreadEvent, Timeline
from threadgate.streams.frames import HEARTBEAT, frame, parse
from threadgate.streams.models import ThreadStreamQuery
from threadgate.threads.access import AccessControl, ThreadAccess
from threadgate.threads.guards import AccessWatcher, ReadAccess
from threadgate.threads.state import States, state_json
from threadgate.worker.ending import error_json

router = guarded_router("threads")
_EVENT_ID = re.compile(r"([0-9]{1,17})(?:-([0-9]{1,17}))?")


@router.get("/threads/{thread_id}/stream", response_class=Response, responses=EVENT_STREAM)
@streaming
async def join_thread_stream(
    access: ReadAccess,
    query: Annotated[ThreadStreamQuery, Query()],
    request: Request,
    timeline: Provided[Timeline],
    watcher: Provided[AccessWatcher],
    control: Provided[AccessControl],
    states: Provided[States],
) -> Response:
    """With `Last-Event-ID`, everything after that event (`-`: from the start). Without it, new events only."""
    modes = sorted({*query.stream_modes, *query.stream_mode}) or ["run_modes"]
    cursor = _cursor(request.headers.get("last-event-id"))
    head = await timeline.head(access)
    cursor = cursor or await timeline.live_cursor(head)
    location = f"/threads/{quote(access.thread_id, safe='')}/stream?stream_modes={','.join(modes)}"
    events = follow_thread(timeline, watcher.watch(access), cursor, head.state_updated_us)
    frames = _frames(events, cursor, modes, partial(_state_update, control, states, access))
    return LongResponse(frames, "text/event-stream", HEARTBEAT, {"location": location})


def _cursor(last_id: str | None) -> Cursor | None:
    if not last_id:
        return None
    if last_id in ("-", "-1"):
        return Cursor()
    if not (parts := _EVENT_ID.fullmatch(last_id)):
        raise InvalidRequest("Last-Event-ID must be the id of an event of this thread's feed, or -.")
    return Cursor(int(parts[1]), int(parts[2]) if parts[2] else None)


def _event_id(start_us: int, event_id: int | None = None) -> str:
    return str(start_us) if event_id is None else f"{start_us}-{event_id}"


async def _frames(
    events: AsyncGenerator[ThreadEvent],
    cursor: Cursor,
    modes: Collection[str],
    state_update: Callable[[], Awaitable[bytes]],
) -> AsyncGenerator[bytes]:
    # An id with no event, so that a client which is cut off before its first event misses nothing either.
    yield f"id: {_event_id(cursor.start_us, cursor.event_id)}\n\n".encode()
    try:
        async with aclosing(events):
            async for event in events:
                if isinstance(event, StateChanged) and "state_update" in modes:
                    await current_place().take()  # for as long as it holds a copy of the state
                    with suppress(Unavailable):
                        yield await state_update()
                    yield b""  # so that the response lets go of it
                    current_place().leave()
                else:
                    yield _run_frames(event, modes)
    except GatewayError as error:
        yield frame("error", error_json(error, current_ids().request_id))


async def _state_update(control: AccessControl, states: States, access: ThreadAccess) -> bytes:
    now = await control.open(access.caller, access.thread_id, Permission.READ)  # its graph may have changed
    return frame("state_update", {"state": state_json(await states.snapshot(now, {}))})


def _run_frames(event: ThreadEvent, modes: Collection[str]) -> bytes:
    everything = "run_modes" in modes
    if not everything and "lifecycle" not in modes:
        return b""
    match event:
        case RunStarted(run):  # a run that streams nothing has no such event of its own
            return frame("metadata", {"run_id": run.run_id, "attempt": 1}, _event_id(run.start_us, 0))
        case RunFrames(run, frames):
            return b"".join(
                frame(one.name, one.encoded, _event_id(run.start_us, one.id) if one.id else None)
                for one in parse(frames)
                if (one.id != 1 if one.name == "metadata" else everything)
            )
        case RunEnded(run):
            gap = frame("gap", {"reason": "expired"}) if run.expired and everything else b""
            return gap + frame("metadata", {"status": "run_done", "run_id": run.run_id}, _event_id(run.start_us + 1))
    return b""
