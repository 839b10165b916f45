"""The ids of the request, run or call that the current code works for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from threadgate.logs.private import PrivateValues


@dataclass(slots=True)
class Ids:
    tenant_id: str | None = None
    user_id: str | None = None
    session_id: str | None = None
    thread_id: str | None = None
    run_id: str | None = None
    request_id: str | None = None
    extra: dict[str, str] | None = None
    # Values from a client's config that must not reach the log, even inside an exception's text.
    private: PrivateValues | None = None
    # A model or tool call ends in another context than it began in, so it cannot reset the variable.
    after_end: Ids | None = None
    # Only with tracing on: the open span of the request or run, and the request's W3C header, which its runs store.
    span: Any = None
    traceparent: str | None = None
    # When the request, or the attempt at the run, began.
    started_at: float = field(default_factory=time.monotonic)

    @property
    def works_for(self) -> str | None:
        """The user whose work it is. After a reviewer's decision, that is the requester."""
        return (self.extra or {}).get("on_behalf_of", self.user_id)

    def bind(self) -> Ids:
        ids_variable.set(self)
        return self

    def keep_private(self, values: dict[str, Any]) -> None:
        if values:
            self.private = (self.private or PrivateValues()).including(values)

    def fields(self) -> dict[str, Any]:
        fields = {
            "tenant_id": self.tenant_id,
            "user_id": self.user_id,
            "session_id": self.session_id,
            "thread_id": self.thread_id,
            "run_id": self.run_id,
            "request_id": self.request_id,
        }
        return fields | self.extra if self.extra else fields


ids_variable: ContextVar[Ids | None] = ContextVar("threadgate_ids", default=None)
bound_ids = ids_variable.get


def current_ids() -> Ids:
    ids = ids_variable.get() or Ids()
    while ids.after_end is not None:
        ids = ids.after_end
    return ids


@contextmanager
def working_for(tenant_id: str | None, user_id: str | None) -> Iterator[None]:
    """Set the user that a project's code works for inside the block. Two Nones mean nobody."""
    ids = current_ids()
    if (tenant_id, user_id) != (ids.tenant_id, ids.works_for):
        extra = (ids.extra or {}) | {"on_behalf_of": user_id} if user_id else None
        ids = replace(ids, tenant_id=tenant_id, user_id=user_id and ids.user_id, extra=extra)
    with ids_variable.set(ids):
        yield
