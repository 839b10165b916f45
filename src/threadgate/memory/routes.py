"""The routes for long-term memory. A caller gets the same scope that their graphs get."""

from typing import Annotated, Any

from fastapi import Query, Response
from langgraph.store.base import NOT_PROVIDED, SearchOp

from threadgate.errors import InvalidRequest
from threadgate.http.guards import CallerWithDelete, CallerWithRead, CallerWithRun
from threadgate.http.limits import RequestLimits
from threadgate.http.listings import listing_response
from threadgate.http.parts import Provided
from threadgate.http.responses import no_content, reply
from threadgate.http.routing import guarded_router
from threadgate.memory.models import (
    Item,
    ItemDeletion,
    ItemPut,
    ItemQuery,
    Items,
    ItemSearch,
    Namespaces,
    NamespaceSearch,
)
from threadgate.memory.store import Memory, item_json
from threadgate.threads.guards import AccessWatcher

router = guarded_router("store")


@router.put("/store/items", status_code=204)
async def put_item(caller: CallerWithRun, body: ItemPut, memory: Provided[Memory]) -> Response:
    index: Any = None if body.index is True else body.index
    try:
        await memory.of(**caller.key()).aput(
            tuple(body.namespace), body.key, body.value, index, ttl=body.ttl or NOT_PROVIDED
        )
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return no_content()


@router.get("/store/items", response_model=Item | None)
async def get_item(caller: CallerWithRead, query: Annotated[ItemQuery, Query()], memory: Provided[Memory]) -> Response:
    """`namespace` is the labels joined by dots. A missing item is `null`."""
    namespace = tuple(query.namespace.split("."))
    if not all(namespace):
        raise InvalidRequest("namespace: a label must not be empty.")
    item = await memory.of(**caller.key()).aget(namespace, query.key, refresh_ttl=query.refresh_ttl)
    return reply(item and item.dict())


@router.delete("/store/items", status_code=204)
async def delete_item(caller: CallerWithDelete, body: ItemDeletion, memory: Provided[Memory]) -> Response:
    await memory.of(**caller.key()).adelete(tuple(body.namespace), body.key)
    return no_content()


@router.post("/store/items/search", response_model=Items)
async def search_items(
    caller: CallerWithRead,
    body: ItemSearch,
    limits: Provided[RequestLimits],
    memory: Provided[Memory],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(body)
    store = memory.of(**caller.key())
    refresh = (store.ttl_config or {}).get("refresh_on_read", True) if body.refresh_ttl is None else body.refresh_ttl
    search = SearchOp(tuple(body.namespace_prefix), body.filter, body.limit, body.offset, body.query, refresh)
    try:
        found = await store.listing(search)
    except ValueError as error:
        raise InvalidRequest(f"filter: {error}") from None
    return listing_response(found, item_json, watcher.watch_caller(caller), under="items")


@router.post("/store/namespaces", response_model=Namespaces)
async def list_namespaces(
    caller: CallerWithRead, body: NamespaceSearch, limits: Provided[RequestLimits], memory: Provided[Memory]
) -> Response:
    limits.fit_page(body)
    return reply({"namespaces": await memory.of(**caller.key()).alist_namespaces(**vars(body))})
