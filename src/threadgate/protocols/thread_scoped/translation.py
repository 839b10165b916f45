"""One run's stored events, translated into events of the thread-scoped protocol.

The result depends on the stored events alone, so every replica and every replay gives an event the same numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from threadgate.langgraph_adapter.internals import CACHED_UPDATE, INTERRUPT
from threadgate.protocols.thread_scoped.messages import Data, NodeMessages
from threadgate.runs.timeline import TimelineRun
from threadgate.streams.frames import IDS_PER_ATTEMPT, StreamEvent, parse

Namespace = tuple[str, ...]
_SEQ_PER_ATTEMPT = 100_000
_CUT_SHORT = "The run stopped before this was finished."


@dataclass(slots=True)
class ProtocolEvent:
    """One event of the protocol, before a subscription filters it."""

    channel: str
    namespace: Namespace
    data: Any
    node: str | None = None
    seq: int = 0
    event_id: str = ""

    @property
    def method(self) -> str:
        return "input.requested" if self.channel == "input" else self.channel.partition(":")[0]


class Translation:
    """Translates one run's events.

    `seq` counts up from the run's `start_us`. No run has an event per microsecond, so it stays below the next run's.
    """

    def __init__(self, run: TimelineRun) -> None:
        self._run = run
        self._count = 0
        self._messages: dict[Namespace, dict[str | None, NodeMessages]] = {}
        self._subgraphs: dict[Namespace, None] = {}  # those that have not ended, in the order of their start
        self._tools: dict[str, Namespace] = {}
        self._requested: set[str] = set()
        self._paused = False

    def begin(self) -> Iterator[ProtocolEvent]:
        return self._numbered(iter([self._lifecycle((), "running")]), "begin")

    def translate(self, frames: bytes) -> Iterator[ProtocolEvent]:
        for event in parse(frames):
            # A client may have seen events that a broken attempt never stored. Their numbers are not used again.
            self._count = max(self._count, (event.id or 0) // IDS_PER_ATTEMPT * _SEQ_PER_ATTEMPT)
            yield from self._numbered(self._translate_one(event), str(event.id))

    def end(self, outcome: TimelineRun) -> Iterator[ProtocolEvent]:
        return self._numbered(self._ending(outcome), "end")

    def _numbered(self, events: Iterator[ProtocolEvent], source: str) -> Iterator[ProtocolEvent]:
        for number, event in enumerate(events):
            event.seq, event.event_id = self._run.start_us + self._count, f"{self._run.run_id}:{source}:{number}"
            self._count += 1
            yield event

    def _translate_one(self, event: StreamEvent) -> Iterator[ProtocolEvent]:
        mode, *parts = event.name.split("|")
        namespace = tuple(parts)
        for depth in range(1, len(namespace) + 1):
            if namespace[:depth] not in self._subgraphs and mode != "tools":
                self._subgraphs[namespace[:depth]] = None
                yield self._lifecycle(namespace[:depth], "started")
        match mode:
            case "metadata":  # a new attempt repeats the step that was in flight
                yield from self._close_step((), "interrupted")
            case "values" | "updates" if (state := _with_interrupts(event)) is not None:
                yield from self._pause(namespace, state.pop(INTERRUPT))
                if mode == "values":
                    yield ProtocolEvent("values", namespace, state)
            case "values":
                yield from self._close_step(namespace, "completed")
                yield ProtocolEvent("values", namespace, event.encoded)
            case "updates" if isinstance(updates := event.data, dict):
                for node, values in updates.items():
                    if node != CACHED_UPDATE:
                        yield ProtocolEvent("updates", namespace, {"node": node, "values": values})
            case "messages":
                yield from self._message(namespace, *event.data)
            case "tools":
                yield self._tool(namespace, event.data)
            case "custom":
                yield _custom(namespace, event.data)
            case "tasks":
                yield ProtocolEvent("tasks", namespace, event.encoded)

    def _message(self, namespace: Namespace, message: Data, metadata: Data) -> Iterator[ProtocolEvent]:
        # A whole message comes with the state, which clients take with all its fields.
        if message.get("type") == "AIMessageChunk":
            node = metadata.get("langgraph_node")
            messages = self._messages.setdefault(namespace, {}).setdefault(node, NodeMessages(node))
            yield from (ProtocolEvent("messages", namespace, data, node) for data in messages.add(message))

    def _tool(self, namespace: Namespace, data: Data) -> ProtocolEvent:
        if data.get("event") == "tool-started":
            self._tools[data["tool_call_id"]] = namespace
        elif data.get("event") in ("tool-finished", "tool-error"):
            self._tools.pop(data["tool_call_id"], None)
        return ProtocolEvent("tools", namespace, data)

    def _pause(self, namespace: Namespace, interrupts: list[Data]) -> Iterator[ProtocolEvent]:
        """Asks for input once for each interrupt, though a subgraph's is stored again under each parent."""
        self._paused = True
        for interrupt in interrupts:
            if interrupt["id"] not in self._requested:
                self._requested.add(interrupt["id"])
                # The Python SDK reads `value`.
                asked = {"interrupt_id": interrupt["id"], "payload": interrupt["value"], "value": interrupt["value"]}
                yield ProtocolEvent("input", namespace, asked)

    def _close_step(self, parent: Namespace, how: str) -> Iterator[ProtocolEvent]:
        """Ends the messages and subgraphs that the graph at `parent` had started."""
        for namespace in [one for one in self._messages if one[: len(parent)] == parent]:
            for node, messages in self._messages.pop(namespace).items():
                for data in messages.close(None if how == "completed" else _CUT_SHORT):
                    yield ProtocolEvent("messages", namespace, data, node)
        for namespace in [one for one in reversed(self._subgraphs) if one[: len(parent)] == parent and one != parent]:
            del self._subgraphs[namespace]
            yield self._lifecycle(namespace, how)

    def _ending(self, outcome: TimelineRun) -> Iterator[ProtocolEvent]:
        how = "failed" if outcome.error else "interrupted"
        if outcome.status == "success":
            how = "interrupted" if self._paused or outcome.asked else "completed"
        else:
            for call_id, namespace in self._tools.items():
                yield ProtocolEvent(
                    "tools", namespace, {"event": "tool-error", "tool_call_id": call_id, "message": _CUT_SHORT}
                )
        yield from self._close_step((), how)
        last = self._lifecycle((), how)
        if outcome.error:
            last.data |= {"error": outcome.error["message"], "code": outcome.error["code"]}
        yield last

    def _lifecycle(self, namespace: Namespace, event: str) -> ProtocolEvent:
        if not namespace:
            return ProtocolEvent(
                "lifecycle", (), {"event": event, "graph_name": self._run.graph_id, "run_id": self._run.run_id}
            )
        return ProtocolEvent("lifecycle", namespace, {"event": event, "graph_name": namespace[-1].partition(":")[0]})


def _with_interrupts(event: StreamEvent) -> Data | None:
    """Returns the event's state if it has interrupts. A state can be large, so the bytes are searched first."""
    data = event.data if INTERRUPT.encode() in event.json else None
    return data if isinstance(data, dict) and INTERRUPT in data else None


def _custom(namespace: Namespace, written: Any) -> ProtocolEvent:
    if isinstance(written, dict) and written.keys() == {"name", "payload"} and isinstance(written["name"], str):
        return ProtocolEvent(f"custom:{written['name']}", namespace, written)
    return ProtocolEvent("custom", namespace, {"payload": written})
