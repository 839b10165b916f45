"""Starting, following, listing and cancelling runs."""

from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import Field

from threadgate.approvals.decisions import named_interrupts
from threadgate.approvals.records import Approvals
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.handlers import Handlers, as_id
from threadgate.db.idempotency import IdempotencyKey
from threadgate.errors import InvalidRequest, RunNotFound
from threadgate.fields import require_uuid
from threadgate.http.guards import CallerWhoStartsRuns, CallerWithRead, CallerWithRun
from threadgate.http.limits import RequestLimits
from threadgate.http.listings import listing_response
from threadgate.http.parts import Provided
from threadgate.http.places import light, streaming
from threadgate.http.requests import OptionalIdempotencyKey, uuid_named
from threadgate.http.responses import EVENT_STREAM, no_content, reply, selected_list
from threadgate.http.routing import guarded_router
from threadgate.runs.admission import Accepted
from threadgate.runs.models import (
    BatchedRun,
    BulkCancel,
    CancelQuery,
    CommandRequest,
    JoinQuery,
    Run,
    RunList,
    RunRequest,
)
from threadgate.runs.queries import Runs, run_json
from threadgate.runs.responses import FollowedRun, RunResponder, locations
from threadgate.runs.submission import RunSubmitter
from threadgate.threads.access import AccessControl, ThreadAccess
from threadgate.threads.guards import AccessWatcher, ReadAccess, ReadOneRun, requires_for_run
from threadgate.worker.worker import Worker

router = guarded_router("runs")
RunId = Annotated[str, uuid_named("run_id")]
Batch = Annotated[list[BatchedRun], Field(max_length=1000)]


@router.post("/threads/{thread_id}/runs/wait", response_model=Any)
@light
@streaming
async def wait_for_run(
    caller: CallerWhoStartsRuns,
    thread_id: str,
    body: RunRequest,
    key: OptionalIdempotencyKey,
    submitter: Provided[RunSubmitter],
    responder: Provided[RunResponder],
) -> Response:
    accepted = await submitter.start(caller, thread_id, body, key)
    return _follow_new(responder, accepted, body, key).wait()


@router.post("/threads/{thread_id}/runs/stream", response_class=Response, responses=EVENT_STREAM)
@light
@streaming
async def stream_run(
    caller: CallerWhoStartsRuns,
    thread_id: str,
    body: RunRequest,
    key: OptionalIdempotencyKey,
    control: Provided[AccessControl],
    approvals: Provided[Approvals],
    submitter: Provided[RunSubmitter],
    responder: Provided[RunResponder],
) -> Response:
    if answers := body.answers_from_parent():
        await _resume_with(control, approvals, caller, thread_id, body, answers)
    accepted = await submitter.start(caller, thread_id, _with_default_stream_mode(body), key)
    return _follow_new(responder, accepted, body, key).stream()


@router.post("/threads/{thread_id}/runs", response_model=Run)
@light
async def create_run(
    caller: CallerWhoStartsRuns,
    thread_id: str,
    body: RunRequest,
    key: OptionalIdempotencyKey,
    runs: Provided[Runs],
    submitter: Provided[RunSubmitter],
) -> Response:
    return await _created(runs, await submitter.start(caller, thread_id, _with_default_stream_mode(body), key))


@router.post("/runs/wait", response_model=Any)
@light
@streaming
async def wait_for_stateless_run(
    caller: CallerWithRun,
    body: RunRequest,
    key: OptionalIdempotencyKey,
    submitter: Provided[RunSubmitter],
    responder: Provided[RunResponder],
) -> Response:
    accepted = await submitter.start(caller, None, body, key)
    return _follow_new(responder, accepted, body, key).wait()


@router.post("/runs/stream", response_class=Response, responses=EVENT_STREAM)
@light
@streaming
async def stream_stateless_run(
    caller: CallerWithRun,
    body: RunRequest,
    key: OptionalIdempotencyKey,
    submitter: Provided[RunSubmitter],
    responder: Provided[RunResponder],
) -> Response:
    accepted = await submitter.start(caller, None, _with_default_stream_mode(body), key)
    return _follow_new(responder, accepted, body, key).stream()


@router.post("/runs", response_model=Run)
@light
async def create_stateless_run(
    caller: CallerWithRun,
    body: RunRequest,
    key: OptionalIdempotencyKey,
    runs: Provided[Runs],
    submitter: Provided[RunSubmitter],
) -> Response:
    return await _created(runs, await submitter.start(caller, None, _with_default_stream_mode(body), key))


@router.post("/runs/batch", response_model=list[Run])
async def create_runs(
    caller: CallerWithRun,
    body: Batch,
    key: OptionalIdempotencyKey,
    limits: Provided[RequestLimits],
    submitter: Provided[RunSubmitter],
    runs: Provided[Runs],
) -> Response:
    """Accepts all of the runs or none. One without a `thread_id` is stateless."""
    for request in body:
        _with_default_stream_mode(request)
    accepted = await submitter.start_all(caller, body, key, limits.body_bytes) if body else []
    return reply([run_json(one.run or await runs.get(one.access, one.run_id)) for one in accepted])


@router.delete("/threads/{thread_id}/runs/{run_id}", status_code=204)
async def delete_run(
    access: Annotated[ThreadAccess, requires_for_run(Permission.DELETE)], run_id: RunId, runs: Provided[Runs]
) -> Response:
    """Deletes the record and events of a run that has ended or has not started. What it did to the thread stays."""
    await runs.delete(access, run_id)
    return no_content()


