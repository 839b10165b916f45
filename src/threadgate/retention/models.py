"""The requests and responses of the retention routes."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from threadgate.fields import Limit, Offset, StrictRequest
from threadgate.threads.models import Strategy


class HoldList(StrictRequest):
    limit: Limit = 100
    offset: Offset = 0


class Expiry(BaseModel):
    strategy: Strategy
    ttl_minutes: float
    expires_at: datetime


class Retention(BaseModel):
    ttl: Expiry | None
    closed_at: datetime | None
    marked_at: datetime | None
    kept_for: Literal["hold", "run", "approval", "cron"] | None


class Hold(BaseModel):
    thread_id: str
    user_id: str
    held_at: datetime
