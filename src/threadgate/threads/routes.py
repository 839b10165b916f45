"""The routes for threads, their state and history, and who they are shared with."""

import asyncio
import dataclasses
from typing import Annotated, Any

import orjson
from fastapi import Query, Request, Response

from threadgate.auth.blocks import MAX_STALENESS_SECONDS
from threadgate.auth.caller import Caller, Permission
from threadgate.db.idempotency import at_most_once
from threadgate.db.pool import Database, Row
from threadgate.errors import ForLaterDeploy, InvalidRequest, InvalidUpdate, SchemaDrift, ThreadExists
from threadgate.fields import Name, check_size
from threadgate.http.guards import Admin, CallerWithRead, CallerWithRun, caller_with
from threadgate.http.limits import RequestLimits
from threadgate.http.listings import listing_response
from threadgate.http.parts import Provided
from threadgate.http.requests import OptionalIdempotencyKey
from threadgate.http.responses import no_content, reply, selected, selected_list
from threadgate.http.routing import guarded_router
from threadgate.logs import current_ids
from threadgate.privacy.erasure import Eraser
from threadgate.project.policy import Policy
from threadgate.retention.thread_settings import ThreadRetention
from threadgate.runs.edits import Editor
from threadgate.threads import copies, grants
from threadgate.threads.access import AccessControl, ThreadAccess
from threadgate.threads.guards import AccessWatcher, ReadAccess, RunAccess, requires
from threadgate.threads.history import history_response
from threadgate.threads.models import (
    EditedState,
    Grant,
    GrantRequest,
    HistoryOptions,
    HistoryQuery,
    State,
    StateEdit,
    StateOptions,
    StateQuery,
    Superstep,
    TenantThreadList,
    Thread,
    ThreadCreate,
    ThreadFilter,
    ThreadPatch,
    ThreadSearch,
    ThreadView,
)
from threadgate.threads.queries import Threads, thread_json
from threadgate.threads.search import count_threads, found_json, list_tenant_threads, search_threads
from threadgate.threads.state import States, state_json

router = guarded_router("threads")
state_router = guarded_router("state")
admin_router = guarded_router("admin")


@router.post("/threads", response_model=Thread)
async def create_thread(
    caller: CallerWithRun,
    body: ThreadCreate,
    key: OptionalIdempotencyKey,
    limits: Provided[RequestLimits],
    control: Provided[AccessControl],
    threads: Provided[Threads],
    editor: Provided[Editor],
    db: Provided[Database],
) -> Response:
    check_size("metadata", body.metadata, limits.metadata_bytes)
    if body.ttl:
        caller.require(Permission.DELETE)

    async def existing(thread_id: str) -> Row:
        current_ids().thread_id = thread_id
        access = await control.find(caller, thread_id)
        if access is None or Permission.READ not in access.allowed:
            raise ThreadExists
        return await threads.get(access)

    async def create() -> Row:
        access = control.to_create(caller, body.thread_id)
        if body.supersteps:
            access = dataclasses.replace(access, labelled_graph_id=str(body.metadata.get("graph_id")))
            editor.require_editing(access)
        if row := await threads.create(access, body.metadata, key, body.ttl):
            return await _apply_supersteps(editor, threads, access, body.supersteps) if body.supersteps else row
        if body.if_exists == "raise":
            raise ThreadExists
        return await existing(access.thread_id)

    row = await at_most_once(db, key, create, lambda earlier: existing(earlier["thread_id"]))
    return reply(thread_json(row, readable=Permission.READ in caller.permissions))


async def _apply_supersteps(editor: Editor, threads: Threads, access: ThreadAccess, supersteps: list[Superstep]) -> Row:
    try:
        await editor.edit(access, [step.updates for step in supersteps], {"checkpoint_ns": ""})
    except InvalidUpdate, InvalidRequest, SchemaDrift, ForLaterDeploy:
        await threads.undo_creation(access)
        raise
    return await threads.get(access)


@router.post("/threads/{thread_id}/copy", response_model=Thread)
async def copy_thread(
    original: ReadAccess,
    key: OptionalIdempotencyKey,
    control: Provided[AccessControl],
    policy: Provided[Policy],
    db: Provided[Database],
    threads: Provided[Threads],
) -> Response:
    """Takes `thread:read` and `thread:run`. The copy is the caller's, and its pending approvals are new ones."""
    caller = original.caller
    copy = control.to_create(caller, None)
    if original.graph_id:
        policy.require_use(caller, original.graph_id)

    async def create() -> ThreadAccess:
        await copies.copy_thread(db, original, copy, key)
        return copy

    made = await at_most_once(
        db, key, create, lambda earlier: control.open(caller, earlier["thread_id"], Permission.READ)
    )
    return reply(thread_json(await threads.get(made)))


@router.put("/tasks/{business_type}/{task_id:path}", response_model=Thread)
async def thread_for_task(
    caller: CallerWithRun,
    business_type: Name,
    task_id: Name,
    threads: Provided[Threads],
    control: Provided[AccessControl],
) -> Response:
    """The caller's one thread for this task, created if needed."""
    row = await threads.for_task(caller, business_type, task_id)
    current_ids().thread_id = row["thread_id"]
    if not await control.passes_filters(caller, row["thread_id"]):
        raise ThreadExists
    return reply(thread_json(row, readable=Permission.READ in caller.permissions))


