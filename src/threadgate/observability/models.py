"""The responses of the audit and usage routes."""

from datetime import date, datetime
from typing import Any

from pydantic import BaseModel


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
    detail: dict[str, Any]


class Usage(BaseModel):
    day: date
    user_id: str
    graph_id: str
    runs: int
    input_tokens: int
    output_tokens: int
    total_tokens: int
