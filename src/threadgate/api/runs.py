"""Starting, following, listing and cancelling runs."""

from typing import Annotated, Any

import orjson
from fastapi import Query, Request, Response
from pydantic import Field, field_validator

from threadgate.api import shapes
from threadgate.api.following import RunResponses, locations
from threadgate.api.responses import EVENT_STREAM, no_content, reply
from threadgate.api.routing import Key, Services, caller_with, guarded_router, requires
from threadgate.approvals.decisions import named_interrupts
from threadgate.auth.caller import Caller, Permission
from threadgate.errors import InvalidRequest, RunNotFound
from threadgate.fields import RequestModel, require_uuid
from threadgate.gateway import Gateway
from threadgate.runs.admission import Accepted
from threadgate.runs.models import BatchedRun, BulkCancel, CancelAction, CommandRequest, RunList, RunRequest, StreamMode
from threadgate.runs.queries import run_json
from threadgate.threads.access import ThreadAccess

router = guarded_router("runs")
# Which of these a run needs follows from what it would do: see runs/planning.py.
Starter = Annotated[Caller, caller_with(Permission.RUN, Permission.RESUME, Permission.APPROVE)]
Runner = Annotated[Caller, caller_with(Permission.RUN)]
Reading = Annotated[ThreadAccess, requires(Permission.READ)]
Batch = Annotated[list[BatchedRun], Field(max_length=1000)]


class CancelQuery(RequestModel):
    action: CancelAction = "interrupt"
    wait: bool = False


class JoinQuery(RequestModel):
    cancel_on_disconnect: bool = False
    stream_mode: list[StreamMode] = Field(default_factory=list)

    @field_validator("stream_mode", mode="before")
    @classmethod
    def _names_or_a_json_array(cls, given: list[str]) -> Any:
        return orjson.loads(given[0]) if given and given[0].startswith("[") else given


@router.post("/threads/{thread_id}/runs/wait", response_model=Any)
async def wait_for_run(caller: Starter, thread_id: str, body: RunRequest, key: Key, gateway: Services) -> Response:
    return _following(gateway, await gateway.starter.start(caller, thread_id, body, key), body, key).wait()


@router.post("/threads/{thread_id}/runs/stream", response_class=Response, responses=EVENT_STREAM)
async def stream_run(caller: Starter, thread_id: str, body: RunRequest, key: Key, gateway: Services) -> Response:
    if answers := body.answers_from_parent():
        await _resume_with(gateway, caller, thread_id, body, answers)
    return _following(gateway, await gateway.starter.start(caller, thread_id, _streamed(body), key), body, key).stream()


@router.post("/threads/{thread_id}/runs", response_model=shapes.Run)
async def create_run(caller: Starter, thread_id: str, body: RunRequest, key: Key, gateway: Services) -> Response:
    return await _created(gateway, await gateway.starter.start(caller, thread_id, _streamed(body), key))


@router.post("/runs/wait", response_model=Any)
async def wait_for_stateless_run(caller: Runner, body: RunRequest, key: Key, gateway: Services) -> Response:
    return _following(gateway, await gateway.starter.start(caller, None, body, key), body, key).wait()


@router.post("/runs/stream", response_class=Response, responses=EVENT_STREAM)
async def stream_stateless_run(caller: Runner, body: RunRequest, key: Key, gateway: Services) -> Response:
    return _following(gateway, await gateway.starter.start(caller, None, _streamed(body), key), body, key).stream()


@router.post("/runs", response_model=shapes.Run)
async def create_stateless_run(caller: Runner, body: RunRequest, key: Key, gateway: Services) -> Response:
    return await _created(gateway, await gateway.starter.start(caller, None, _streamed(body), key))


@router.post("/runs/batch", response_model=list[shapes.Run])
async def create_runs(caller: Runner, body: Batch, key: Key, gateway: Services) -> Response:
    """Accepts all of the runs or none. One without a `thread_id` is stateless."""
    for request in body:
        _streamed(request)
    accepted = await gateway.starter.start_all(caller, body, key) if body else []
    return reply([run_json(one.run or await gateway.runs.get(one.access, one.run_id)) for one in accepted])


@router.delete("/threads/{thread_id}/runs/{run_id}", status_code=204)
async def delete_run(
    access: Annotated[ThreadAccess, requires(Permission.DELETE)], run_id: str, gateway: Services
) -> Response:
    """Deletes the record and events of a run that has ended or has not started. What it did to the thread stays."""
    await gateway.runs.delete(access, run_id)
    return no_content()


@router.get("/threads/{thread_id}/runs", response_model=list[shapes.SelectedRun])
async def list_runs(access: Reading, query: Annotated[RunList, Query()], gateway: Services) -> Response:
    return reply([run_json(row, query.select) for row in await gateway.runs.of_thread(access, query)])


@router.get("/threads/{thread_id}/runs/{run_id}", response_model=shapes.Run)
async def get_run(access: Reading, run_id: str, gateway: Services) -> Response:
    return reply(run_json(await gateway.runs.get(access, run_id)))


