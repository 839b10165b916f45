"""Threads, and who they are shared with."""

import asyncio
import dataclasses
from typing import Annotated

from fastapi import Query, Request, Response

from threadgate.api import shapes
from threadgate.api.responses import no_content, page, reply
from threadgate.api.routing import Key, Services, caller_with, guarded_router, requires
from threadgate.auth.blocks import MAX_STALENESS_SECONDS
from threadgate.auth.caller import Caller, Permission
from threadgate.db.idempotency import at_most_once
from threadgate.db.pool import Row
from threadgate.errors import InvalidRequest, InvalidUpdate, ThreadExists
from threadgate.fields import Name, check_size
from threadgate.gateway import Gateway
from threadgate.logs import current_ids
from threadgate.threads import copies, grants
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import (
    Grant,
    Superstep,
    ThreadCreate,
    ThreadFilter,
    ThreadPatch,
    ThreadSearch,
    ThreadView,
)
from threadgate.threads.queries import thread_json
from threadgate.threads.search import count_threads, search_threads

router = guarded_router("threads")
Reader = Annotated[Caller, caller_with(Permission.READ)]
Runner = Annotated[Caller, caller_with(Permission.RUN)]
Deleter = Annotated[Caller, caller_with(Permission.DELETE, Permission.ADMIN)]
Reading = Annotated[ThreadAccess, requires(Permission.READ)]
Running = Annotated[ThreadAccess, requires(Permission.RUN)]


@router.post("/threads", response_model=shapes.Thread)
async def create_thread(caller: Runner, body: ThreadCreate, key: Key, gateway: Services) -> Response:
    check_size("metadata", body.metadata, gateway.settings.max_metadata_bytes)
    if body.ttl:
        caller.require(Permission.DELETE)

    async def existing(thread_id: str) -> Row:
        current_ids().thread_id = thread_id
        access = await gateway.access.find(caller, thread_id)
        if access is None or Permission.READ not in access.allowed:
            raise ThreadExists
        return await gateway.threads.get(access)

    async def create() -> Row:
        access = gateway.access.to_create(caller, body.thread_id)
        if body.supersteps:
            access = dataclasses.replace(access, labelled_graph_id=str(body.metadata.get("graph_id")))
            gateway.editor.require_editing(access)
        if row := await gateway.threads.create(access, body.metadata, key, body.ttl):
            return await _fill(gateway, access, body.supersteps) if body.supersteps else row
        if body.if_exists == "raise":
            raise ThreadExists
        return await existing(access.thread_id)

    row = await at_most_once(gateway.db, key, create, lambda earlier: existing(earlier["thread_id"]))
    return reply(thread_json(row, readable=Permission.READ in caller.permissions))


async def _fill(gateway: Gateway, access: ThreadAccess, supersteps: list[Superstep]) -> Row:
    try:
        await gateway.editor.edit(access, [step.updates for step in supersteps], {"checkpoint_ns": ""})
    except (InvalidUpdate, InvalidRequest):
        await gateway.threads.undo_creation(access)
        raise
    return await gateway.threads.get(access)


@router.post("/threads/{thread_id}/copy", response_model=shapes.Thread)
async def copy_thread(original: Reading, key: Key, gateway: Services) -> Response:
    """Takes `thread:read` and `thread:run`. The copy is the caller's, and its pending approvals are new ones."""
    caller = original.caller
    copy = gateway.access.to_create(caller, None)
    if original.graph_id:
        gateway.policy.require_use(caller, original.graph_id)

    async def create() -> ThreadAccess:
        await copies.copy_thread(gateway.db, original, copy, key)
        return copy

    made = await at_most_once(
        gateway.db, key, create, lambda earlier: gateway.access.open(caller, earlier["thread_id"], Permission.READ)
    )
    return reply(thread_json(await gateway.threads.get(made)))


@router.put("/tasks/{business_type}/{task_id:path}", response_model=shapes.Thread)
async def thread_for_task(caller: Runner, business_type: Name, task_id: Name, gateway: Services) -> Response:
    """The caller's one thread for this task, created if needed."""
    row = await gateway.threads.for_task(caller, business_type, task_id)
    current_ids().thread_id = row["thread_id"]
    return reply(thread_json(row, readable=Permission.READ in caller.permissions))


@router.post("/threads/search", response_model=list[shapes.SelectedThread])
async def search(caller: Reader, body: ThreadSearch, gateway: Services) -> Response:
    return page(await search_threads(gateway.db, caller, body), body.limit, body.offset)


@router.post("/threads/count", response_model=int)
async def count(caller: Reader, body: ThreadFilter, gateway: Services) -> Response:
    return reply(await count_threads(gateway.db, caller, body))


@router.get("/threads/{thread_id}", response_model=shapes.Thread)
async def get_thread(access: Reading, view: Annotated[ThreadView, Query()], gateway: Services) -> Response:
    thread = thread_json(await gateway.threads.get(access))
    if "ttl" in ",".join(view.include).split(","):
        thread["ttl"] = (await gateway.keeping.show(access))["ttl"]
    return reply(thread)


@router.patch("/threads/{thread_id}", response_model=shapes.Thread, responses={204: {"description": "Minimal"}})
async def update_thread(
    access: Annotated[ThreadAccess, requires(Permission.RUN, Permission.DELETE)],
    body: ThreadPatch,
    request: Request,
    gateway: Services,
) -> Response:
    """Metadata takes `thread:run`, and a TTL takes `thread:delete`."""
    if body.metadata or not body.ttl:
        access.require(Permission.RUN)
    if body.ttl:
        access.require(Permission.DELETE)
    row = await gateway.threads.update(access, body.metadata, body.ttl, gateway.settings.max_metadata_bytes)
    if "return=minimal" in request.headers.get("prefer", ""):
        return no_content()
    return reply(thread_json(row, readable=access.may(Permission.READ)))


@router.delete("/threads/{thread_id}", status_code=204)
async def delete_thread(caller: Deleter, thread_id: Name, gateway: Services) -> Response:
    """Also erases a thread that has expired and lies in the archive."""
    await gateway.eraser.erase_one(caller, thread_id)
    return no_content()


@router.get("/threads/{thread_id}/grants", response_model=list[shapes.Grant])
async def list_grants(access: Reading, gateway: Services) -> Response:
    return reply(await grants.list_grants(gateway.db, access))


@router.put("/threads/{thread_id}/grants/{user_id:path}", response_model=shapes.Grant)
async def share_thread(access: Running, user_id: Name, body: Grant, gateway: Services) -> Response:
    """The owner shares the thread with a user of the same tenant. Every grant includes `read`."""
    return reply(await grants.put_grant(gateway.db, access, user_id, list(body.permissions)))


@router.delete("/threads/{thread_id}/grants/{user_id:path}", status_code=204)
async def stop_sharing_thread(access: Running, user_id: Name, gateway: Services) -> Response:
    await grants.revoke_grant(gateway.db, access, user_id)
    await asyncio.sleep(MAX_STALENESS_SECONDS)  # after this, no open stream sends the grantee another event
    return no_content()
