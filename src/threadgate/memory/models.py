"""The requests and responses of the store routes."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from threadgate.fields import JsonObject, Limit, Name, Offset, RequestModel, StrictRequest, Text

# PostgreSQL's index entries hold about 2,700 bytes: the scope, the namespace and the key.
_MAX_NAMESPACE_BYTES = 1000


def _labels(labels: list[str]) -> list[str]:
    if any("." in label for label in labels):
        raise ValueError("a label must not contain a dot")
    if sum(len(label.encode()) + 1 for label in labels) > _MAX_NAMESPACE_BYTES:
        raise ValueError(f"must be at most {_MAX_NAMESPACE_BYTES} bytes")
    return labels


def _conditions(wanted: dict[str, Any]) -> dict[str, Any]:
    if {} in wanted.values():  # it has no condition, so it would match any object
        raise ValueError('to match an empty object, write {"$eq": {}}')
    return wanted


Labels = Annotated[list[Name], AfterValidator(_labels)]


class ItemRef(RequestModel):
    namespace: Annotated[Labels, Field(min_length=1)]
    key: Name


class ItemPut(ItemRef):
    value: JsonObject
    index: bool | list[Name] | None = None
    ttl: Annotated[float, Field(gt=0, le=10**7)] | None = None


class ItemDeletion(ItemRef, StrictRequest):
    pass


class ItemQuery(RequestModel):
    namespace: Text
    key: Name
    refresh_ttl: bool | None = None


class ItemSearch(StrictRequest):
    namespace_prefix: Labels = Field(default_factory=list)
    filter: Annotated[JsonObject, AfterValidator(_conditions)] | None = None
    query: str | None = None
    limit: Limit = 10
    offset: Offset = 0
    refresh_ttl: bool | None = None


class NamespaceSearch(StrictRequest):
    prefix: Labels | None = None
    suffix: Labels | None = None
    max_depth: Annotated[int, Field(ge=1, le=1000)] | None = None
    limit: Limit = 100
    offset: Offset = 0


# The models below document responses.


class Item(BaseModel):
    namespace: list[str]
    key: str
    value: Any  # an object, unless a graph has stored something else
    created_at: datetime
    updated_at: datetime
    score: float | None = None


class Items(BaseModel):
    items: list[Item]


class Namespaces(BaseModel):
    namespaces: list[list[str]]
