"""The metrics of what this server has done since it started. No label takes a value that a client can make up."""

from collections.abc import Iterable
from functools import cache
from http import HTTPMethod
from typing import Any

from prometheus_client import Counter, Histogram

from threadgate.logs.registry import REGISTRY
from threadgate.observability.steps import Step, StepKind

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
QUEUE_WAIT = _histogram("queue_wait", "Time from when a run was due to its first start.")
_FIRST_TOKEN = _histogram("first_token", "Time from the start of a run to its first streamed token.", "graph")
_TOKENS = _counter("model_tokens", "Tokens that models reported.", "direction")
TAKEOVERS = _counter("takeovers", "Runs taken back from a worker whose lease ran out.")
FENCED_WRITES = _counter("fenced_writes", "Attempts whose writes were refused, because the run was no longer theirs.")
HANDOVERS = _counter("handovers", "Runs handed to another replica at shutdown.")
_WEBHOOKS = _counter("webhooks", "Attempts to deliver a webhook.", "outcome")
WEBHOOKS = {outcome: _WEBHOOKS.labels(outcome) for outcome in ("delivered", "failed", "abandoned")}
_STEP_TIMES: dict[StepKind, Histogram] = {
    "node": _histogram("node_duration", "Length of a node.", "outcome"),
    "model": _histogram("model_call_duration", "Length of a model call.", "outcome"),
    "tool": _histogram("tool_call_duration", "Length of a tool call.", "outcome"),
}


@cache
def _series(metric: Counter | Histogram, *labels: Any) -> Any:
    """Returns a metric's series for these labels, several times faster than `labels` does."""
    return metric.labels(*labels)


def expect_graphs(graph_ids: Iterable[str]) -> None:
    """Starts each graph's run counters at 0, because Prometheus sees no increase in a series that begins at 1."""
    for graph_id in graph_ids:
        for status in _STATUSES:
            _series(_RUNS, graph_id, status)


def known_method(method: str) -> str:
    return method if method in _METHODS else "_OTHER"


def count_request(method: str, route: str | None, status: int | None, duration_ms: float) -> None:
    method, route = known_method(method), route or "unmatched"
    _series(_REQUESTS, method, route, status or "none").inc()
    _series(_REQUEST_TIME, method, route).observe(duration_ms / 1000)


def count_denial(code: str) -> None:
    _series(_DENIALS, code).inc()


def count_run(graph_id: str, status: str, duration_ms: float, first_token_ms: float | None) -> None:
    _series(_RUNS, graph_id, status).inc()
    _series(_RUN_TIME, graph_id).observe(duration_ms / 1000)
    if first_token_ms is not None:
        _series(_FIRST_TOKEN, graph_id).observe(first_token_ms / 1000)


def count_step(step: Step) -> None:
    _series(_STEP_TIMES[step.kind], step.outcome).observe(step.duration_ms / 1000)
    if step.tokens:
        _series(_TOKENS, "input").inc(step.tokens[0])
        _series(_TOKENS, "output").inc(step.tokens[1])
