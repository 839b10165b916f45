"""The routes of the thread-scoped protocol."""

from typing import Annotated

from fastapi import Depends, Response

from threadgate.approvals.records import Approvals
from threadgate.http.guards import CallerWhoStartsRuns
from threadgate.http.operations import LEFT_TO_SUBMITTER, READ_THREAD, asks
from threadgate.http.parts import Provided
from threadgate.http.places import light, streaming
from threadgate.http.requests import OptionalIdempotencyKey
from threadgate.http.responses import EVENT_STREAM, LongResponse, reply
from threadgate.http.routing import guarded_router
from threadgate.protocols.thread_scoped.commands import CommandHandler
from threadgate.protocols.thread_scoped.events import event_frames, replay_start_us
from threadgate.protocols.thread_scoped.models import Command, CommandResult, Subscription
from threadgate.runs.queries import Runs
from threadgate.runs.submission import RunSubmitter
from threadgate.runs.timeline import Timeline
from threadgate.streams.frames import HEARTBEAT
from threadgate.threads.access import AccessControl
from threadgate.threads.guards import AccessWatcher, ReadAccess

router = guarded_router("thread-scoped protocol")


async def command_handler(
    submitter: Provided[RunSubmitter],
    control: Provided[AccessControl],
    approvals: Provided[Approvals],
    runs: Provided[Runs],
    timeline: Provided[Timeline],
) -> CommandHandler:
    return CommandHandler(submitter, control, approvals, runs, timeline)


@router.post("/threads/{thread_id}/commands", response_model=CommandResult)
@asks(LEFT_TO_SUBMITTER)
@light
async def send_command(
    caller: CallerWhoStartsRuns,
    thread_id: str,
    body: Command,
    key: OptionalIdempotencyKey,
    handler: Annotated[CommandHandler, Depends(command_handler)],
) -> Response:
    """`run.start`, which creates the thread if needed, or `input.respond`."""
    return reply(await handler.execute(caller, thread_id, body, key))


@router.post("/threads/{thread_id}/stream/events", response_class=Response, responses=EVENT_STREAM)
@asks(READ_THREAD)
@streaming
async def stream_events(
    access: ReadAccess, body: Subscription, timeline: Provided[Timeline], watcher: Provided[AccessWatcher]
) -> Response:
    """The newest run from its start, or all events after `since`, and then every later run."""
    frames = event_frames(timeline, watcher.watch(access), body, await replay_start_us(timeline, access, body))
    return LongResponse(frames, "text/event-stream", HEARTBEAT, {})
