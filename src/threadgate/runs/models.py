"""The requests and responses of the run routes."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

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
    refuse_nulls,
)
from threadgate.langgraph_adapter.remote import answers_of_resumed_parent
from threadgate.project.invocation import ConfigRequest
from threadgate.threads.models import AtCheckpoint, RunError

StreamMode = Literal[
    "values", "updates", "messages", "messages-tuple", "custom", "tasks", "checkpoints", "debug", "events", "tools"
]
RunStatus = Literal["pending", "running", "success", "error", "timeout", "interrupted"]
CancelAction = Literal["interrupt", "rollback"]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


StreamModes = Annotated[list[StreamMode], BeforeValidator(_listed)]


class SendTo(RequestModel):
    node: Name
    input: Any = None

    @model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, data: Any) -> Any:
        """RemoteGraph says `arg`, and the JavaScript Send says `args`."""
        if isinstance(data, dict) and "input" not in data:
            return data | {"input": data.get("arg", data.get("args"))}
        return data


class CommandRequest(RequestModel):
    resume: Any = None
    update: dict[str, Any] | Annotated[list[tuple[Name, Any]], ONE_STEP] | None = None
    goto: Annotated[list[Name | SendTo], ONE_STEP, BeforeValidator(_listed)] = Field(default_factory=list)


class RunRequest(AtCheckpoint):
    assistant_id: Name
    input: Any = None
    command: CommandRequest | None = None
    config: ConfigRequest | None = None
    context: dict[str, Any] | None = None
    metadata: JsonObject = Field(default_factory=dict)
    stream_mode: StreamModes | None = None
    stream_subgraphs: bool = False
    stream_resumable: bool = False
    interrupt_before: Literal["*"] | list[Name] | None = None
    interrupt_after: Literal["*"] | list[Name] | None = None
    multitask_strategy: Literal["enqueue", "reject", "interrupt", "rollback"] = "enqueue"
    if_not_exists: Literal["reject", "create"] = "reject"
    on_disconnect: Literal["continue", "cancel"] = "continue"
    on_completion: Literal["delete", "keep"] = "delete"
    durability: Literal["sync", "async", "exit"] | None = None
    checkpoint_during: bool | None = None
    after_seconds: Annotated[float, Field(ge=0, le=10**9)] = 0
    webhook: Text | None = None

    # Whether it was made by a command of the thread-scoped protocol.
    thread_scoped: ClassVar[bool] = False

    def answers_from_parent(self) -> dict[str, Any]:
        """Return the answers that a resumed parent graph has sent, if any.

        A RemoteGraph whose parent is resumed sends its input again, with the parent's answers in the config.
        """
        if self.config is None or self.command:
            return {}
        return answers_of_resumed_parent(self.config.configurable, self.config.metadata or {})


class BatchedRun(RunRequest):
    thread_id: Name | None = None


class BulkCancel(StrictRequest):
    thread_id: Name | None = None
    run_ids: Annotated[list[Name], Field(max_length=10_000)] | None = None
    status: Literal["pending", "running", "all"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_null_widens(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("run_ids") is None:
            refuse_nulls(given, ["thread_id", "run_ids"])
        return given

    @model_validator(mode="after")
    def _names_some_runs(self) -> Self:
        if not self.status and not (self.thread_id and self.run_ids):
            raise ValueError("give status, or thread_id and run_ids")
        return self


class CancelQuery(StrictRequest):
    action: CancelAction = "interrupt"
    wait: bool = False
    reason: str | None = None  # the JavaScript SDK may send one, which is not kept


class JoinQuery(RequestModel):
    cancel_on_disconnect: bool = False
    stream_mode: list[StreamMode] = Field(default_factory=list)

    @field_validator("stream_mode", mode="before")
    @classmethod
    def _names_or_a_json_array(cls, given: list[str]) -> Any:
        return orjson.loads(given[0]) if given and given[0].startswith("[") else given


class Run(BaseModel):
    run_id: str
    thread_id: str
    assistant_id: str
    status: RunStatus
    metadata: dict[str, Any]
    kwargs: dict[str, Any]
    multitask_strategy: str
    error: RunError | None
    created_at: datetime
    updated_at: datetime


# The SDK may also ask for `cancel_reason`, which is always null.
RunField = Annotated[str, field_of(Run, "cancel_reason")]


class RunList(StrictRequest):
    limit: Limit = 10
    offset: Offset = 0
    status: RunStatus | None = None
    select: list[RunField] | None = None
