"""The thread feed: the events of a thread's runs, one run after another, for as long as the client stays."""

import re
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Query, Request, Response
from pydantic import Field, field_validator

from threadgate.api.following import follow_thread
from threadgate.api.responses import EVENT_STREAM, LongResponse
from threadgate.api.routing import Services, guarded_router, requires
from threadgate.auth.caller import Permission
from threadgate.errors import GatewayError, InvalidRequest, Unavailable
from threadgate.fields import RequestModel
from threadgate.gateway import Gateway
from threadgate.logs import current_ids
from threadgate.runs.timeline import Began, Cursor, Ended, Sent, StateChanged, ThreadEvent
from threadgate.streams.frames import HEARTBEAT, frame, parse
from threadgate.threads.access import ThreadAccess
from threadgate.threads.state import state_json
from threadgate.worker.ending import error_json

router = guarded_router("threads")
FeedMode = Literal["run_modes", "lifecycle", "state_update"]
_EVENT_ID = re.compile(r"([0-9]{1,17})(?:-([0-9]{1,17}))?")


class FeedQuery(RequestModel):
    stream_modes: list[FeedMode] = Field(default_factory=list)
    stream_mode: list[FeedMode] = Field(default_factory=list, description="The Python SDK's name for `stream_modes`.")

    @field_validator("stream_modes", "stream_mode", mode="before")
    @classmethod
    def _split(cls, given: list[str]) -> Any:
        """Repeated, separated by commas, or as a JSON array."""
        return [name.strip('[]" ') for names in given for name in names.split(",")]


@router.get("/threads/{thread_id}/stream", response_class=Response, responses=EVENT_STREAM)
async def join_thread_stream(
    access: Annotated[ThreadAccess, requires(Permission.READ)],
    query: Annotated[FeedQuery, Query()],
    request: Request,
    gateway: Services,
) -> Response:
    """With `Last-Event-ID`, everything after that event (`-`: from the start). Without it, new events only."""
    modes = sorted({*query.stream_modes, *query.stream_mode}) or ["run_modes"]
    cursor = _cursor(request.headers.get("last-event-id"))
    present = await gateway.timeline.present(access)
    cursor = cursor or await gateway.timeline.live_cursor(present)
    location = f"/threads/{quote(access.thread_id, safe='')}/stream?stream_modes={','.join(modes)}"
    frames = _frames(gateway, access, cursor, present.state_version, modes)
    return LongResponse(frames, "text/event-stream", HEARTBEAT, {"location": location})


def _cursor(last_id: str | None) -> Cursor | None:
    if not last_id:
        return None
    if last_id in ("-", "-1"):
        return Cursor()
    if not (parts := _EVENT_ID.fullmatch(last_id)):
        raise InvalidRequest("Last-Event-ID must be the id of an event of this thread's feed, or -.")
    return Cursor(int(parts[1]), int(parts[2]) if parts[2] else None)


def _event_id(place: int, event_id: int | None = None) -> str:
    return str(place) if event_id is None else f"{place}-{event_id}"


async def _frames(
    gateway: Gateway, access: ThreadAccess, cursor: Cursor, state_version: int, modes: Collection[str]
) -> AsyncGenerator[bytes]:
    # An id with no event, so that a client which is cut off before its first event misses nothing either.
    yield f"id: {_event_id(cursor.place, cursor.event_id)}\n\n".encode()
    try:
        async with aclosing(follow_thread(gateway, access, cursor, state_version)) as happenings:
            async for happening in happenings:
                if isinstance(happening, StateChanged) and "state_update" in modes:
                    with suppress(Unavailable):
                        yield await _state_update(gateway, access)
                else:
                    yield _about_runs(happening, modes)
    except GatewayError as error:
        yield frame("error", error_json(error, current_ids().request_id))


async def _state_update(gateway: Gateway, access: ThreadAccess) -> bytes:
    now = await gateway.access.open(access.caller, access.thread_id, Permission.READ)  # its graph may have changed
    return frame("state_update", {"state": state_json(await gateway.states.snapshot(now, {}))})


def _about_runs(happening: ThreadEvent, modes: Collection[str]) -> bytes:
    everything = "run_modes" in modes
    if not everything and "lifecycle" not in modes:
        return b""
    match happening:
        case Began(turn):  # a run that streams nothing has no such event of its own
            return frame("metadata", {"run_id": turn.run_id, "attempt": 1}, _event_id(turn.place, 0))
        case Sent(turn, frames):
            return b"".join(
                frame(event.name, event.encoded, _event_id(turn.place, event.id) if event.id else None)
                for event in parse(frames)
                if (event.id != 1 if event.name == "metadata" else everything)
            )
        case Ended(turn):
            gap = frame("gap", {"reason": "expired"}) if turn.expired and everything else b""
            return gap + frame("metadata", {"status": "run_done", "run_id": turn.run_id}, _event_id(turn.place + 1))
    return b""
