"""A kit for graph authors. Importing it loads none of the server."""

from threadgate.graph.events import Event, View, event, event_log
from threadgate.graph.loops import guard_loop
from threadgate.graph.reducers import unique
from threadgate.graph.workers import InvalidResult, scoped_worker

__all__ = ["Event", "InvalidResult", "View", "event", "event_log", "guard_loop", "scoped_worker", "unique"]
