"""Streams the tokens of a model that a node calls with `astream_events(version="v3")`.

Such a call reports content-block events in place of chunks, and LangGraph's `messages` mode listens only for chunks.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import orjson
from langchain_core.messages import LC_AUTO_PREFIX, LC_ID_PREFIX, AIMessageChunk, BaseMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.pregel._messages import StreamMessagesHandler

_stock_on_token = StreamMessagesHandler.on_llm_new_token
# The field that grows with each delta, by the type of its block.
_GROWING = {"text": "text", "reasoning": "reasoning", "tool_call_chunk": "args", "tool_call": "args"}


@dataclass(slots=True)
class _Chunks:
    """A call that has reported only chunks so far."""

    message_id: str
    # A first chunk with nothing to show waits until the next report tells which kind of call this is.
    held: BaseMessageChunk | None


class _Message:
    """Turns the events of one message into chunks."""

    def __init__(self, message_id: str) -> None:
        self.id = message_id
        self._blocks: dict[int, dict[str, Any]] = {}
        self._sent: dict[int, int] = {}

    def chunk_for(self, event: dict[str, Any]) -> AIMessageChunk | None:
        if event["event"] == "message-finish":
            return self._chunk(chunk_position="last", usage_metadata=_usage(event))
        if (index := event.get("index")) is None:
            return None
        if event["event"] == "content-block-delta":
            block, delta = self._blocks.get(index, {}), event["delta"]
            if growing := _GROWING.get(block.get("type", "")):
                so_far = delta.get("fields", {}).get(growing) or ""  # a `block-delta` repeats what has been sent
                return self._piece(index, block, delta.get(growing) or so_far[self._sent.get(index, 0) :])
            return None
        block = self._blocks[index] = event["content"]
        return self._rest(index, block) if event["event"] == "content-block-finish" else None

    def _rest(self, index: int, block: dict[str, Any]) -> AIMessageChunk | None:
        """Make the chunk for a whole block, or return None if the block has gone out in pieces."""
        if index in self._sent:
            return None
        if block["type"] == "tool_call":
            return self._chunk(tool_call_chunks=[_call(index, block, orjson.dumps(block["args"]).decode())])
        return self._chunk([block | {"index": index}])

    def _piece(self, index: int, block: dict[str, Any], piece: str) -> AIMessageChunk | None:
        if not piece:
            return None
        is_first = index not in self._sent
        self._sent[index] = self._sent.get(index, 0) + len(piece)
        growing = _GROWING[block["type"]]
        if growing == "args":
            return self._chunk(tool_call_chunks=[_call(index, block if is_first else {}, piece)])
        return self._chunk([{"type": block["type"], growing: piece, "index": index}])

    def _chunk(self, content: list[Any] | None = None, **fields: Any) -> AIMessageChunk:
        standard = {"output_version": "v1"} if content else {}
        return AIMessageChunk(content=content or "", id=self.id, response_metadata=standard, **fields)


# A run's model calls, by handler and call: a node that streams a subgraph adds a handler. Unset, LangGraph is stock.
model_calls: ContextVar[dict[tuple[int, UUID], _Chunks | _Message] | None] = ContextVar("model_calls", default=None)


def _call(index: int, block: dict[str, Any], args: str) -> dict[str, Any]:
    return {"type": "tool_call_chunk", "index": index, "id": block.get("id"), "name": block.get("name"), "args": args}


def _usage(event: dict[str, Any]) -> dict[str, Any] | None:
    usage = event.get("usage")
    return {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0, **usage} if usage else None


def on_stream_event(self: StreamMessagesHandler, event: dict[str, Any], *, run_id: UUID, **_: Any) -> None:
    calls, key = model_calls.get(), (id(self), run_id)
    if calls is None:
        return
    if event["event"] == "message-start":
        earlier, calls[key] = calls.get(key), _Message(event.get("id") or f"{LC_ID_PREFIX}-{run_id}")
        if isinstance(earlier, _Chunks) and earlier.held is None:  # clients would wait for the rest of that message
            _pass_on(self, run_id, AIMessageChunk(content="", id=earlier.message_id, chunk_position="last"))
    elif isinstance(message := calls.get(key), _Message) and (chunk := message.chunk_for(event)):
        _pass_on(self, run_id, chunk)


def on_llm_new_token(self: StreamMessagesHandler, token: str, *, run_id: UUID, chunk: Any = None, **rest: Any) -> None:
    """Some providers report each chunk just before its events, under another id or none. Only the events go on."""
    calls, key = model_calls.get(), (id(self), run_id)
    if calls is not None and isinstance(chunk, ChatGenerationChunk):
        call, message = calls.get(key), chunk.message
        if isinstance(call, _Message) or not message.id or _is_made_up(message.id):
            return
        if call is None:
            is_blank = not (message.content or getattr(message, "tool_call_chunks", None))
            calls[key] = _Chunks(message.id, message if is_blank else None)
            if is_blank:
                return
        elif call.held is not None:
            _pass_on(self, run_id, call.held)
            call.held = None
    _stock_on_token(self, token, chunk=chunk, run_id=run_id, **rest)


def _is_made_up(message_id: str) -> bool:
    """Whether LangChain generated this message id.

    In any other kind of call, LangChain replaces such an id with one that all of the call's chunks share.
    """
    return message_id.startswith(LC_AUTO_PREFIX) and not message_id.startswith(LC_ID_PREFIX)


def _pass_on(handler: StreamMessagesHandler, run_id: UUID, chunk: BaseMessageChunk) -> None:
    _stock_on_token(handler, "", chunk=ChatGenerationChunk(message=chunk), run_id=run_id)
