"""Turns LangGraph's stream into the events of the wire protocol."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.messages import BaseMessageChunk, message_chunk_to_message
from langchain_core.runnables import RunnableConfig

from threadgate.approvals.settling import Settlement
from threadgate.checkpoints.saver import FencedSaver
from threadgate.encoding import raw
from threadgate.errors import EventBacklog
from threadgate.langgraph_adapter.internals import CACHED_UPDATE, INTERRUPT
from threadgate.langgraph_adapter.model_events import model_calls
from threadgate.project.graphs import Graph
from threadgate.project.outputs import json_without_keys, private_keys
from threadgate.streams.feed import Feed
from threadgate.threads.state import checkpoint_json
from threadgate.worker.output_filter import OutputFilter
from threadgate.worker.private_config import PrivateConfig
from threadgate.worker.spec import RunArguments, RunSpec

# These come from a node that is still running, so no commit could make them final.
_TRANSIENT = {"messages", "custom", "tools", "events"}
_COMFORTABLE_BACKLOG_BYTES = 4 * 1024 * 1024
_PATIENCE_SECONDS = 1


@dataclass(frozen=True, slots=True)
class StreamEnd:
    """What the graph's stream had shown when it ended."""

    paused: bool = False
    # The door has stopped it, because going on would enter approved work.
    not_approved: bool = False
    saw_values: bool = False
    values: Any = None
    # The events in which subgraphs announced their interrupts. They are held back with the root graph's.
    nested_pauses: Sequence[tuple[str, Any]] = ()


def closing_events(
    kwargs: RunArguments, settlement: Settlement, end: StreamEnd, hidden_keys: Sequence[str]
) -> list[tuple[str, Any]]:
    """The last events of a run that has finished or paused."""
    by_task = settlement.interrupts()
    events = list(end.nested_pauses) if settlement.gates else []
    if settlement.gates and "updates" in kwargs.stream_mode:
        events += [("updates", {INTERRUPT: interrupts}) for interrupts in by_task.values() or [[]]]
    if "values" in kwargs.stream_mode and (by_task or not end.saw_values):
        values = settlement.result() if settlement.gates else settlement.values
        events.append(("values", raw(values and json_without_keys(values, hidden_keys))))
    return events


class Publisher:
    def __init__(self, feed: Feed, saver: FencedSaver, spec: RunSpec, max_backlog_bytes: int, repeats: bool) -> None:
        """With `repeats`, LangGraph begins with what has been published already, as it does after a takeover."""
        self._feed, self._saver, self._kwargs, self._private = feed, saver, spec.kwargs, PrivateConfig(spec.request)
        self._max_backlog_bytes, self._repeats = max_backlog_bytes, repeats
        self._modes, self._thread_scoped = set(spec.kwargs.stream_mode), spec.thread_scoped
        self._output: OutputFilter | None = None
        self._values: Any = None
        self._saw_values = self._paused = False
        self._partial: dict[str | None, Any] = {}
        self._nested_pauses: list[tuple[str, Any]] = []
        self._eased_at = self._patient_until = float("-inf")

    async def stream(self, graph: Graph, run_input: Any, config: RunnableConfig, **options: Any) -> StreamEnd:
        """Run the graph, and publish what it streams."""
        modes = {"values", "updates", *("messages" if mode == "messages-tuple" else mode for mode in self._modes)}
        options |= {"stream_mode": list(modes - {"events"}), "subgraphs": self._kwargs.subgraphs}
        as_events = "events" in modes
        if self._thread_scoped:
            model_calls.set({})
        elif self._modes and (hidden := private_keys(graph)):
            self._output = OutputFilter(graph, hidden, run_input)
        if as_events:
            parts = cast(AsyncGenerator[Any], graph.astream_events(run_input, config, version="v2", **options))
        else:
            parts = cast(AsyncGenerator[Any], graph.astream(run_input, config, **options))
        async with aclosing(parts):
            async for part in parts:
                if not as_events:
                    self._publish(part)
                elif part["event"] == "on_chain_stream" and not part["parent_ids"]:
                    self._publish(part["data"]["chunk"])
                else:
                    self._feed.add("events", self._private.removed_from_event(part))
                if self._feed.backlog_bytes > _COMFORTABLE_BACKLOG_BYTES:
                    await self._ease_backlog()
        return StreamEnd(self._paused, False, self._saw_values, self._values, self._nested_pauses)

    async def _ease_backlog(self) -> None:
        """Waiting rides out a burst. It cannot slow a node down, whose events then pile up unseen in LangGraph."""
        now = asyncio.get_running_loop().time
        if now() - self._eased_at > _PATIENCE_SECONDS:
            self._patient_until = now() + _PATIENCE_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._patient_until):
                await self._saver.writer.commit()
        self._eased_at = now()
        if self._feed.backlog_bytes > self._max_backlog_bytes:
            raise EventBacklog

    def _publish(self, part: Sequence[Any]) -> None:
        namespace, mode, data = part[0] if self._kwargs.subgraphs else (), part[-2], part[-1]
        event = "|".join((mode, *namespace)) if namespace else mode
        if mode == "messages":
            self._publish_message(event, data[0], self._private.removed_from(data[1]))
            return
        if mode in ("values", "updates"):
            if isinstance(data, dict) and INTERRUPT in data:
                self._paused = self._paused or not namespace
                if namespace and mode in self._modes:
                    self._nested_pauses.append((event, data))
                return
            repeated = mode == "values" or (isinstance(data, dict) and CACHED_UPDATE in data)
            if mode == "values" and not namespace:
                repeated = not self._saw_values
                self._values, self._saw_values = data, True
            if self._output and not namespace:
                data = self._output.values(data) if mode == "values" else self._output.updates(data)
                if data is None:
                    return
            if self._repeats and repeated and not (mode == "values" and namespace and self._saver.has_results):
                return
        elif mode == "tasks":
            data = self._private.removed_from_event(data)
        elif mode == "debug" and data["type"] == "task":
            data = data | {"payload": self._private.removed_from_event(data["payload"])}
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
    """Remove what LangGraph puts in an event that clients must not see: the run's config, and a tool's error text."""
    if mode == "checkpoints":
        addresses = {
            key: data[key] and {"configurable": checkpoint_json(data[key])} for key in ("config", "parent_config")
        }
        return data | addresses
    if mode == "debug" and data["type"] == "checkpoint":
        payload = data["payload"]
        addresses = {f"{kind}checkpoint": checkpoint_json(payload[f"{kind}config"]) for kind in ("", "parent_")}
        return data | {"payload": _without_internals("checkpoints", payload) | addresses}
    if mode == "tools" and data.get("event") == "tool-error":
        return data | {"message": "The tool failed."}
    return data
