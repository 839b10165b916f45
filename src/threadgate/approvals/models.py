"""The response of the approval routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from threadgate.approvals.records import Kind, Status


class Vote(BaseModel):
    """What one person said, whether or not it counts in the end."""

    user_id: str
    decision: Literal["approve", "reject"]
    value: Any
    # Positions in the `action_requests` of the middleware.
    refused_calls: list[int]
    comment: str | None
    created_at: datetime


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
    response_schema: dict[str, Any] | None
    status: Status
    requested_by: str
    requested_run_id: str | None
    approvals_required: int
    approved_by: list[str]
    votes: list[Vote]
    refused_calls: list[int]
    decided_by: str | None
    decided_at: datetime | None
    decision_value: Any
    comment: str | None
    run_id: str | None
    created_at: datetime
    expires_at: datetime | None
