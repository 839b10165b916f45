"""Request, run, node, model and tool spans. They hold ids, names and numbers, and never a conversation's text."""

import asyncio
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from threadgate.logs import Ids
from threadgate.observability.counters import known_method
from threadgate.observability.steps import Step

_FLUSH_SECONDS = 2
_LONGEST_TEXT = 256
_PROBES = ("/ok", "/ready", "/metrics")
_W3C = TraceContextTextMapPropagator()
_OPERATION = "gen_ai.operation.name"
# LangChain's names of providers, where OpenTelemetry's GenAI convention has another.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "anthropic-bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google_genai": "gcp.gen_ai",
    "google_vertexai": "gcp.vertex_ai",
    "ibm": "ibm.watsonx.ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class Spans:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": "threadgate", "service.version": version("threadgate")})
        # Not the global provider, which is the project's to set.
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("threadgate")

    def start_request(self, ids: Ids, headers: Iterable[tuple[bytes, bytes]]) -> Ids:
        """Returns the ids with the request's new span, and the W3C header that its runs will continue from."""
        given = next((value.decode("latin-1") for name, value in headers if name == b"traceparent"), None)
        traced = self._start("request", given, SpanKind.SERVER, ids)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(traced.span))
        return replace(traced, traceparent=carrier.get("traceparent"))

    def end_request(self, ids: Ids, method: str, route: str | None, status: int | None) -> None:
        if route in _PROBES:  # a span that never ends is never sent
            return
        method, status = known_method(method), status or 0
        ids.span.update_name(f"{method} {route or ''}".strip())
        ids.span.set_attributes({"http.request.method": method, "http.response.status_code": status})
        _end(ids.span, ids, {"http.route": route}, str(status) if status >= 500 else None)

    def start_run(self, ids: Ids, graph_id: str, attempt: int, waited_ms: float) -> Ids:
        """Returns the ids with the new span of one attempt at a run."""
        traced = self._start(f"invoke_agent {graph_id}", ids.traceparent, SpanKind.INTERNAL, ids)
        agent = {_OPERATION: "invoke_agent", "gen_ai.agent.name": graph_id, "gen_ai.conversation.id": ids.thread_id}
        _describe(traced.span, traced, agent | {"graph_id": graph_id, "attempt": attempt, "waited_ms": waited_ms})
        # For the project's own instrumentation. The run's task has its own context, which ends with it.
        context.attach(trace.set_span_in_context(traced.span))
        return traced

    def end_run(self, ids: Ids, outcome: str, error_type: str | None, first_token_ms: float | None) -> None:
        if ids.span is not None:
            _end(ids.span, ids, {"outcome": outcome, "first_token_ms": first_token_ms}, error_type)

    def record_step(self, ids: Ids, step: Step) -> None:
        """Adds a span, dated back to the step's start, under the span of its run."""
        if ids.span is None or not ids.span.get_span_context().trace_flags.sampled:
            return
        attributes = _named(step, ids) | {"outcome": step.outcome}
        span = self._tracer.start_span(
            f"{attributes.get(_OPERATION, step.kind)} {_sendable(step.name or 'unnamed')}",
            trace.set_span_in_context(ids.span),
            SpanKind.CLIENT if step.kind == "model" else SpanKind.INTERNAL,
            start_time=time.time_ns() - int(step.duration_ms * 10**6),
        )
        if step.tokens:
            attributes["gen_ai.usage.input_tokens"], attributes["gen_ai.usage.output_tokens"] = step.tokens
        _end(span, ids, attributes, (step.error or "error") if step.outcome == "error" else None)

    async def flush(self) -> None:
        """Sends the waiting spans, but gives up soon: a collector that is down must not hold up a deploy."""
        # In a thread of its own, because the SDK ignores its time limit here.
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)

    def _start(self, name: str, traceparent: str | None, kind: SpanKind, ids: Ids) -> Ids:
        span = self._tracer.start_span(name, _W3C.extract({"traceparent": traceparent or ""}), kind)
        trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        return replace(ids, span=span, extra=(ids.extra or {}) | {"trace_id": trace_id})


def _named(step: Step, ids: Ids) -> dict[str, Any]:
    """What the GenAI convention requires of a step. It knows nothing of nodes."""
    if step.kind == "node":
        return {"node": step.name}
    if step.kind == "tool":
        return {_OPERATION: "execute_tool", "gen_ai.tool.name": step.name, "gen_ai.conversation.id": ids.thread_id}
    provider = str(step.provider or "unknown")
    return {
        _OPERATION: "text_completion" if step.model_type == "llm" else "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": step.name,
        "gen_ai.conversation.id": ids.thread_id,
    }


def _end(span: Span, ids: Ids, attributes: dict[str, Any], error_type: str | None) -> None:
    _describe(span, ids, attributes)
    if error_type:  # never the exception's message, which may quote the conversation
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end()


def _describe(span: Span, ids: Ids, attributes: dict[str, Any]) -> None:
    for name, value in (attributes | ids.fields()).items():
        if value is not None and name != "trace_id":
            span.set_attribute(name, _sendable(value))


def _sendable(value: Any) -> Any:
    """Makes a value safe to export. A client can name a model, and one string that is not Unicode loses a batch."""
    if isinstance(value, int | float):
        return value
    return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()
