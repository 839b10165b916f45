"""Runs on a schedule."""

from typing import Annotated

from fastapi import Response

from threadgate.api import shapes
from threadgate.api.responses import no_content, page, reply
from threadgate.api.routing import Key, Services, caller_with, guarded_router, requires
from threadgate.auth.caller import Caller, Permission
from threadgate.crons.models import CronFilter, CronPatch, CronRequest, CronSearch
from threadgate.crons.records import cron_json
from threadgate.db.idempotency import at_most_once
from threadgate.gateway import Gateway
from threadgate.threads.access import ThreadAccess

router = guarded_router("crons")

Reader = Annotated[Caller, caller_with(Permission.READ)]
Runner = Annotated[Caller, caller_with(Permission.RUN)]


@router.post("/runs/crons", response_model=shapes.Cron)
async def create_cron(caller: Runner, body: CronRequest, key: Key, gateway: Services) -> Response:
    """Each firing is a stateless run, or with `on_run_completed: "keep"` a run on a new thread."""
    return await _create(gateway, caller, None, body, key)


@router.post("/threads/{thread_id}/runs/crons", response_model=shapes.Cron)
async def create_thread_cron(
    access: Annotated[ThreadAccess, requires(Permission.RUN)], body: CronRequest, key: Key, gateway: Services
) -> Response:
    return await _create(gateway, access.caller, access.thread_id, body, key)


@router.post("/runs/crons/search", response_model=list[shapes.SelectedCron])
async def search_crons(caller: Reader, body: CronSearch, gateway: Services) -> Response:
    found = await gateway.crons.search(caller, body)
    return page([cron_json(row, body.select) for row in found], body.limit, body.offset)


@router.post("/runs/crons/count", response_model=int)
async def count_crons(caller: Reader, body: CronFilter, gateway: Services) -> Response:
    return reply(await gateway.crons.count(caller, body))


@router.get("/runs/crons/{cron_id}", response_model=shapes.Cron)
async def get_cron(caller: Reader, cron_id: str, gateway: Services) -> Response:
    return reply(cron_json(await gateway.crons.get(caller, cron_id)))


@router.patch("/runs/crons/{cron_id}", response_model=shapes.Cron)
async def update_cron(caller: Runner, cron_id: str, body: CronPatch, gateway: Services) -> Response:
    return reply(cron_json(await gateway.crons.update(caller, cron_id, body)))


@router.delete("/runs/crons/{cron_id}", status_code=204)
async def delete_cron(
    caller: Annotated[Caller, caller_with(Permission.DELETE)], cron_id: str, gateway: Services
) -> Response:
    await gateway.crons.delete(caller, cron_id)
    return no_content()


async def _create(gateway: Gateway, caller: Caller, thread_id: str | None, body: CronRequest, key: Key) -> Response:
    row = await at_most_once(
        gateway.db,
        key,
        lambda: gateway.crons.create(caller, thread_id, body, key),
        lambda earlier: gateway.crons.get(caller, earlier["created_id"]),
    )
    return reply(cron_json(row))