@router.post("/threads/search", response_model=selected_list(Thread, extracted=dict[str, Any]))
async def search(
    caller: CallerWithRead,
    body: ThreadSearch,
    limits: Provided[RequestLimits],
    db: Provided[Database],
    policy: Provided[Policy],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(body)
    found, watch = await search_threads(db, caller, body, policy.reviewed_by(caller)), watcher.watch_caller(caller)
    return listing_response(found, lambda row: found_json(row, body), watch, page=(body.limit, body.offset))


@router.post("/threads/count", response_model=int)
async def count(
    caller: CallerWithRead, body: ThreadFilter, db: Provided[Database], policy: Provided[Policy]
) -> Response:
    return reply(await count_threads(db, caller, body, policy.reviewed_by(caller)))


@router.get("/threads/{thread_id}", response_model=Thread)
async def get_thread(
    access: ReadAccess,
    view: Annotated[ThreadView, Query()],
    threads: Provided[Threads],
    retention: Provided[ThreadRetention],
) -> Response:
    thread = thread_json(await threads.get(access))
    if "ttl" in ",".join(view.include).split(","):
        thread["ttl"] = (await retention.show(access))["ttl"]
    return reply(thread)


@router.patch("/threads/{thread_id}", response_model=Thread, responses={204: {"description": "Minimal"}})
async def update_thread(
    access: Annotated[ThreadAccess, requires(Permission.RUN, Permission.DELETE)],
    body: ThreadPatch,
    request: Request,
    threads: Provided[Threads],
    limits: Provided[RequestLimits],
) -> Response:
    """Metadata takes `thread:run`, and a TTL takes `thread:delete`."""
    if body.metadata or not body.ttl:
        access.require(Permission.RUN)
    if body.ttl:
        access.require(Permission.DELETE)
    row = await threads.update(access, body.metadata, body.ttl, limits.metadata_bytes)
    if "return=minimal" in request.headers.get("prefer", ""):
        return no_content()
    return reply(thread_json(row, readable=access.may(Permission.READ)))


@router.delete("/threads/{thread_id}", status_code=204)
async def delete_thread(
    caller: Annotated[Caller, caller_with(Permission.DELETE, Permission.ADMIN)],
    thread_id: Name,
    eraser: Provided[Eraser],
) -> Response:
    """Deletes a thread, even one that has expired and lies in the archive."""
    await eraser.erase_one(caller, thread_id)
    return no_content()


@router.get("/threads/{thread_id}/grants", response_model=list[Grant])
async def list_grants(access: ReadAccess, db: Provided[Database]) -> Response:
    return reply(await grants.list_grants(db, access))


@router.put("/threads/{thread_id}/grants/{user_id:path}", response_model=Grant)
async def share_thread(access: RunAccess, user_id: Name, body: GrantRequest, db: Provided[Database]) -> Response:
    """The owner shares the thread with a user of the same tenant. Every grant includes `read`."""
    return reply(await grants.put_grant(db, access, user_id, list(body.permissions)))


@router.delete("/threads/{thread_id}/grants/{user_id:path}", status_code=204)
async def stop_sharing_thread(access: RunAccess, user_id: Name, db: Provided[Database]) -> Response:
    await grants.revoke_grant(db, access, user_id)
    await asyncio.sleep(MAX_STALENESS_SECONDS)  # after this, no open stream sends the grantee another event
    return no_content()


@state_router.get("/threads/{thread_id}/state", response_model=selected(State))
async def get_state(access: ReadAccess, query: Annotated[StateOptions, Query()], states: Provided[States]) -> Response:
    return reply(state_json(await states.snapshot(access, {}, query.subgraphs), query.select))


@state_router.post("/threads/{thread_id}/history", response_model=selected_list(State))
async def search_history(
    access: ReadAccess,
    body: HistoryQuery,
    limits: Provided[RequestLimits],
    states: Provided[States],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(body)
    return await history_response(states, watcher, access, body)


@state_router.get("/threads/{thread_id}/history", response_model=list[State])
async def get_history(
    access: ReadAccess,
    query: Annotated[HistoryOptions, Query()],
    limits: Provided[RequestLimits],
    states: Provided[States],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(query)
    return await history_response(states, watcher, access, HistoryQuery(limit=query.limit, before=query.before))


@state_router.post("/threads/{thread_id}/state/checkpoint", response_model=selected(State))
async def find_state(access: ReadAccess, body: StateQuery, states: Provided[States]) -> Response:
    return reply(state_json(await states.snapshot(access, body.address(), body.subgraphs), body.select))


@state_router.get("/threads/{thread_id}/state/{checkpoint_id}", response_model=selected(State))
async def get_state_at(
    access: ReadAccess, checkpoint_id: Name, query: Annotated[StateOptions, Query()], states: Provided[States]
) -> Response:
    return await find_state(access, StateQuery(checkpoint_id=checkpoint_id, **vars(query)), states)


@state_router.post("/threads/{thread_id}/state", response_model=EditedState)
async def edit_state(
    access: Annotated[ThreadAccess, requires(Permission.APPROVE, Permission.RUN)],
    body: StateEdit,
    key: OptionalIdempotencyKey,
    db: Provided[Database],
    editor: Provided[Editor],
) -> Response:
    """Edits the state. An edit can step around any gate, so it takes what deciding the graph's approvals takes.

    One with `as_node: "__start__"` can do no more than new input, and takes `thread:run`.
    """

    async def recall(earlier: Row) -> Any:
        return orjson.loads(earlier["created_id"])

    checkpoint = await at_most_once(db, key, lambda: editor.edit(access, [[body]], body.address(), key), recall)
    return reply({"checkpoint": checkpoint, "configurable": checkpoint, "checkpoint_id": checkpoint["checkpoint_id"]})


@admin_router.get("/admin/threads", response_model=list[dict[str, Any]])
async def list_threads(
    admin: Admin, query: Annotated[TenantThreadList, Query()], limits: Provided[RequestLimits], db: Provided[Database]
) -> Response:
    limits.fit_page(query)
    return reply(await list_tenant_threads(db, admin, query.user_id, query.limit, query.offset))
