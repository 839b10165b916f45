"""What clients send about assistants."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from threadgate.fields import JsonObject, Limit, Name, Offset, RequestModel, Text
from threadgate.project.invocation import ConfigRequest

AssistantField = Literal[
    "assistant_id", "graph_id", "name", "description", "config", "context", "metadata", "version", "shared",
    "created_at", "updated_at",
]  # fmt: skip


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
        """They are two names for the same values, so a change to either replaces them."""
        if self.config and "configurable" in self.config:
            self.context = self.config.pop("configurable") | (self.context or {})
        return self


class AssistantCreate(AssistantPatch):
    graph_id: Name
    assistant_id: Name | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


class AssistantFilter(RequestModel):
    graph_id: Name | None = None
    name: Name | None = None
    metadata: JsonObject | None = None


class AssistantSearch(AssistantFilter):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[AssistantField] | None = None


class VersionSearch(RequestModel):
    metadata: JsonObject | None = None
    limit: Limit = 10
    offset: Offset = 0


class VersionChoice(RequestModel):
    version: Annotated[int, Field(ge=1, lt=2**31)]