@router.get("/threads/{thread_id}/runs/{run_id}/join", response_model=Any)
async def join_run(access: Reading, run_id: str, query: Annotated[JoinQuery, Query()], gateway: Services) -> Response:
    return (await _joining(gateway, access, run_id, query)).wait()


@router.get("/threads/{thread_id}/runs/{run_id}/stream", response_class=Response, responses=EVENT_STREAM)
async def join_run_stream(
    access: Reading, run_id: str, query: Annotated[JoinQuery, Query()], request: Request, gateway: Services
) -> Response:
    """With `Last-Event-ID`, everything after that event (`-1`: from the start). Without it, new events only."""
    responses = await _joining(gateway, access, run_id, query)
    last_id = request.headers.get("last-event-id")
    if last_id and last_id not in ("-1", "-") and not (last_id.isascii() and last_id.isdecimal() and len(last_id) < 18):
        raise InvalidRequest("Last-Event-ID must be the id of an event of this run, or -1.")
    after_id = await gateway.follower.live_id(run_id) if not last_id else 0 if last_id[0] == "-" else int(last_id)
    return responses.stream(after_id, query.stream_mode)


@router.get("/runs/{run_id}/stream", response_class=Response, responses=EVENT_STREAM)
async def join_stateless_run_stream(
    caller: Annotated[Caller, caller_with(Permission.READ)],
    run_id: str,
    query: Annotated[JoinQuery, Query()],
    request: Request,
    gateway: Services,
) -> Response:
    thread_id = await gateway.runs.thread_of(caller, run_id) or run_id  # no thread has a run's id
    access = await gateway.access.open(caller, thread_id, Permission.READ, run_id=run_id)
    return await join_run_stream(access, run_id, query, request, gateway)


@router.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=202, responses={200: {"description": "Ended"}})
async def cancel_run(
    access: Annotated[ThreadAccess, requires(Permission.RUN)],
    run_id: str,
    query: Annotated[CancelQuery, Query()],
    gateway: Services,
) -> Response:
    if not await gateway.runs.cancel(access, [run_id], query.action):
        raise RunNotFound("This thread has no such run that is waiting or running.")
    gateway.worker.wake()
    return RunResponses(gateway, access, run_id).wait(with_result=False) if query.wait else Response(status_code=202)


@router.post("/runs/cancel", status_code=204)
async def cancel_runs(
    caller: Runner, body: BulkCancel, query: Annotated[CancelQuery, Query()], gateway: Services
) -> Response:
    """The named runs of one thread, or by `status` those of one thread or all that the caller started."""
    if body.thread_id:
        access = await gateway.access.open(caller, body.thread_id, Permission.RUN)
    if body.thread_id and body.run_ids:
        await gateway.runs.cancel(access, [require_uuid("run_ids", one) for one in body.run_ids], query.action)
    else:
        statuses = ["pending", "running"] if body.status == "all" else [str(body.status)]
        by_thread = await gateway.runs.unfinished(caller, statuses, access.thread_id if body.thread_id else None)
        for thread_id, run_ids in by_thread.items():
            if (found := await gateway.access.find(caller, thread_id)) and found.may(Permission.RUN):
                await gateway.runs.cancel(found, run_ids, query.action)
    gateway.worker.wake()
    return no_content()


def _streamed(body: RunRequest) -> RunRequest:
    body.stream_mode = body.stream_mode or ["values"]
    return body


async def _resume_with(
    gateway: Gateway, caller: Caller, thread_id: str, body: RunRequest, answers: dict[str, Any]
) -> None:
    """Answers to this thread's interrupts become an ordinary `command`, checked as any. The others are the parent's."""
    access = await gateway.access.find(caller, thread_id)
    if access and (ours := await gateway.approvals.ever_asked(access.thread_id, named_interrupts(answers))):
        body.input, body.command = None, CommandRequest(resume={one: answers[one] for one in ours})


def _following(gateway: Gateway, accepted: Accepted, body: RunRequest, key: Key) -> RunResponses:
    access = accepted.access
    cancel = body.on_disconnect == "cancel" and access.may(Permission.RUN)
    discard = access.temporary and not key and not body.stream_resumable
    return RunResponses(gateway, access, accepted.run_id, accepted.feed, cancel_on_disconnect=cancel, discard=discard)


async def _joining(gateway: Gateway, access: ThreadAccess, run_id: str, query: JoinQuery) -> RunResponses:
    if query.cancel_on_disconnect:
        access.require(Permission.RUN)
    await gateway.runs.get(access, run_id)
    return RunResponses(gateway, access, run_id, cancel_on_disconnect=query.cancel_on_disconnect)


async def _created(gateway: Gateway, accepted: Accepted) -> Response:
    run = accepted.run or await gateway.runs.get(accepted.access, accepted.run_id)
    return reply(run_json(run), headers=locations(accepted.access, accepted.run_id))