@router.get("/threads/{thread_id}/runs", response_model=selected_list(Run))
async def list_runs(
    access: ReadAccess,
    query: Annotated[RunList, Query()],
    limits: Provided[RequestLimits],
    runs: Provided[Runs],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(query)
    found = await runs.of_thread(access, query)
    return listing_response(found, lambda row: run_json(row, query.select), watcher.watch(access))


@router.get("/threads/{thread_id}/runs/{run_id}", response_model=Run)
async def get_run(access: ReadOneRun, run_id: RunId, runs: Provided[Runs]) -> Response:
    return reply(run_json(await runs.get(access, run_id)))


@router.get("/threads/{thread_id}/runs/{run_id}/join", response_model=Any)
@streaming
async def join_run(
    access: ReadOneRun, run_id: RunId, query: Annotated[JoinQuery, Query()], responder: Provided[RunResponder]
) -> Response:
    followed = await responder.follow_existing(access, run_id, cancel_on_disconnect=query.cancel_on_disconnect)
    return followed.wait()


@router.get("/threads/{thread_id}/runs/{run_id}/stream", response_class=Response, responses=EVENT_STREAM)
@streaming
async def join_run_stream(
    access: ReadOneRun,
    run_id: RunId,
    query: Annotated[JoinQuery, Query()],
    request: Request,
    responder: Provided[RunResponder],
) -> Response:
    """With `Last-Event-ID`, everything after that event (`-1`: from the start). Without it, new events only."""
    followed = await responder.follow_existing(access, run_id, cancel_on_disconnect=query.cancel_on_disconnect)
    last_id = request.headers.get("last-event-id")
    if last_id and last_id not in ("-1", "-") and not (last_id.isascii() and last_id.isdecimal() and len(last_id) < 18):
        raise InvalidRequest("Last-Event-ID must be the id of an event of this run, or -1.")
    after_id = await responder.follower.live_id(run_id) if not last_id else 0 if last_id[0] == "-" else int(last_id)
    return followed.stream(after_id, query.stream_mode)


@router.get("/runs/{run_id}/stream", response_class=Response, responses=EVENT_STREAM)
@streaming
async def join_stateless_run_stream(
    caller: CallerWithRead,
    run_id: RunId,
    query: Annotated[JoinQuery, Query()],
    request: Request,
    runs: Provided[Runs],
    control: Provided[AccessControl],
    responder: Provided[RunResponder],
    handlers: Provided[Handlers],
) -> Response:
    thread_id = await runs.thread_of(caller, run_id) or run_id  # no thread has a run's id
    caller = await handlers.ask(caller, "threads", "read", {"thread_id": as_id(thread_id), "run_id": as_id(run_id)})
    access = await control.open(caller, thread_id, Permission.READ, run_id=run_id)
    return await join_run_stream(access, run_id, query, request, responder)


@router.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=202, responses={200: {"description": "Ended"}})
@light
async def cancel_run(
    access: Annotated[ThreadAccess, requires_for_run(Permission.RUN)],
    run_id: RunId,
    query: Annotated[CancelQuery, Query()],
    runs: Provided[Runs],
    worker: Provided[Worker],
    responder: Provided[RunResponder],
) -> Response:
    followed = await responder.follow_existing(access, run_id) if query.wait else None  # a rollback deletes the run
    if not await runs.cancel(access, [run_id], query.action):
        raise RunNotFound("This thread has no such run that is waiting or running.")
    worker.wake()
    return followed.wait(with_result=False) if followed else Response(status_code=202)


@router.post("/runs/cancel", status_code=204)
@light
async def cancel_runs(
    caller: CallerWithRun,
    body: BulkCancel,
    query: Annotated[CancelQuery, Query()],
    control: Provided[AccessControl],
    runs: Provided[Runs],
    worker: Provided[Worker],
) -> Response:
    """The runs that match every filter that is given: on one thread, or else among those that the caller started."""
    on_thread = (await control.open(caller, body.thread_id, Permission.RUN)).thread_id if body.thread_id else None
    named = None if body.run_ids is None else [require_uuid("run_ids", one) for one in body.run_ids]
    statuses = [body.status] if body.status and body.status != "all" else ["pending", "running"]
    cancelled: list[str] = []
    for thread_id, run_ids in (await runs.unfinished(caller, statuses, on_thread, named)).items():
        if (found := await control.find(caller, thread_id)) and found.may(Permission.RUN):
            cancelled += await runs.cancel(found, run_ids, query.action)
    worker.wake()
    if query.wait:
        await runs.until_ended(cancelled)
    return no_content()


def _with_default_stream_mode(body: RunRequest) -> RunRequest:
    body.stream_mode = body.stream_mode or ["values"]
    return body


async def _resume_with(
    control: AccessControl,
    approvals: Approvals,
    caller: Caller,
    thread_id: str,
    body: RunRequest,
    answers: dict[str, Any],
) -> None:
    """Turns a parent graph's answers to this thread's interrupts into an ordinary `command`, and drops the others."""
    access = await control.find(caller, thread_id)
    if access and (ours := await approvals.ever_asked(access.thread_id, named_interrupts(answers))):
        body.input, body.command = None, CommandRequest(resume={one: answers[one] for one in ours})


def _follow_new(
    responder: RunResponder, accepted: Accepted, body: RunRequest, key: IdempotencyKey | None
) -> FollowedRun:
    discard = not key and not body.stream_resumable  # else the client may come back for the result
    return responder.follow_new(accepted, cancel_on_disconnect=body.on_disconnect == "cancel", discard_thread=discard)


async def _created(runs: Runs, accepted: Accepted) -> Response:
    run = accepted.run or await runs.get(accepted.access, accepted.run_id)
    return reply(run_json(run), headers=locations(accepted.access, accepted.run_id))
