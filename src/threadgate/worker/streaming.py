"""Turns LangGraph's stream into the events of the wire protocol."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, cast

from langchain_core.messages import BaseMessageChunk, message_chunk_to_message
from langchain_core.runnables import RunnableConfig

from threadgate.approvals.settling import Settlement
from threadgate.checkpoints.saver import FencedSaver
from threadgate.encoding import raw
from threadgate.project.graphs import Graph
from threadgate.streams.feed import Feed
from threadgate.threads.state import checkpoint_json
from threadgate.worker.spec import Kwargs

INTERRUPT = "__interrupt__"
# These come from a node that is still running, so no commit could make them final.
_TRANSIENT = {"messages", "custom", "tools", "events"}


class Publisher:
    def __init__(self, feed: Feed, saver: FencedSaver, kwargs: Kwargs) -> None:
        self.values: Any = None
        self.saw_values = False
        self.paused = False
        # After a takeover LangGraph begins by repeating what the last attempt has already published.
        self.continuing = False
        self._feed, self._saver, self._kwargs = feed, saver, kwargs
        self._modes = set(kwargs.stream_mode)
        self._partial: dict[str | None, Any] = {}
        self._nested_pauses: list[tuple[str, Any]] = []

    async def parts(self, graph: Graph, run_input: Any, config: RunnableConfig, **options: Any) -> AsyncGenerator[None]:
        """Run the graph, yielding after each part that has been published."""
        modes = {"values", "updates", *("messages" if mode == "messages-tuple" else mode for mode in self._modes)}
        options |= {"stream_mode": list(modes - {"events"}), "subgraphs": self._kwargs.subgraphs}
        if "events" not in modes:
            async with aclosing(cast(AsyncGenerator[Any], graph.astream(run_input, config, **options))) as parts:
                async for part in parts:
                    self._publish(part)
                    yield
            return
        events = cast(AsyncGenerator[Any], graph.astream_events(run_input, config, version="v2", **options))
        async with aclosing(events):
            async for event in events:
                if event["event"] == "on_chain_stream" and not event["parent_ids"]:
                    self._publish(event["data"]["chunk"])
                else:
                    self._feed.add("events", event)
                yield

    def publish_pause(self, settlement: Settlement) -> None:
        """Interrupts are announced with the commit that records them, so a client can answer at once."""
        for event, data in self._nested_pauses:
            self._feed.add(event, data, hold=True)
        by_task = settlement.interrupts()
        if "updates" in self._modes:
            for interrupts in by_task.values() or [[]]:
                self._feed.add("updates", {INTERRUPT: interrupts}, hold=True)
        if "values" in self._modes and (by_task or not self.saw_values):
            self._feed.add("values", raw(settlement.result()), hold=True)

    def _publish(self, part: Sequence[Any]) -> None:
        namespace, mode, data = part[0] if self._kwargs.subgraphs else (), part[-2], part[-1]
        event = "|".join((mode, *namespace)) if namespace else mode
        if mode == "messages":
            self._publish_message(event, *data)
            return
        if mode in ("values", "updates"):
            if isinstance(data, dict) and INTERRUPT in data:
                self.paused = self.paused or not namespace
                if namespace and mode in self._modes:
                    self._nested_pauses.append((event, data))
                return
            repeated = mode == "values" or (isinstance(data, dict) and "__metadata__" in data)
            if mode == "values" and not namespace:
                repeated = not self.saw_values
                self.values, self.saw_values = data, True
            if self.continuing and repeated and not (mode == "values" and namespace and self._saver.has_results):
                return
        if mode in self._modes:
            hold = mode not in _TRANSIENT and self._saver.has_results
            self._feed.add(event, _without_internals(mode, data), hold=hold)

    def _publish_message(self, event: str, message: Any, metadata: dict[str, Any]) -> None:
        is_chunk = isinstance(message, BaseMessageChunk)
        if "messages-tuple" in self._modes:
            self._feed.add(event, (message, metadata))
        if "messages" in self._modes:
            if message.id not in self._partial:
                self._feed.add("messages/metadata", {message.id: {"metadata": metadata}})
            earlier = self._partial.get(message.id)
            self._partial[message.id] = (earlier + message if earlier else message) if is_chunk else None
            if is_chunk:
                self._feed.add("messages/partial", [message_chunk_to_message(self._partial[message.id])])
            else:
                self._feed.add("messages/complete", [message])


def _without_internals(mode: str, data: Any) -> Any:
    """LangGraph puts the run's whole config in these, and the text of a tool's exception."""
    if mode == "checkpoints":
        places = {
            key: data[key] and {"configurable": checkpoint_json(data[key])} for key in ("config", "parent_config")
        }
        return data | places
    if mode == "debug" and data["type"] == "checkpoint":
        payload = data["payload"]
        places = {f"{kind}checkpoint": checkpoint_json(payload[f"{kind}config"]) for kind in ("", "parent_")}
        return data | {"payload": _without_internals("checkpoints", payload) | places}
    if mode == "tools" and data.get("event") == "tool-error":
        return data | {"message": "The tool failed."}
    return data
