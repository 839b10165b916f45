"""What this server has done since it started. No label takes a value that a client can make up."""

from collections.abc import Iterable
from functools import cache
from http import HTTPMethod
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from structlog.typing import EventDict

from threadgate.logs import Ids, listen_to

# Not the default registry: a project's own metrics may name its customers, and /metrics is public.
REGISTRY = CollectorRegistry()
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_METHODS = frozenset(map(str, HTTPMethod))
_STATUSES = ("success", "error", "timeout", "interrupted")


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"threadgate_{name}_total", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(f"threadgate_{name}_seconds", meaning, labels, registry=REGISTRY, buckets=_SECONDS)


_REQUESTS = _counter("requests", "HTTP requests that have ended.", "method", "route", "status")
_REQUEST_TIME = _histogram("request_duration", "Time to the last byte of the answer.", "method", "route")
_DENIALS = _counter("denials", "Requests refused for lack of a token, permission or relation.", "code")
_RUNS = _counter("runs", "Runs that a worker has ended.", "graph", "status")
_RUN_TIME = _histogram("run_duration", "Length of a run's last attempt.", "graph")
_QUEUE_WAIT = _histogram("queue_wait", "Time from when a run was due to its first start.")
_FIRST_TOKEN = _histogram("first_token", "Time from the start of a run to its first streamed token.", "graph")
_TOKENS = _counter("model_tokens", "Tokens that models reported.", "direction")
_TAKEOVERS = _counter("takeovers", "Runs taken back from a worker whose lease ran out.")
_FENCED = _counter("fenced_writes", "Attempts whose writes were refused, because the run was no longer theirs.")
_HANDOVERS = _counter("handovers", "Runs handed to another replica at shutdown.")
_WEBHOOKS = _counter("webhooks", "Attempts to deliver a webhook.", "outcome")
_FAULTS = _counter("internal_errors", "Errors of the gateway itself, by the name of their log line.", "event")
_STEP_TIMES = {
    "node_finished": _histogram("node_duration", "Length of a node.", "outcome"),
    "model_call": _histogram("model_call_duration", "Length of a model call.", "outcome"),
    "tool_call": _histogram("tool_call_duration", "Length of a tool call.", "outcome"),
}
_FAULT_EVENTS = (
    "archive_unavailable",
    "audit_entry_lost",
    "chore_failed",
    "compaction_failed",
    "dispatch_failed",
    "gauges_failed",
    "request_failed",
    "run_not_recorded",
    "signing_keys_unavailable",
)


@cache
def _series(metric: Counter | Histogram, *labels: Any) -> Any:
    """Several times faster than `labels`."""
    return metric.labels(*labels)


def expect_graphs(graph_ids: Iterable[str]) -> None:
    """Prometheus sees no increase in a series that begins at 1."""
    for graph_id in graph_ids:
        for status in _STATUSES:
            _series(_RUNS, graph_id, status)


def known_method(method: str) -> str:
    return method if method in _METHODS else "_OTHER"


def _request(line: EventDict, _: Ids) -> None:
    method, route = known_method(line["method"]), line["route"] or "unmatched"
    _series(_REQUESTS, method, route, line["status"] or "none").inc()
    _series(_REQUEST_TIME, method, route).observe(line["duration_ms"] / 1000)


def _run_started(line: EventDict, _: Ids) -> None:
    if line["attempt"] == 1:
        _QUEUE_WAIT.observe(line["waited_ms"] / 1000)


def _run_finished(line: EventDict, _: Ids) -> None:
    graph_id = line["graph_id"]
    _series(_RUNS, graph_id, line["status"]).inc()
    _series(_RUN_TIME, graph_id).observe(line["duration_ms"] / 1000)
    if (first_token_ms := line.get("first_token_ms")) is not None:
        _series(_FIRST_TOKEN, graph_id).observe(first_token_ms / 1000)


def _step(line: EventDict, _: Ids) -> None:
    _series(_STEP_TIMES[line["event"]], line["outcome"]).observe(line["duration_ms"] / 1000)
    if "input_tokens" in line:
        _series(_TOKENS, "input").inc(line["input_tokens"])
        _series(_TOKENS, "output").inc(line["output_tokens"])


def _count(event: str, counter: Counter) -> None:
    listen_to(event, lambda line, _: counter.inc(line.get("count", 1)))


def _listen() -> None:
    listen_to("request", _request)
    listen_to("run_started", _run_started)
    listen_to("run_finished", _run_finished)
    listen_to("denied", lambda line, _: _series(_DENIALS, line["code"]).inc())
    for event in _STEP_TIMES:
        listen_to(event, _step)
    _count("runs_taken_back", _TAKEOVERS)
    _count("lease_lost", _FENCED)
    _count("run_handed_over", _HANDOVERS)
    for outcome in ("delivered", "failed", "abandoned"):
        _count(f"webhook_{outcome}", _WEBHOOKS.labels(outcome))
    for event in _FAULT_EVENTS:
        _count(event, _FAULTS.labels(event))


_listen()
