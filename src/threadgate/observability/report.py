"""One function for each event that is more than a log line. It updates the metrics and the spans, and then logs."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, Literal

from threadgate.errors import Denied, GatewayError, InvalidRequest
from threadgate.logs import Ids, log
from threadgate.logs.faults import Fault, report_fault
from threadgate.observability import counters
from threadgate.observability.steps import Step, StepKind
from threadgate.observability.tracing import open_tracing

_STEP_LINES: dict[StepKind, str] = {"node": "node_finished", "model": "model_call", "tool": "tool_call"}


def _never_raises[**P](report: Callable[P, None]) -> Callable[P, None]:
    """Keeps a failure to report an event from failing the request or the run that it is about."""

    @wraps(report)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            report(*args, **kwargs)
        except Exception:
            log.exception("report_failed", report=report.__name__)

    return guarded


def request_started(ids: Ids, headers: Iterable[tuple[bytes, bytes]]) -> Ids:
    """Binds and returns the request's ids. With tracing on, they carry its span."""
    spans = open_tracing()
    return (spans.start_request(ids, headers) if spans else ids).bind()


@_never_raises
def request_finished(ids: Ids, method: str, route: str | None, status: int | None, duration_ms: float) -> None:
    counters.count_request(method, route, status, duration_ms)
    if spans := open_tracing():
        spans.end_request(ids, method, route, status)
    log.info("request", method=method, route=route, status=status, duration_ms=duration_ms, _ids=ids)


@_never_raises
def request_denied(denial: Denied, operation: str) -> None:
    counters.count_denial(denial.code)
    log.warning("denied", code=denial.code, reason=denial.reason, operation=operation)


@_never_raises
def run_started(ids: Ids, graph_id: str, attempt: int, waited_ms: float) -> None:
    """Binds the ids of one attempt at a run. With tracing on, the bound ids carry its span."""
    ids.bind()
    if attempt == 1:
        counters.QUEUE_WAIT.observe(waited_ms / 1000)
    if spans := open_tracing():
        spans.start_run(ids, graph_id, attempt, waited_ms).bind()
    log.info("run_started", graph_id=graph_id, attempt=attempt, waited_ms=waited_ms)


@_never_raises
def run_finished(
    ids: Ids, graph_id: str, status: str, error: BaseException | None, duration_ms: float, first_token_ms: float | None
) -> None:
    code = None if error is None else error.code if isinstance(error, GatewayError) else "graph_failed"
    counters.count_run(graph_id, status, duration_ms, first_token_ms)
    _end_run_span(ids, status, code, first_token_ms)
    fields: dict[str, Any] = {"graph_id": graph_id, "duration_ms": duration_ms}
    if first_token_ms is not None:
        fields["first_token_ms"] = first_token_ms
    if error is None:
        log.info("run_finished", **fields, status=status)
    elif isinstance(error, InvalidRequest):  # its cause may quote the input
        log.error("run_finished", **fields, status=status, code=code, detail=error.detail)
    else:
        log.error("run_finished", **fields, status=status, code=code, exc_info=error)


@_never_raises
def run_handed_over(ids: Ids, mid_node: bool) -> None:
    counters.HANDOVERS.inc()
    _end_run_span(ids, "run_handed_over")
    log.info("run_handed_over", mid_node=mid_node)


@_never_raises
def run_waiting_for_children(ids: Ids, thread_ids: Sequence[str]) -> None:
    _end_run_span(ids, "run_waiting_for_children")
    log.info("run_waiting_for_children", children=thread_ids)


@_never_raises
def run_fenced_off(ids: Ids, fence: int) -> None:
    """Reports that an attempt's writes were refused, because the run is no longer its worker's."""
    counters.FENCED_WRITES.inc()
    _end_run_span(ids, "lease_lost", "lease_lost")
    log.warning("lease_lost", fence=fence)


@_never_raises
def run_not_recorded(ids: Ids, error: Exception) -> None:
    _end_run_span(ids, "run_not_recorded", "run_not_recorded")
    report_fault(Fault.RUN_NOT_RECORDED, exc_info=error)


@_never_raises
def runs_taken_back(count: int) -> None:
    counters.TAKEOVERS.inc(count)
    log.warning("runs_taken_back", count=count)


@_never_raises
def step_finished(ids: Ids, step: Step) -> None:
    counters.count_step(step)
    if spans := open_tracing():
        spans.record_step(ids, step)
    fields: dict[str, Any] = {step.kind: step.name, "duration_ms": step.duration_ms, "outcome": step.outcome}
    if step.error:
        fields["error"] = step.error
    if step.tokens:
        fields["input_tokens"], fields["output_tokens"] = step.tokens
    log.info(_STEP_LINES[step.kind], **fields, _ids=ids)


@_never_raises
def webhook_attempted(
    outcome: Literal["delivered", "failed", "abandoned"], event_type: str, attempt: int, reason: str | None
) -> None:
    counters.WEBHOOKS[outcome].inc()
    match outcome:
        case "delivered":
            log.info("webhook_delivered", type=event_type, attempt=attempt)
        case "failed":
            log.warning("webhook_failed", type=event_type, attempt=attempt, reason=reason)
        case "abandoned":
            log.error("webhook_abandoned", type=event_type, attempt=attempt, reason=reason)


def _end_run_span(ids: Ids, outcome: str, error_type: str | None = None, first_token_ms: float | None = None) -> None:
    if spans := open_tracing():
        spans.end_run(ids, outcome, error_type, first_token_ms)
