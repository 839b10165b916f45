"""Which nodes of a compiled graph lie behind a node."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from langgraph.channels import BaseChannel, LastValueAfterFinish, NamedBarrierValueAfterFinish
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.pregel._read import PregelNode
from langgraph.pregel._write import ChannelWrite, ChannelWriteEntry

Edges = Mapping[str, Collection[str]]


def nodes_behind(
    names: Iterable[str],
    nodes: Mapping[str, PregelNode],
    channels: Mapping[str, BaseChannel[object, object, object]],
    triggered_by: Mapping[str, Sequence[str]],
) -> set[str]:
    """All that declared edges lead to from these nodes, and the deferred nodes, which wait for every other.

    The walk ends at the head of a loop, since from there it would reach the branches beside the node too.
    """
    edges = {
        name: {target for channel in _channels_written(node) for target in triggered_by.get(channel, ())}
        for name, node in nodes.items()
    }
    behind = {
        target
        for channel, targets in triggered_by.items()
        if isinstance(channels.get(channel), LastValueAfterFinish | NamedBarrierValueAfterFinish)
        for target in targets
    }
    for name in names:
        on_every_path = {other for other in edges if other != name and _lies_on_every_path(other, name, edges)}
        behind |= _reachable(name, edges, on_every_path)
    return behind


def first_nodes(graph: Pregel[Any, Any, Any, Any]) -> set[str]:
    """START and the nodes that any new input leads straight to. A workflow of the functional API is its own start."""
    builder = getattr(graph, "builder", None)
    return {START, *(end for start, end in builder.edges if start == START)} if builder else set(graph.nodes)


def _channels_written(node: PregelNode) -> Iterable[str]:
    for writer in node.writers:
        if isinstance(writer, ChannelWrite):
            yield from (entry.channel for entry in writer.writes if isinstance(entry, ChannelWriteEntry))
        yield from (channel for channel, _, _ in ChannelWrite.get_static_writes(writer) or ())


def _lies_on_every_path(node: str, target: str, edges: Edges) -> bool:
    return target not in _reachable(START, edges, {node}) and target in _reachable(START, edges, ())


def _reachable(start: str, edges: Edges, dead_ends: Collection[str]) -> set[str]:
    found: set[str] = set()
    frontier = [start]
    while frontier:
        for target in edges.get(frontier.pop(), ()):
            if target not in found and target not in dead_ends:
                frontier.append(target)
            found.add(target)
    return found
