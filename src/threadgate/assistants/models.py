"""The requests and responses of the assistant routes."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, model_validator

from threadgate.fields import JsonObject, Limit, Name, Offset, RequestModel, StrictRequest, Text, field_of
from threadgate.project.invocation import ConfigRequest


def _valid_config(config: dict[str, Any]) -> dict[str, Any]:
    return ConfigRequest.model_validate(config).model_dump(exclude_unset=True)


class AssistantPatch(RequestModel):
    graph_id: Name | None = None
    name: Name | None = None
    description: Text | None = None
    config: Annotated[JsonObject, AfterValidator(_valid_config)] | None = None
    context: JsonObject | None = None
    metadata: JsonObject | None = None

    @model_validator(mode="after")
    def _configurable_is_context(self) -> Self:
        """Move `config.configurable` into `context`. They name the same values, so a change to either replaces them."""
        if self.config and "configurable" in self.config:
            self.context = self.config.pop("configurable") | (self.context or {})
        return self


class AssistantCreate(AssistantPatch):
    graph_id: Name
    assistant_id: Name | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


class AssistantFilter(StrictRequest):
    graph_id: Name | None = None
    name: Name | None = None
    metadata: JsonObject | None = None


class VersionSearch(StrictRequest):
    metadata: JsonObject | None = None
    limit: Limit = 10
    offset: Offset = 0


class VersionChoice(RequestModel):
    version: Annotated[int, Field(ge=1, lt=2**31)]


class GraphOptions(RequestModel):
    # A depth, or true for every level. "1" is a depth.
    xray: Annotated[NonNegativeInt | bool, Field(union_mode="left_to_right")] = False
    recurse: bool = False


class DeleteOptions(StrictRequest):
    delete_threads: bool = False


# The models below document responses. The search comes last, because it selects among a response's fields.


class AssistantVersion(BaseModel):
    assistant_id: str
    graph_id: str
    name: str
    description: str | None
    config: dict[str, Any]
    context: dict[str, Any]
    metadata: dict[str, Any]
    version: int
    created_at: datetime


class Assistant(AssistantVersion):
    updated_at: datetime
    shared: bool


AssistantField = Annotated[str, field_of(Assistant)]


class AssistantSearch(AssistantFilter):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[AssistantField] | None = None
