"""A kit for graph authors. Importing it loads none of the server."""

from threadgate.graph.children import child_thread
from threadgate.graph.effects import idempotency_key, once
from threadgate.graph.events import Event, View, event, event_log
from threadgate.graph.host import ChildFailed
from threadgate.graph.identity import RunContext, context
from threadgate.graph.loops import guard_loop
from threadgate.graph.reducers import unique
from threadgate.graph.subagents import InvalidResult, scoped_worker

__all__ = [
    "ChildFailed",
    "Event",
    "InvalidResult",
    "RunContext",
    "View",
    "child_thread",
    "context",
    "event",
    "event_log",
    "guard_loop",
    "idempotency_key",
    "once",
    "scoped_worker",
    "unique",
]
