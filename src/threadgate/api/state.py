"""A thread's state and history."""

from typing import Annotated, Any

import orjson
from fastapi import Query, Response

from threadgate.api import shapes
from threadgate.api.responses import reply
from threadgate.api.routing import Key, Services, guarded_router, requires
from threadgate.auth.caller import Permission
from threadgate.db.idempotency import at_most_once
from threadgate.db.pool import Row
from threadgate.fields import Limit, Name, RequestModel, Text
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import HistoryQuery, StateEdit, StateQuery
from threadgate.threads.state import state_json

router = guarded_router("state")
Reading = Annotated[ThreadAccess, requires(Permission.READ)]


class StateOptions(RequestModel):
    subgraphs: bool = False
    select: list[Name] | None = None


class HistoryOptions(RequestModel):
    limit: Limit = 10
    before: Text | None = None


@router.get("/threads/{thread_id}/state", response_model=shapes.SelectedState)
async def get_state(access: Reading, query: Annotated[StateOptions, Query()], gateway: Services) -> Response:
    return reply(state_json(await gateway.states.snapshot(access, {}, query.subgraphs), query.select))


@router.post("/threads/{thread_id}/history", response_model=list[shapes.SelectedState])
async def search_history(access: Reading, body: HistoryQuery, gateway: Services) -> Response:
    return reply([state_json(snapshot, body.select) for snapshot in await gateway.states.history(access, body)])


@router.get("/threads/{thread_id}/history", response_model=list[shapes.State])
async def get_history(access: Reading, query: Annotated[HistoryOptions, Query()], gateway: Services) -> Response:
    return await search_history(access, HistoryQuery(limit=query.limit, before=query.before), gateway)


@router.post("/threads/{thread_id}/state/checkpoint", response_model=shapes.SelectedState)
async def find_state(access: Reading, body: StateQuery, gateway: Services) -> Response:
    return reply(state_json(await gateway.states.snapshot(access, body.place(), body.subgraphs), body.select))


@router.get("/threads/{thread_id}/state/{checkpoint_id}", response_model=shapes.SelectedState)
async def get_state_at(
    access: Reading, checkpoint_id: Name, query: Annotated[StateOptions, Query()], gateway: Services
) -> Response:
    return await find_state(access, StateQuery(checkpoint_id=checkpoint_id, **vars(query)), gateway)


@router.post("/threads/{thread_id}/state", response_model=shapes.EditedState)
async def edit_state(
    access: Annotated[ThreadAccess, requires(Permission.APPROVE)], body: StateEdit, key: Key, gateway: Services
) -> Response:
    """An edit can step around any gate, so it takes what deciding the graph's approvals takes."""

    async def recall(earlier: Row) -> Any:
        return orjson.loads(earlier["created_id"])

    checkpoint = await at_most_once(
        gateway.db, key, lambda: gateway.editor.edit(access, [[body]], body.place(), key), recall
    )
    return reply({"checkpoint": checkpoint, "configurable": checkpoint, "checkpoint_id": checkpoint["checkpoint_id"]})
