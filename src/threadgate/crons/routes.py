"""The routes for crons, which start runs on a schedule."""

from typing import Annotated

from fastapi import Response

from threadgate.auth.caller import Caller
from threadgate.crons.models import Cron, CronFilter, CronPatch, CronRequest, CronSearch
from threadgate.crons.records import Crons, cron_json
from threadgate.db.idempotency import IdempotencyKey, at_most_once
from threadgate.db.pool import Database
from threadgate.http.guards import CallerWithDelete, CallerWithRead, CallerWithRun
from threadgate.http.limits import RequestLimits
from threadgate.http.listings import listing_response
from threadgate.http.parts import Provided
from threadgate.http.requests import OptionalIdempotencyKey, uuid_named
from threadgate.http.responses import no_content, reply, selected_list
from threadgate.http.routing import guarded_router
from threadgate.threads.guards import AccessWatcher, RunAccess

router = guarded_router("crons")
CronId = Annotated[str, uuid_named("cron_id")]


@router.post("/runs/crons", response_model=Cron)
async def create_cron(
    caller: CallerWithRun,
    body: CronRequest,
    key: OptionalIdempotencyKey,
    db: Provided[Database],
    crons: Provided[Crons],
) -> Response:
    """Creates a cron. Each firing is a stateless run, or with `on_run_completed: "keep"` a run on a new thread."""
    return await _create(db, crons, caller, None, body, key)


@router.post("/threads/{thread_id}/runs/crons", response_model=Cron)
async def create_thread_cron(
    access: RunAccess, body: CronRequest, key: OptionalIdempotencyKey, db: Provided[Database], crons: Provided[Crons]
) -> Response:
    return await _create(db, crons, access.caller, access.thread_id, body, key)


@router.post("/runs/crons/search", response_model=selected_list(Cron))
async def search_crons(
    caller: CallerWithRead,
    body: CronSearch,
    limits: Provided[RequestLimits],
    crons: Provided[Crons],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(body)
    found, watch = await crons.search(caller, body), watcher.watch_caller(caller)
    return listing_response(found, lambda row: cron_json(row, body.select), watch, page=(body.limit, body.offset))


@router.post("/runs/crons/count", response_model=int)
async def count_crons(caller: CallerWithRead, body: CronFilter, crons: Provided[Crons]) -> Response:
    return reply(await crons.count(caller, body))


@router.get("/runs/crons/{cron_id}", response_model=Cron)
async def get_cron(caller: CallerWithRead, cron_id: CronId, crons: Provided[Crons]) -> Response:
    return reply(cron_json(await crons.get(caller, cron_id)))


@router.patch("/runs/crons/{cron_id}", response_model=Cron)
async def update_cron(caller: CallerWithRun, cron_id: CronId, body: CronPatch, crons: Provided[Crons]) -> Response:
    return reply(cron_json(await crons.update(caller, cron_id, body)))


@router.delete("/runs/crons/{cron_id}", status_code=204)
async def delete_cron(caller: CallerWithDelete, cron_id: CronId, crons: Provided[Crons]) -> Response:
    await crons.delete(caller, cron_id)
    return no_content()


async def _create(
    db: Database, crons: Crons, caller: Caller, thread_id: str | None, body: CronRequest, key: IdempotencyKey | None
) -> Response:
    row = await at_most_once(
        db,
        key,
        lambda: crons.create(caller, thread_id, body, key),
        lambda earlier: crons.get(caller, earlier["created_id"]),
    )
    return reply(cron_json(row))
