"""The channels in which LangGraph keeps what is still to run, and how to empty them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import PREVIOUS
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple, copy_checkpoint
from langgraph.constants import START

from threadgate.langgraph_adapter.internals import NULL_TASK_ID, ROOT_CHANNEL, TASKS

# A node's channel holds a value while the node is due, and a join's holds the branches that have arrived.
NODE_CHANNEL = "branch:to:"
JOIN_CHANNEL = "join:"
NextVersion = Callable[[Any, None], Any]


def is_trigger(channel: str) -> bool:
    return channel.startswith((NODE_CHANNEL, JOIN_CHANNEL))


def is_state_field(channel: str) -> bool:
    return not channel.startswith("__") and not is_trigger(channel)


def input_keys(graph: Any) -> set[str]:
    """The keys of the state that input can set."""
    builder = getattr(graph, "builder", None)
    return set(builder.schemas[builder.input_schema]) if builder else set()


def state_keys(graph: Any) -> set[str] | None:
    """The keys that input or an update can have without being dropped. None if the state is no mapping."""
    return set(graph.channels) if hasattr(graph, "builder") and ROOT_CHANNEL not in graph.channels else None


def keys_read_by(graph: Any, node: str) -> set[str]:
    """The keys of a node's input schema, which is the graph's state unless the node declares another."""
    builder = getattr(graph, "builder", None)
    if builder is None or node not in builder.nodes:
        return set()
    spec = builder.nodes[node]
    if hasattr(spec.runnable, "channels"):  # a subgraph gets a Send's argument as its input
        return input_keys(spec.runnable)
    return set(builder.schemas.get(spec.input_schema, ()))


def private_keys(graph: Any) -> set[str]:
    """The keys of the state that only the graph's own nodes, or steering, can set."""
    return set(filter(_holds_state, graph.channels)) - input_keys(graph)


def keys_held(checkpoint: Checkpoint, channels: Mapping[str, Any]) -> set[str]:
    """The keys of the state that have a value in this checkpoint. A DeltaChannel's may lie in earlier ones."""
    return {
        name
        for name in checkpoint["channel_versions"].keys() & filter(_holds_state, channels)
        if name in checkpoint["channel_values"] or isinstance(channels[name], DeltaChannel)
    }


def _holds_state(channel: str) -> bool:
    return is_state_field(channel) or channel in (ROOT_CHANNEL, PREVIOUS)


def due_nodes(checkpoint: Checkpoint) -> set[str]:
    """The nodes that edges have made due, deferred ones too. It needs no graph."""
    return {name.removeprefix(NODE_CHANNEL) for name in checkpoint["channel_values"] if name.startswith(NODE_CHANNEL)}


def has_pending_work(checkpoint: Checkpoint) -> bool:
    """Whether a node or a Send waits, whichever graph it belongs to."""
    values = checkpoint["channel_values"]
    return bool(START in values or values.get(TASKS) or due_nodes(checkpoint))


def arrivals_at_joins(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the branches that have arrived at each join. A join that none has reached is left out."""
    held = {name: one for name, one in checkpoint["channel_values"].items() if name.startswith(JOIN_CHANNEL)}
    # The join of a deferred node holds its branches and a flag.
    branches = {name: one[0] if isinstance(one, tuple | list) else one for name, one in held.items() if one}
    return {name: one for name, one in branches.items() if one}


def is_of_other_nodes(checkpoint: Checkpoint, nodes: Collection[str]) -> bool:
    """Whether the checkpoint waits for a node that is not among these, or knows only such nodes."""
    due = due_nodes(checkpoint) | {send.node for send in checkpoint["channel_values"].get(TASKS) or ()}
    known = due | {name for name in checkpoint["versions_seen"] if not name.startswith("__")}
    return not due.issubset(nodes) or (bool(known) and known.isdisjoint(nodes))


def without_pending_work(checkpoint: Checkpoint, next_version: NextVersion) -> Checkpoint:
    cleared = copy_checkpoint(checkpoint)
    for channel, version in checkpoint["channel_versions"].items():
        if is_trigger(channel) or channel in (START, TASKS):
            cleared["channel_values"].pop(channel, None)
            cleared["channel_versions"][channel] = next_version(version, None)  # the old one still has its blob
    return cleared


class _Forwarding(BaseCheckpointSaver[Any]):
    """Passes `update_state` through to a saver."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=saver.serde)
        self._saver = saver

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._saver.get_next_version(current, channel)

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        return await self._saver.aget_delta_channel_history(**options)

    def alist(self, config: RunnableConfig | None, **options: Any) -> Any:
        return self._saver.alist(config, **options)

    async def aput(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> Any:
        return await self._saver.aput(config, checkpoint, metadata, new_versions)

    async def aput_writes(self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = "") -> None:
        await self._saver.aput_writes(config, writes, task_id, task_path)


class ClearedBeforeUpdate(_Forwarding):
    """A saver for an update that starts afresh, as new input does."""

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self._saver.aget_tuple(config)
        return saved and saved._replace(checkpoint=without_pending_work(saved.checkpoint, self.get_next_version))


class ClearedAfterUpdate(_Forwarding):
    """A saver for `update_state(None, as_node=END)`, which by itself starts whatever follows a finished task.

    `last_writes` are applied with the update, and `labels` join its metadata. Without
    `keep_results`, what finished tasks returned is not.
    """

    def __init__(
        self,
        saver: BaseCheckpointSaver[Any],
        last_writes: Sequence[tuple[str, Any]],
        labels: dict[str, Any],
        *,
        keep_results: bool,
    ) -> None:
        super().__init__(saver)
        self._last_writes, self._labels, self._keep_results = last_writes, labels, keep_results

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self._saver.aget_tuple(config)
        if saved is None:
            return None
        writes = list(saved.pending_writes or ()) if self._keep_results else []
        return saved._replace(pending_writes=writes + [(NULL_TASK_ID, *write) for write in self._last_writes])

    async def aput(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> Any:
        cleared = without_pending_work(checkpoint, self.get_next_version)
        return await super().aput(config, cleared, metadata | self._labels, new_versions)
