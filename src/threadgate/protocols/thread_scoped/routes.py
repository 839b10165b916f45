"""The routes of the thread-scoped protocol."""

from typing import Annotated

from fastapi import Response

from threadgate.api.responses import EVENT_STREAM, LongResponse, reply
from threadgate.api.routing import Key, Services, guarded_router, requires
from threadgate.api.runs import Starter
from threadgate.auth.caller import Permission
from threadgate.protocols.thread_scoped.commands import execute
from threadgate.protocols.thread_scoped.events import event_frames, first_place
from threadgate.protocols.thread_scoped.models import Command, CommandResult, Subscription
from threadgate.streams.frames import HEARTBEAT
from threadgate.threads.access import ThreadAccess

router = guarded_router("thread-scoped protocol")


@router.post("/threads/{thread_id}/commands", response_model=CommandResult)
async def send_command(caller: Starter, thread_id: str, body: Command, key: Key, gateway: Services) -> Response:
    """`run.start`, which creates the thread if needed, or `input.respond`."""
    return reply(await execute(gateway, caller, thread_id, body, key))


@router.post("/threads/{thread_id}/stream/events", response_class=Response, responses=EVENT_STREAM)
async def stream_events(
    access: Annotated[ThreadAccess, requires(Permission.READ)], body: Subscription, gateway: Services
) -> Response:
    """The newest run from its start, or all events after `since`, and then every later run."""
    place = await first_place(gateway.timeline, access, body)
    return LongResponse(event_frames(gateway, access, body, place), "text/event-stream", HEARTBEAT, {})
