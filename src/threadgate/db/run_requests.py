"""The statements of a graph's own request apply only while its run lasts, and an erasure can wait them out."""

from contextvars import ContextVar
from dataclasses import dataclass

# The SQLSTATE that `require_running` raises.
RUN_HAS_ENDED = "TGRUN"


@dataclass(slots=True)
class RunRequestGuard:
    tenant_id: str
    run_id: str
    # Until the response begins. What follows, such as a cancel on a disconnect, must work after the run has ended.
    active: bool = True


run_request_guard: ContextVar[RunRequestGuard | None] = ContextVar("threadgate_run_request_guard", default=None)


def active_guard() -> RunRequestGuard | None:
    guard = run_request_guard.get()
    return guard if guard and guard.active else None
