"""Watches a run through LangChain's callbacks: holds each node at its gate, and logs nodes, models and tools."""

import asyncio
import dataclasses
import functools
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from threadgate.logs import Ids, current_ids, log


class Observer(BaseCallbackHandler):
    run_inline = True
    raise_error = True

    def __init__(self, before_node: Callable[[], Awaitable[None]], ids: Ids) -> None:
        self._before_node, self._ids = before_node, ids
        self._loop = asyncio.get_running_loop()
        self._nodes: dict[uuid.UUID, tuple[str, float]] = {}
        self._calls: dict[uuid.UUID, tuple[Ids, Ids, dict[str, Any], float]] = {}
        # Input and output tokens of each model call. Sync nodes append from their own threads.
        self.tokens: list[tuple[int, int]] = []
        self.first_token_at: float | None = None

    async def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: uuid.UUID, tags: list[str] | None = None, **details: Any
    ) -> None:
        node = details.get("name")
        if not node or node == START or not any(tag.startswith("graph:step:") for tag in tags or ()):
            return
        if asyncio.get_running_loop() is self._loop:
            await self._before_node()
        self._nodes[run_id] = node, time.perf_counter()

    def on_chain_end(self, outputs: Any, *, run_id: uuid.UUID, **_: Any) -> None:
        self.on_chain_error(None, run_id=run_id)

    def on_chain_error(self, error: BaseException | None, *, run_id: uuid.UUID, **_: Any) -> None:
        if started := self._nodes.pop(run_id, None):
            log.info("node_finished", node=started[0], **_ending(started[1], error), _ids=self._ids)

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: uuid.UUID, **details: Any) -> None:
        model = (details.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name")
        self._start_call(run_id, event="model_call", model=model)

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: uuid.UUID, **details: Any) -> None:
        self.on_chat_model_start(serialized, prompts, run_id=run_id, **details)

    def on_llm_new_token(self, token: Any, **_: Any) -> None:
        self.first_token_at = self.first_token_at or time.perf_counter()

    def on_llm_end(self, response: LLMResult, *, run_id: uuid.UUID, **_: Any) -> None:
        used = _tokens_of(response)
        if not any(used) and (call := self._calls.get(run_id)):
            _warn_once_of_uncounted(str(call[2]["model"]))
        self.tokens.append(used)
        self._end_call(run_id, None, input_tokens=used[0], output_tokens=used[1])

    def on_llm_error(self, error: BaseException, *, run_id: uuid.UUID, **_: Any) -> None:
        self._end_call(run_id, error)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: uuid.UUID, **_: Any) -> None:
        self._start_call(run_id, event="tool_call", tool=(serialized or {}).get("name"))

    def on_tool_end(self, output: Any, *, run_id: uuid.UUID, **_: Any) -> None:
        handled_error = {"outcome": "error"} if getattr(output, "status", None) == "error" else {}
        self._end_call(run_id, None, **handled_error)

    def on_tool_error(self, error: BaseException, *, run_id: uuid.UUID, **_: Any) -> None:
        self._end_call(run_id, error)

    def end_open_calls(self) -> None:
        """LangChain reports nothing for a call that was cancelled."""
        for run_id in list(self._calls):
            self._end_call(run_id, asyncio.CancelledError())

    def let_go(self) -> None:
        """The run is over. LangGraph keeps this object in a cycle of its own, which must not keep the run too."""
        self._before_node = _refuse

    def _start_call(self, run_id: uuid.UUID, **fields: Any) -> None:
        outer = current_ids()
        if outer.run_id != self._ids.run_id:
            outer = self._ids  # a thread that was started without the run's context
        extra = (outer.extra or {}) | {"parent_request_id": outer.request_id or ""}
        ids = dataclasses.replace(outer, request_id=str(run_id), extra=extra).bind()
        self._calls[run_id] = ids, outer, fields, time.perf_counter()

    def _end_call(self, run_id: uuid.UUID, error: BaseException | None, **more: Any) -> None:
        if call := self._calls.pop(run_id, None):
            ids, outer, fields, started = call
            log.info(**fields | _ending(started, error) | more, _ids=ids)
            ids.after_end = outer


async def _refuse() -> None:
    raise asyncio.CancelledError


def _ending(started: float, error: BaseException | None) -> dict[str, Any]:
    ending: dict[str, Any] = {"duration_ms": round(1000 * (time.perf_counter() - started), 2), "outcome": "ok"}
    if isinstance(error, GraphInterrupt):
        ending["outcome"] = "interrupted"
    elif isinstance(error, asyncio.CancelledError):
        ending["outcome"] = "cancelled"
    elif error is not None and not isinstance(error, GraphBubbleUp):
        ending |= {"outcome": "error", "error": type(error).__name__}
    return ending


@functools.lru_cache(maxsize=256)
def _warn_once_of_uncounted(model: str) -> None:
    advice = "/usage and token limits count its calls as 0. For ChatOpenAI with a base URL, set stream_usage=True."
    log.warning("model_reports_no_usage", model=model, advice=advice)


def _tokens_of(response: LLMResult) -> tuple[int, int]:
    for generations in response.generations:
        for generation in generations[:1]:
            if usage := getattr(getattr(generation, "message", None), "usage_metadata", None):
                return _count(usage.get("input_tokens")), _count(usage.get("output_tokens"))
    usage = (response.llm_output or {}).get("token_usage")
    usage = usage if isinstance(usage, dict) else {}
    return _count(usage.get("prompt_tokens")), _count(usage.get("completion_tokens"))


def _count(reported: Any) -> int:
    return reported if isinstance(reported, int) and 0 <= reported < 2**40 else 0
