"""Request, run, node, model and tool spans. They take named fields of log lines, so never a conversation's text."""

import asyncio
import threading
import time
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from structlog.typing import EventDict

from threadgate.logs import Ids, listen_to
from threadgate.logs.output import redacted
from threadgate.observability.counters import known_method

_FLUSH_SECONDS = 2
_LONGEST_TEXT = 256
_PROBES = ("/ok", "/ready", "/metrics")
_W3C = TraceContextTextMapPropagator()
# For each kind of step: the span's name, the field that completes it, and its kind.
_STEPS = {
    "node_finished": ("node", "node", SpanKind.INTERNAL),
    "model_call": ("model", "model", SpanKind.CLIENT),
    "tool_call": ("tool", "tool", SpanKind.INTERNAL),
}
_ATTRIBUTES = {
    "route": "http.route",
    "model": "gen_ai.request.model",
    "tool": "gen_ai.tool.name",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
} | {name: name for name in ("graph_id", "attempt", "waited_ms", "first_token_ms", "node", "outcome")}


class Spans:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": "threadgate", "service.version": version("threadgate")})
        # Not the global provider, which is the project's to set.
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("threadgate")
        listen_to("request", self._end_request)
        listen_to("run_started", self._start_run)
        for event in ("run_finished", "run_handed_over", "run_waiting_for_children", "lease_lost", "run_not_recorded"):
            listen_to(event, self._end_run)
        for event in _STEPS:
            listen_to(event, self._record_step)

    def start_request(self, headers: Iterable[tuple[bytes, bytes]], ids: Ids) -> None:
        given = next((value.decode("latin-1") for name, value in headers if name == b"traceparent"), None)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(self._start("request", given, SpanKind.SERVER, ids)))
        ids.traceparent = carrier.get("traceparent")

    async def flush(self) -> None:
        """The SDK ignores its own time limit here, and a collector that is down must not hold up a deploy."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)

    def _start(self, name: str, traceparent: str | None, kind: SpanKind, ids: Ids) -> Span:
        span = ids.span = self._tracer.start_span(name, _W3C.extract({"traceparent": traceparent or ""}), kind)
        ids.extra = (ids.extra or {}) | {"trace_id": trace.format_trace_id(span.get_span_context().trace_id)}
        return span

    def _end_request(self, line: EventDict, ids: Ids) -> None:
        if ids.span is None or line["route"] in _PROBES:  # a span that never ends is never sent
            return
        method, status = known_method(line["method"]), line["status"] or 0
        ids.span.update_name(f"{method} {line['route'] or ''}".strip())
        ids.span.set_attributes({"http.request.method": method, "http.response.status_code": status})
        _end(ids.span, line, ids, str(status) if status >= 500 else None)

    def _start_run(self, line: EventDict, ids: Ids) -> None:
        span = self._start(f"run {line['graph_id']}", ids.traceparent, SpanKind.CONSUMER, ids)
        span.set_attributes(_attributes(line, ids))
        # For the project's own instrumentation. The run's task has its own context, which ends with it.
        context.attach(trace.set_span_in_context(span))

    def _end_run(self, line: EventDict, ids: Ids) -> None:
        if ids.span is not None:
            outcome = line.get("status") or line["event"]
            ids.span.set_attribute("outcome", outcome)
            _end(ids.span, line, ids, outcome if outcome in ("lease_lost", "run_not_recorded") else line.get("code"))

    def _record_step(self, line: EventDict, ids: Ids) -> None:
        if ids.span is None or not ids.span.get_span_context().trace_flags.sampled:
            return
        prefix, field, kind = _STEPS[line["event"]]
        span = self._tracer.start_span(
            f"{prefix} {_sendable(line[field] or 'unnamed', ids)}",
            trace.set_span_in_context(ids.span),
            kind,
            start_time=time.time_ns() - int(line["duration_ms"] * 10**6),
        )
        _end(span, line, ids, line.get("error", "error") if line["outcome"] == "error" else None)


def _end(span: Span, line: EventDict, ids: Ids, error_type: str | None) -> None:
    span.set_attributes(_attributes(line, ids))
    if error_type:  # never the exception's message, which may quote the conversation
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end()


def _attributes(line: EventDict, ids: Ids) -> dict[str, Any]:
    found = {name: line.get(field) for field, name in _ATTRIBUTES.items()} | ids.fields()
    return {name: _sendable(value, ids) for name, value in found.items() if value is not None and name != "trace_id"}


def _sendable(value: Any, ids: Ids) -> Any:
    """A model's name can come from a client, and one string that is not Unicode would lose a whole batch."""
    if isinstance(value, int | float):
        return value
    return redacted(str(value), ids.secrets)[:_LONGEST_TEXT].encode(errors="replace").decode()
