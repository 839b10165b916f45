"""Whom a node or a tool is working for."""

from dataclasses import dataclass
from urllib.parse import quote

from threadgate.graph.host import current_host


@dataclass(frozen=True, slots=True)
class RunContext:
    """All of it comes from the verified token or from the server. No client can set any of it."""

    tenant_id: str
    # After a reviewer's decision this is still the requester.
    user_id: str
    session_id: str
    thread_id: str
    run_id: str
    # Inside a tool, the id of that call.
    request_id: str
    roles: frozenset[str]
    permissions: frozenset[str]
    # Who made the decision that started this run.
    approved_by: str | None
    parent_thread_id: str | None

    def headers(self) -> dict[str, str]:
        """The ids for an outside service's or MCP server's log, percent-encoded. They prove nothing."""
        return {
            f"X-{name.title()}-ID": quote(getattr(self, f"{name}_id"), safe="@|:=")
            for name in ("tenant", "user", "session", "thread", "run", "request")
        }


def context() -> RunContext:
    return RunContext(**current_host().identity())
