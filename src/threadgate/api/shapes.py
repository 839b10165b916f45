"""The shapes of responses, for the OpenAPI document. Routes encode their answers directly."""

from datetime import date, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from threadgate.approvals.records import Kind
from threadgate.runs.models import RunStatus
from threadgate.threads.models import ThreadStatus

Json = dict[str, Any]


class Error(BaseModel):
    detail: str
    code: str
    request_id: str


class Interrupt(BaseModel):
    id: str
    value: Any
    response_schema: Json | None = None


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
    metadata: Json
    status: ThreadStatus
    config: Json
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
    state: "State | None"
    result: Any


class State(BaseModel):
    values: Any
    next: list[str]
    tasks: list[Task]
    interrupts: list[Interrupt]
    metadata: Json | None
    created_at: datetime | None
    checkpoint: Checkpoint | None
    parent_checkpoint: Checkpoint | None
    checkpoint_id: str | None
    parent_checkpoint_id: str | None


class EditedState(BaseModel):
    checkpoint: Checkpoint


class Run(BaseModel):
    run_id: str
    thread_id: str
    assistant_id: str
    status: RunStatus
    metadata: Json
    kwargs: Json
    multitask_strategy: str
    error: RunError | None
    created_at: datetime
    updated_at: datetime


class AssistantVersion(BaseModel):
    assistant_id: str
    graph_id: str
    name: str
    description: str | None
    config: Json
    context: Json
    metadata: Json
    version: int
    created_at: datetime


class Assistant(AssistantVersion):
    updated_at: datetime
    shared: bool


class Approval(BaseModel):
    approval_id: str
    thread_id: str
    graph_id: str
    assistant_id: str
    kind: Kind
    node: str
    checkpoint_id: str
    interrupt_id: str
    value: Any
    response_schema: Json | None
    status: Literal["pending", "approved", "rejected", "answered", "superseded", "expired"]
    requested_by: str
    requested_run_id: str | None
    decided_by: str | None
    decided_at: datetime | None
    decision_value: Any
    comment: str | None
    run_id: str | None
    created_at: datetime
    expires_at: datetime | None


class Grant(BaseModel):
    thread_id: str
    user_id: str
    permissions: list[str]
    created_at: datetime


class Item(BaseModel):
    namespace: list[str]
    key: str
    value: Json
    created_at: datetime
    updated_at: datetime
    score: float | None = None


class Items(BaseModel):
    items: list[Item]


class Namespaces(BaseModel):
    namespaces: list[list[str]]


class AuditEntry(BaseModel):
    audit_id: int
    created_at: datetime
    tenant_id: str
    user_id: str | None
    session_id: str | None
    thread_id: str | None
    run_id: str | None
    request_id: str | None
    action: str
    detail: Json


class Usage(BaseModel):
    day: date
    user_id: str
    graph_id: str
    runs: int
    input_tokens: int
    output_tokens: int
    total_tokens: int


class Cron(BaseModel):
    cron_id: str
    assistant_id: str
    thread_id: str | None
    user_id: str
    schedule: str
    timezone: str | None
    end_time: datetime | None
    enabled: bool
    on_run_completed: Literal["delete", "keep"] | None
    payload: Json
    metadata: Json
    next_run_date: datetime | None
    last_error: str | None
    created_at: datetime
    updated_at: datetime


class _Selected(BaseModel):
    """With `select`, an answer has only the fields that were asked for."""

    model_config = ConfigDict(json_schema_extra=lambda schema: schema.update(required=[]))


class SelectedThread(Thread, _Selected):
    extracted: Json


class SelectedState(State, _Selected):
    pass


class SelectedRun(Run, _Selected):
    pass


class SelectedAssistant(Assistant, _Selected):
    pass


class SelectedCron(Cron, _Selected):
    pass
