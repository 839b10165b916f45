"""The requests and responses of the thread routes."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, field_validator, model_validator

from threadgate.fields import (
    ONE_STEP,
    JsonObject,
    Limit,
    Name,
    Offset,
    RequestModel,
    StrictRequest,
    Text,
    field_of,
    has_empty_part,
    refuse_nulls,
)

ThreadStatus = Literal["idle", "busy", "interrupted", "error"]
Strategy = Literal["delete", "keep_latest"]


class UpdateCommand(RequestModel):
    update: dict[str, Any] | None = None
    goto: Name | Annotated[list[Name], ONE_STEP] = Field(default_factory=list)


class Update(RequestModel):
    values: Any = None
    command: UpdateCommand | None = None
    as_node: Name | None = None


class Superstep(RequestModel):
    updates: Annotated[list[Update], Field(min_length=1), ONE_STEP]


class Ttl(StrictRequest):
    """A thread's time to live, in minutes without activity. With neither key, the server's rules apply again."""

    ttl: Annotated[float, Field(ge=0, le=10**8, strict=True)] | None = None
    strategy: Strategy | None = None

    @model_validator(mode="before")
    @classmethod
    def _minutes(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("ttl") is not None:
            refuse_nulls(given, ["strategy"])
        return {"ttl": given} if isinstance(given, int | float) else given

    def columns(self) -> dict[str, Any]:
        return {"ttl_minutes": self.ttl, "ttl_strategy": self.strategy or (None if self.ttl is None else "delete")}


class ThreadCreate(RequestModel):
    thread_id: str | None = None
    metadata: JsonObject = Field(default_factory=dict)
    if_exists: Literal["raise", "do_nothing"] = "raise"
    ttl: Ttl | None = None
    supersteps: Annotated[list[Superstep], Field(max_length=1000)] | None = None


class ThreadPatch(RequestModel):
    metadata: JsonObject = Field(default_factory=dict)
    ttl: Ttl | None = None


class ThreadFilter(StrictRequest):
    metadata: JsonObject | None = None
    values: dict[str, Any] | None = None
    ids: Annotated[list[Name], Field(max_length=10_000)] | None = None
    status: ThreadStatus | None = None


class ThreadDeletion(ThreadFilter):
    updated_before: AwareDatetime | None = None
    all: bool = False

    never_null = (*ThreadFilter.model_fields, "updated_before")

    @field_validator("metadata", "values")
    @classmethod
    def _narrows(cls, wanted: dict[str, Any]) -> dict[str, Any]:
        if has_empty_part(wanted):
            raise ValueError("an empty list or object matches any other, so a deletion cannot filter by one")
        return wanted

    @model_validator(mode="after")
    def _is_deliberate(self) -> Self:
        if not (self.all or self.ids is not None or self.metadata or self.values or self.status or self.updated_before):
            raise ValueError('give a filter, or {"all": true} to delete every thread of yours')
        return self


class ThreadPrune(StrictRequest):
    thread_ids: Annotated[list[Name], Field(max_length=10_000)]
    strategy: Strategy = "delete"

    never_null = ("strategy",)


class TenantThreadList(StrictRequest):
    user_id: Name | None = None
    limit: Limit = 100
    offset: Offset = 0


class ThreadView(RequestModel):
    include: list[Name] = Field(default_factory=list)


class CheckpointRef(RequestModel):
    """A checkpoint's address as a client sends it. A thread_id inside it is ignored: the path names the thread."""

    checkpoint_id: Text | None = None
    checkpoint_ns: Text = ""
    checkpoint_map: dict[Text, Text] | None = None

    def configurable(self) -> dict[str, Any]:
        address: dict[str, Any] = {"checkpoint_ns": self.checkpoint_ns}
        if self.checkpoint_id:
            address["checkpoint_id"] = self.checkpoint_id
        if self.checkpoint_map and self.checkpoint_ns:
            address["checkpoint_map"] = self.checkpoint_map
        return address


class AtCheckpoint(RequestModel):
    checkpoint: CheckpointRef | None = None
    checkpoint_id: Text | None = None

    def address(self) -> dict[str, Any]:
        address = self.checkpoint.configurable() if self.checkpoint else {"checkpoint_ns": ""}
        return address | {"checkpoint_id": self.checkpoint_id} if self.checkpoint_id else address


class StateQuery(AtCheckpoint):
    subgraphs: bool = False
    select: list[Name] | None = None


class HistoryQuery(AtCheckpoint, StrictRequest):
    limit: Limit = 1
    before: Text | None = None
    metadata: JsonObject | None = None
    select: list[Name] | None = None

    @field_validator("before", mode="before")
    @classmethod
    def _checkpoint_id_in_any_shape(cls, before: Any) -> Any:
        """Finds the checkpoint id: Python sends an id, RemoteGraph a checkpoint, and JavaScript a config."""
        if isinstance(before, dict):
            before = before.get("configurable", before)
        if isinstance(before, dict) and before and "checkpoint_id" not in before:
            raise ValueError("must have a checkpoint_id")
        return before.get("checkpoint_id") if isinstance(before, dict) else before


class StateOptions(RequestModel):
    subgraphs: bool = False
    select: list[Name] | None = None


class HistoryOptions(StrictRequest):
    limit: Limit = 10
    before: Text | None = None


class StateEdit(AtCheckpoint, Update):
    pass


class GrantRequest(RequestModel):
    permissions: Annotated[list[Literal["read", "run", "resume", "approve", "delete"]], Field(min_length=1)]

    @field_validator("permissions", mode="before")
    @classmethod
    def _short_names(cls, names: Any) -> Any:
        return [str(name).removeprefix("thread:") for name in names] if isinstance(names, list) else names


# The models below document responses. The search comes last, because it selects among a response's fields.


class Interrupt(BaseModel):
    id: str
    value: Any
    response_schema: dict[str, Any] | None = None


class RunError(BaseModel):
    error: str
    message: str
    code: str
    request_id: str | None


class Thread(BaseModel):
    thread_id: str
    created_at: datetime
    updated_at: datetime
    state_updated_at: datetime
    metadata: dict[str, Any]
    status: ThreadStatus
    config: dict[str, Any]
    values: Any
    interrupts: dict[str, list[Interrupt]]
    error: RunError | None


class Checkpoint(BaseModel):
    thread_id: str
    checkpoint_ns: str
    checkpoint_id: str | None = None
    checkpoint_map: dict[str, str] | None = None


class Task(BaseModel):
    id: str
    name: str
    path: list[Any]
    error: str | None
    interrupts: list[Interrupt]
    checkpoint: Checkpoint | None
    state: State | None
    result: Any


class State(BaseModel):
    values: Any
    next: list[str]
    tasks: list[Task]
    interrupts: list[Interrupt]
    metadata: dict[str, Any] | None
    created_at: datetime | None
    checkpoint: Checkpoint | None
    parent_checkpoint: Checkpoint | None
    checkpoint_id: str | None
    parent_checkpoint_id: str | None


class EditedState(BaseModel):
    checkpoint: Checkpoint


class Grant(BaseModel):
    thread_id: str
    user_id: str
    permissions: list[str]
    created_at: datetime


# The SDK may also ask for `context`, which is always empty.
ThreadField = Annotated[str, field_of(Thread, "context")]


class ThreadSearch(ThreadFilter):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = "updated_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[ThreadField] | None = None
    extract: Annotated[dict[Name, Name], Field(max_length=10)] | None = None
