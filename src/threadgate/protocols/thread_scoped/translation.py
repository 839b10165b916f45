"""One run's stored events, retold as events of the thread-scoped protocol.

The result depends on the stored events alone, so every replica and every replay gives an event the same numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from threadgate.protocols.thread_scoped.messages import Data, Lane
from threadgate.runs.timeline import Turn
from threadgate.streams.frames import IDS_PER_ATTEMPT, Event, parse
from threadgate.worker.streaming import INTERRUPT

Namespace = tuple[str, ...]
_SEQ_PER_ATTEMPT = 100_000
_CUT_SHORT = "The run stopped before this was finished."


@dataclass(slots=True)
class Told:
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
    """`seq` counts up from the run's place. No run has an event per microsecond, so it stays below the next run's."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._count = 0
        self._lanes: dict[Namespace, dict[str | None, Lane]] = {}
        self._subgraphs: dict[Namespace, None] = {}  # those that have not ended, in the order of their start
        self._tools: dict[str, Namespace] = {}
        self._requested: set[str] = set()
        self._paused = False

    def begin(self) -> Iterator[Told]:
        return self._numbered(iter([self._lifecycle((), "running")]), "begin")

    def go_on(self, frames: bytes) -> Iterator[Told]:
        for event in parse(frames):
            # A client may have seen events that a broken attempt never stored. Their numbers are not used again.
            self._count = max(self._count, (event.id or 0) // IDS_PER_ATTEMPT * _SEQ_PER_ATTEMPT)
            yield from self._numbered(self._translate(event), str(event.id))

    def end(self, outcome: Turn) -> Iterator[Told]:
        return self._numbered(self._ending(outcome), "end")

    def _numbered(self, events: Iterator[Told], source: str) -> Iterator[Told]:
        for number, told in enumerate(events):
            told.seq, told.event_id = self._turn.place + self._count, f"{self._turn.run_id}:{source}:{number}"
            self._count += 1
            yield told

    def _translate(self, event: Event) -> Iterator[Told]:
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
                    yield Told("values", namespace, state)
            case "values":
                yield from self._close_step(namespace, "completed")
                yield Told("values", namespace, event.encoded)
            case "updates" if isinstance(updates := event.data, dict):
                for node, values in updates.items():
                    if node != "__metadata__":
                        yield Told("updates", namespace, {"node": node, "values": values})
            case "messages":
                yield from self._message(namespace, *event.data)
            case "tools":
                yield self._tool(namespace, event.data)
            case "custom":
                yield _custom(namespace, event.data)
            case "tasks":
                yield Told("tasks", namespace, event.encoded)

    def _message(self, namespace: Namespace, message: Data, metadata: Data) -> Iterator[Told]:
        # A whole message comes with the state, which clients take with all its fields.
        if message.get("type") == "AIMessageChunk":
            node = metadata.get("langgraph_node")
            lane = self._lanes.setdefault(namespace, {}).setdefault(node, Lane(node))
            yield from (Told("messages", namespace, data, node) for data in lane.add(message))

    def _tool(self, namespace: Namespace, data: Data) -> Told:
        if data.get("event") == "tool-started":
            self._tools[data["tool_call_id"]] = namespace
        elif data.get("event") in ("tool-finished", "tool-error"):
            self._tools.pop(data["tool_call_id"], None)
        return Told("tools", namespace, data)

    def _pause(self, namespace: Namespace, interrupts: list[Data]) -> Iterator[Told]:
        """A subgraph's interrupt is stored first under its namespace, and then again under each parent's."""
        self._paused = True
        for interrupt in interrupts:
            if interrupt["id"] not in self._requested:
                self._requested.add(interrupt["id"])
                # The Python SDK reads `value`.
                asked = {"interrupt_id": interrupt["id"], "payload": interrupt["value"], "value": interrupt["value"]}
                yield Told("input", namespace, asked)

    def _close_step(self, parent: Namespace, how: str) -> Iterator[Told]:
        """Whatever the graph at `parent` had started is over."""
        for namespace in [one for one in self._lanes if one[: len(parent)] == parent]:
            for node, lane in self._lanes.pop(namespace).items():
                for data in lane.close(None if how == "completed" else _CUT_SHORT):
                    yield Told("messages", namespace, data, node)
        for namespace in [one for one in reversed(self._subgraphs) if one[: len(parent)] == parent and one != parent]:
            del self._subgraphs[namespace]
            yield self._lifecycle(namespace, how)

    def _ending(self, outcome: Turn) -> Iterator[Told]:
        how = "failed" if outcome.error else "interrupted"
        if outcome.status == "success":
            how = "interrupted" if self._paused or outcome.asked else "completed"
        else:
            for call_id, namespace in self._tools.items():
                yield Told("tools", namespace, {"event": "tool-error", "tool_call_id": call_id, "message": _CUT_SHORT})
        yield from self._close_step((), how)
        last = self._lifecycle((), how)
        if outcome.error:
            last.data |= {"error": outcome.error["message"], "code": outcome.error["code"]}
        yield last

    def _lifecycle(self, namespace: Namespace, event: str) -> Told:
        if not namespace:
            return Told(
                "lifecycle", (), {"event": event, "graph_name": self._turn.graph_id, "run_id": self._turn.run_id}
            )
        return Told("lifecycle", namespace, {"event": event, "graph_name": namespace[-1].partition(":")[0]})


def _with_interrupts(event: Event) -> Data | None:
    """A state can be large, so it is decoded only if it may hold any."""
    data = event.data if INTERRUPT.encode() in event.json else None
    return data if isinstance(data, dict) and INTERRUPT in data else None


def _custom(namespace: Namespace, written: Any) -> Told:
    if isinstance(written, dict) and written.keys() == {"name", "payload"} and isinstance(written["name"], str):
        return Told(f"custom:{written['name']}", namespace, written)
    return Told("custom", namespace, {"payload": written})
