"""Finds what a checkpoint holds that a changed graph would lose."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from langgraph.channels import LastValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Send

from threadgate.checkpoints.fidelity import holds_data, problems_in
from threadgate.langgraph_adapter.internals import DELTA_COUNTERS, TASKS
from threadgate.langgraph_adapter.pending_work import JOIN_CHANNEL, NODE_CHANNEL, is_state_field
from threadgate.project.graphs import Graph
from threadgate.state_migration.field_types import Shape, declared_in, fits


@dataclass(frozen=True, slots=True)
class Difference:
    text: str
    channel: str | None = None


def differences(graph: Graph, saved: CheckpointTuple, dropped: Collection[str]) -> Iterator[Difference]:
    metadata: dict[str, Any] = {**saved.metadata}
    held: list[tuple[str, Any]] = [
        *saved.checkpoint["channel_values"].items(),
        *((channel, value) for _, channel, value in saved.pending_writes or ()),
        # A DeltaChannel's value is not in its checkpoint.
        *(
            (channel, True)
            for channel in metadata.get(DELTA_COUNTERS, ())
            if channel in saved.checkpoint["channel_versions"]
        ),
    ]
    for channel, value in held:
        for node in _nodes_waiting(graph, channel, value):
            if node not in graph.nodes and node not in dropped:
                yield Difference(f"the node {node} is pending, and no longer exists", channel)
        if is_state_field(channel) and channel not in graph.channels:
            if holds_data(value) and channel not in dropped:
                yield Difference(f"the field {channel} holds data, and no longer exists", channel)
        else:
            yield from map(Difference, problems_in(value))


def changed_types(graph: Graph, saved: CheckpointTuple, former: dict[str, Shape]) -> Iterator[Difference]:
    """Yield the fields whose stored value fitted the `former` type and does not fit today's.

    Nothing validates a TypedDict, so a value that did not fit its `former` type either is not the deploy's doing.
    """
    today = declared_in(graph) if former else {}
    changed = {name for name in today.keys() & former.keys() if today[name] != former[name]}
    # What is written to a reducer need not have the type of its result.
    writes = [write[1:] for write in saved.pending_writes or () if isinstance(graph.channels.get(write[1]), LastValue)]
    for name, value in (*saved.checkpoint["channel_values"].items(), *writes):
        if name in changed and holds_data(value) and fits(value, former[name]) and not fits(value, today[name]):
            yield Difference(f"the field {name} holds data that its new type does not take", name)


def _nodes_waiting(graph: Graph, channel: str, value: Any) -> list[str]:
    if channel == TASKS:
        return [send.node for send in (value if isinstance(value, list) else [value]) if isinstance(send, Send)]
    if channel.startswith(NODE_CHANNEL):
        return [channel.removeprefix(NODE_CHANNEL)]
    if channel.startswith(JOIN_CHANNEL) and channel not in graph.channels and holds_data(value):
        sources, _, target = channel.removeprefix(JOIN_CHANNEL).rpartition(":")
        return [*sources.split("+"), target]
    return []
