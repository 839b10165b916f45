"""Reports a run's nodes, model calls and tool calls, and counts its tokens."""

import asyncio
import dataclasses
import functools
import time
import uuid
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from threadgate.db.changes import UsageRow
from threadgate.db.writer import ThreadWriter
from threadgate.logs import Ids, current_ids, log
from threadgate.observability import report
from threadgate.observability.steps import Step, StepKind
from threadgate.worker.spec import RunSpec
from threadgate.worker.tokens import Meter, is_cache_hit, reported_tokens


@dataclasses.dataclass(frozen=True, slots=True)
class _Call:
    """A model or tool call that has not ended."""

    kind: StepKind
    name: str | None
    started: float
    ids: Ids
    outer_ids: Ids
    provider: str | None
    model_type: str | None


def report_node(name: str, started: float, error: BaseException | None, ids: Ids) -> None:
    report.step_finished(ids, _ended_step("node", name, started, error))


def add_usage(
    writer: ThreadWriter, spec: RunSpec, runs: int = 0, input_tokens: int = 0, output_tokens: int = 0
) -> None:
    """Adds runs and tokens to the usage that the writer's next commit stores."""
    actor, changes = spec.request.actor, writer.changes
    usage = changes.usage = changes.usage or UsageRow(actor.tenant_id, actor.identity, spec.graph_id)
    usage.runs += runs
    usage.input_tokens += input_tokens
    usage.output_tokens += output_tokens


class Observer(BaseCallbackHandler):
    """A LangChain callback handler. Sync nodes call it from their own threads."""

    run_inline = True
    raise_error = True
    ignore_chain = True

    def __init__(self, spec: RunSpec, writer: ThreadWriter, ids: Ids) -> None:
        self.first_token_at: float | None = None
        self._spec, self._writer, self._ids = spec, writer, ids
        self._loop = asyncio.get_running_loop()
        self._calls: dict[uuid.UUID, _Call] = {}
        self._meters: dict[uuid.UUID, Meter] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: uuid.UUID, **details: Any) -> None:
        metadata = details.get("metadata") or {}
        model = metadata.get("ls_model_name") or (serialized or {}).get("name")
        self._start_call(run_id, "model", model, metadata.get("ls_provider"), metadata.get("ls_model_type"))
        self._meters[run_id] = Meter(messages[0] if messages else [])

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: uuid.UUID, **details: Any) -> None:
        self.on_chat_model_start(serialized, [prompts], run_id=run_id, **details)

    def on_llm_new_token(self, token: Any, *, run_id: uuid.UUID, chunk: Any = None, **_: Any) -> None:
        self.first_token_at = self.first_token_at or time.perf_counter()
        if meter := self._meters.get(run_id):
            meter.add(token, chunk)

    def on_stream_event(self, event: Any, *, run_id: uuid.UUID, **_: Any) -> None:
        """Count the deltas that a model reports in place of tokens under `astream_events(version="v3")`."""
        if event.get("event") == "content-block-delta":
            self.first_token_at = self.first_token_at or time.perf_counter()
            if meter := self._meters.get(run_id):
                meter.add_delta(event["delta"])

    def on_llm_end(self, response: LLMResult, *, run_id: uuid.UUID, **_: Any) -> None:
        used = (0, 0)
        if (meter := self._meters.pop(run_id, None)) and not is_cache_hit(response):
            used = reported_tokens(response)
            if not any(used):
                meter.add_unstreamed(response)
                used = meter.estimate()
                if call := self._calls.get(run_id):
                    _warn_once_of_uncounted(str(call.name))
            self._charge(used)
        self._end_call(run_id, None, tokens=used)

    def on_llm_error(self, error: BaseException, *, run_id: uuid.UUID, **_: Any) -> None:
        meter, used = self._meters.pop(run_id, None), None
        # A call that the provider refused cost nothing. One that we gave up on, or that broke off, did.
        if meter and (meter.chunks or isinstance(error, asyncio.CancelledError)):
            self._charge(used := meter.estimate())
        self._end_call(run_id, error, tokens=used)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: uuid.UUID, **_: Any) -> None:
        self._start_call(run_id, "tool", (serialized or {}).get("name"))

    def on_tool_end(self, output: Any, *, run_id: uuid.UUID, **_: Any) -> None:
        self._end_call(run_id, None, returned_error=getattr(output, "status", None) == "error")

    def on_tool_error(self, error: BaseException, *, run_id: uuid.UUID, **_: Any) -> None:
        self._end_call(run_id, error)

    def end_open_calls(self) -> None:
        """Reports the calls that are still open as cancelled, since LangChain says nothing of those."""
        for run_id in list(self._meters):
            self.on_llm_error(asyncio.CancelledError(), run_id=run_id)
        for run_id in list(self._calls):
            self._end_call(run_id, asyncio.CancelledError())

    def _charge(self, used: tuple[int, int]) -> None:
        if asyncio._get_running_loop() is self._loop:
            add_usage(self._writer, self._spec, 0, *used)
        else:
            self._loop.call_soon_threadsafe(add_usage, self._writer, self._spec, 0, *used)

    def _start_call(
        self,
        run_id: uuid.UUID,
        kind: StepKind,
        name: str | None,
        provider: str | None = None,
        model_type: str | None = None,
    ) -> None:
        outer = current_ids()
        if outer.run_id != self._ids.run_id:
            outer = self._ids  # a thread that was started without the run's context
        extra = (outer.extra or {}) | {"parent_request_id": outer.request_id or ""}
        ids = dataclasses.replace(outer, request_id=str(run_id), extra=extra).bind()
        self._calls[run_id] = _Call(kind, name, time.perf_counter(), ids, outer, provider, model_type)

    def _end_call(
        self,
        run_id: uuid.UUID,
        error: BaseException | None,
        tokens: tuple[int, int] | None = None,
        returned_error: bool = False,
    ) -> None:
        if call := self._calls.pop(run_id, None):
            step = _ended_step(call.kind, call.name, call.started, error, tokens)
            step = step._replace(provider=call.provider, model_type=call.model_type)
            report.step_finished(call.ids, step._replace(outcome="error") if returned_error else step)
            call.ids.after_end = call.outer_ids


def _ended_step(
    kind: StepKind, name: str | None, started: float, error: BaseException | None, tokens: tuple[int, int] | None = None
) -> Step:
    duration_ms = round(1000 * (time.perf_counter() - started), 2)
    if isinstance(error, GraphInterrupt):
        return Step(kind, name, duration_ms, "interrupted")
    if isinstance(error, asyncio.CancelledError):
        return Step(kind, name, duration_ms, "cancelled", tokens=tokens)
    if error is None or isinstance(error, GraphBubbleUp):
        return Step(kind, name, duration_ms, "ok", tokens=tokens)
    return Step(kind, name, duration_ms, "error", type(error).__name__, tokens=tokens)


@functools.lru_cache(maxsize=256)
def _warn_once_of_uncounted(model: str) -> None:
    advice = "/usage and token limits use an estimate for it. For ChatOpenAI with a base URL, set stream_usage=True."
    log.warning("model_reports_no_usage", model=model, advice=advice)
