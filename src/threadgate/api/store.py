"""Long-term memory over HTTP: the same scope that the caller's graphs get."""

from typing import Annotated, Any

from fastapi import Query, Response
from langgraph.store.base import NOT_PROVIDED
from pydantic import AfterValidator, Field

from threadgate.api import shapes
from threadgate.api.responses import no_content, reply
from threadgate.api.routing import Services, caller_with, guarded_router
from threadgate.auth.caller import Caller, Permission
from threadgate.errors import InvalidRequest
from threadgate.fields import JsonObject, Limit, Name, Offset, RequestModel, Text

router = guarded_router("store")
Reader = Annotated[Caller, caller_with(Permission.READ)]
# PostgreSQL's index entries hold about 2,700 bytes: the scope, the namespace and the key.
_MAX_NAMESPACE_BYTES = 1000


def _labels(labels: list[str]) -> list[str]:
    if any("." in label for label in labels):
        raise ValueError("a label must not contain a dot")
    if sum(len(label.encode()) + 1 for label in labels) > _MAX_NAMESPACE_BYTES:
        raise ValueError(f"must be at most {_MAX_NAMESPACE_BYTES} bytes")
    return labels


Labels = Annotated[list[Name], AfterValidator(_labels)]


class ItemRef(RequestModel):
    namespace: Annotated[Labels, Field(min_length=1)]
    key: Name


class ItemPut(ItemRef):
    value: JsonObject
    index: bool | list[Name] | None = None
    ttl: Annotated[float, Field(gt=0, le=10**7)] | None = None


class ItemQuery(RequestModel):
    namespace: Text
    key: Name
    refresh_ttl: bool | None = None


class ItemSearch(RequestModel):
    namespace_prefix: Labels = Field(default_factory=list)
    filter: JsonObject | None = None
    query: str | None = None
    limit: Limit = 10
    offset: Offset = 0
    refresh_ttl: bool | None = None


class NamespaceSearch(RequestModel):
    prefix: Labels | None = None
    suffix: Labels | None = None
    max_depth: Annotated[int, Field(ge=1, le=1000)] | None = None
    limit: Limit = 100
    offset: Offset = 0


@router.put("/store/items", status_code=204)
async def put_item(
    caller: Annotated[Caller, caller_with(Permission.RUN)], body: ItemPut, gateway: Services
) -> Response:
    index: Any = None if body.index is True else body.index
    try:
        await gateway.memory.of(**caller.key()).aput(
            tuple(body.namespace), body.key, body.value, index, ttl=body.ttl or NOT_PROVIDED
        )
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return no_content()


@router.get("/store/items", response_model=shapes.Item | None)
async def get_item(caller: Reader, query: Annotated[ItemQuery, Query()], gateway: Services) -> Response:
    """`namespace` is the labels joined by dots. A missing item is `null`."""
    namespace = tuple(query.namespace.split("."))
    if not all(namespace):
        raise InvalidRequest("namespace: a label must not be empty.")
    item = await gateway.memory.of(**caller.key()).aget(namespace, query.key, refresh_ttl=query.refresh_ttl)
    return reply(item and item.dict())


@router.delete("/store/items", status_code=204)
async def delete_item(
    caller: Annotated[Caller, caller_with(Permission.DELETE)], body: ItemRef, gateway: Services
) -> Response:
    await gateway.memory.of(**caller.key()).adelete(tuple(body.namespace), body.key)
    return no_content()


@router.post("/store/items/search", response_model=shapes.Items)
async def search_items(caller: Reader, body: ItemSearch, gateway: Services) -> Response:
    options = body.model_dump(exclude={"namespace_prefix"})
    try:
        items = await gateway.memory.of(**caller.key()).asearch(tuple(body.namespace_prefix), **options)
    except ValueError as error:
        raise InvalidRequest(f"filter: {error}") from None
    return reply({"items": [item.dict() for item in items]})


@router.post("/store/namespaces", response_model=shapes.Namespaces)
async def list_namespaces(caller: Reader, body: NamespaceSearch, gateway: Services) -> Response:
    return reply({"namespaces": await gateway.memory.of(**caller.key()).alist_namespaces(**vars(body))})
