"""A model's chunks, as the start, deltas and finish of each content block."""

from dataclasses import dataclass, field
from typing import Any

import orjson
from langchain_core.messages import AIMessageChunk
from langchain_core.messages.ai import add_usage
from pydantic import ValidationError

Data = dict[str, Any]
# The field that grows from chunk to chunk, by the type of its block.
_GROWING = {"text": "text", "reasoning": "reasoning", "tool_call_chunk": "args", "server_tool_call_chunk": "args"}


@dataclass(slots=True)
class _Block:
    index: int
    fields: Data
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    shown_length: int = 0

    def grow(self, part: Data) -> Data | None:
        """Adds a chunk's part to the block, and returns the delta to send, if any."""
        kind = self.fields["type"]
        growing = _GROWING.get(kind)
        for name, value in part.items():
            if isinstance(value, list) and isinstance(self.fields.get(name), list):
                self.fields[name] = self.fields[name] + value
            elif isinstance(value, dict) and isinstance(self.fields.get(name), dict):
                self.fields[name] = self.fields[name] | value
            elif value and name not in (growing, "index"):
                self.fields[name] = value
        if not growing or not isinstance(piece := part.get(growing), str) or not piece:
            return None
        self.pieces.append(piece)
        self.length += len(piece)
        if growing != "args":
            return {"type": f"{kind}-delta", growing: piece}
        # The only delta for arguments that every client knows repeats them all, so it is sent ever more rarely.
        if self.length < self.shown_length * 1.1:
            return None
        self.shown_length = self.length
        return {"type": "block-delta", "fields": self.so_far()}

    def so_far(self) -> Data:
        growing = _GROWING.get(self.fields["type"])
        return self.fields | ({growing: "".join(self.pieces)} if growing else {})

    def finished(self) -> Data:
        block = self.so_far()
        if not block["type"].endswith("tool_call_chunk"):
            return block
        block = {"id": None, "name": None} | block
        try:
            arguments = orjson.loads(block["args"] or "{}")
        except orjson.JSONDecodeError:
            arguments = None
        if not isinstance(arguments, dict):
            return block | {"type": "invalid_tool_call", "error": "The arguments are not a JSON object."}
        return block | {"type": block["type"].removesuffix("_chunk"), "args": arguments}


class _Message:
    def __init__(self, message_id: str, node: str | None) -> None:
        self.id, self.done = message_id, False
        self.unsent: list[Data] = []
        self._blocks: dict[tuple[Any, str], _Block] = {}
        self._usage: Any = None
        self._emit("message-start", role="ai", metadata={"langgraph_node": node})

    def add(self, chunk: Data) -> None:
        for part in _blocks_of(chunk):
            kind = part["type"]
            # With no index, text continues the text so far, and anything else is whole.
            key = part.get("index", None if kind in _GROWING else f"whole {len(self._blocks)}"), kind
            if key[0] is None and _GROWING.get(kind) == "args":
                key = part.get("id"), kind
            is_new = key not in self._blocks
            block = self._blocks.setdefault(key, _Block(len(self._blocks), {"type": kind}))
            delta = block.grow(part)
            if is_new:
                empty = {_GROWING[kind]: ""} if kind in _GROWING else {}
                self._emit("content-block-start", index=block.index, content=block.fields | empty)
            if delta:
                self._emit("content-block-delta", index=block.index, delta=delta)
        if usage := chunk.get("usage_metadata"):
            self._usage = add_usage(self._usage, usage)
        if chunk.get("chunk_position") == "last":
            self.finish()

    def finish(self, error: str | None = None) -> None:
        if self.done:
            return
        self.done = True
        if error:
            self._emit("error", message=error)
            return
        for block in self._blocks.values():
            self._emit("content-block-finish", index=block.index, content=block.finished())
        self._emit("message-finish", **({"usage": self._usage} if self._usage else {}))

    def _emit(self, event: str, **fields: Any) -> None:
        self.unsent.append({"event": event, "id": self.id, **fields})


class NodeMessages:
    """The messages of one node. Clients assemble one at a time, so those that stream in parallel wait their turn."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        self._messages: dict[str, _Message] = {}
        self._ended: set[str] = set()

    def add(self, chunk: Data) -> list[Data]:
        message_id = chunk["id"]
        if message_id in self._ended:
            return []
        if message_id not in self._messages:
            self._messages[message_id] = _Message(message_id, self._node)
        if not self._messages[message_id].done:
            self._messages[message_id].add(chunk)
        return self._take()

    def close(self, error: str | None) -> list[Data]:
        for message in self._messages.values():
            message.finish(error)
        return self._take()

    def _take(self) -> list[Data]:
        taken: list[Data] = []
        while first := next(iter(self._messages.values()), None):
            taken += first.unsent
            first.unsent = []
            if not first.done:
                break
            self._ended.add(self._messages.pop(first.id).id)
        return taken


def _blocks_of(chunk: Data) -> list[Data]:
    content = chunk["content"]
    if isinstance(content, str) and not chunk.get("tool_call_chunks") and not chunk.get("additional_kwargs"):
        return [{"type": "text", "text": content}] if content else []
    try:  # LangChain knows each provider's own format
        message = AIMessageChunk.model_validate(chunk | {"chunk_position": None})
        return [dict(block) for block in message.content_blocks]
    except ValidationError, KeyError, TypeError:
        return []  # the whole message still arrives with the state
