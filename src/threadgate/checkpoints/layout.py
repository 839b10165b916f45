"""How one thread's rows refer to each other, and which of them its current state is made of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import orjson

from threadgate.checkpoints.deltas import BlobKey
from threadgate.langgraph_adapter.callers import CALLER

LAYOUT_SQL = f"""SELECT json_build_array(
    (SELECT json_agg(json_build_array(
        checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint -> 'v', checkpoint -> 'channel_versions',
        ARRAY(SELECT key FROM jsonb_each(checkpoint -> 'channel_values') WHERE value <> 'null'),
        ARRAY(SELECT jsonb_object_keys(metadata -> 'counters_since_delta_snapshot')), metadata -> 'parents' ->> '',
        metadata ->> '{CALLER}'
     )) FROM checkpoints WHERE thread_id = %(thread)s),
    (SELECT json_agg(json_build_array(checkpoint_ns, channel, version))
     FROM checkpoint_blobs WHERE thread_id = %(thread)s AND type <> 'empty')
)::text AS layout"""


class Outline(NamedTuple):
    """A checkpoint without its values."""

    namespace: str
    id: str
    parent_id: str | None
    format: int
    versions: dict[str, str | int]
    inline: list[str]
    delta_channels: list[str]
    # In a subgraph, the root graph's checkpoint that it was called from.
    called_from: str | None
    # In a subgraph with a memory, the task that called it.
    caller: str | None

    def blob_key(self, channel: str) -> BlobKey:
        return self.namespace, channel, str(self.versions.get(channel))

    def blob_keys(self) -> Iterator[BlobKey]:
        return map(self.blob_key, self.versions)

    @property
    def reads_parents_sends(self) -> bool:
        return self.format < 4


class Layout:
    def __init__(self, document: str) -> None:
        """`document` is the value of LAYOUT_SQL."""
        checkpoints, blobs = (part or [] for part in orjson.loads(document))
        self.blobs: set[BlobKey] = set(map(tuple, blobs))
        # Each namespace's checkpoints by id, oldest first.
        self.namespaces: dict[str, dict[str, Outline]] = defaultdict(dict)
        for checkpoint in sorted(map(Outline._make, checkpoints), key=lambda one: one.id):
            self.namespaces[checkpoint.namespace][checkpoint.id] = checkpoint

    def parent_of(self, checkpoint: Outline) -> Outline | None:
        return self.namespaces[checkpoint.namespace].get(checkpoint.parent_id or "")

    def heads(self) -> list[Outline]:
        """The newest checkpoint of the graph, of each subgraph call under way, and of each subgraph with a memory."""
        newest = {namespace: next(reversed(checkpoints.values())) for namespace, checkpoints in self.namespaces.items()}
        root_id = newest[""].id if "" in newest else None
        # A call's namespace holds its task's id, after a colon.
        heads = [head for head in newest.values() if ":" not in head.namespace or head.called_from in (root_id, None)]
        calls = {
            (namespace, one.caller): one
            for namespace, checkpoints in self.namespaces.items()
            for one in checkpoints.values()
            if one.caller and one.called_from == root_id
        }
        return heads + [one for one in calls.values() if one is not newest[one.namespace]]

    def replayed_by(self, head: Outline) -> Iterator[tuple[Outline, str]]:
        """The ancestors that each DeltaChannel of `head` is rebuilt from, back to its last stored value."""
        for channel in self._delta_channels(head.namespace) & head.versions.keys():
            at, seen = head, {head.id}
            while channel not in at.inline and at.blob_key(channel) not in self.blobs:
                parent = self.parent_of(at)
                if parent is None or parent.id in seen:
                    break
                at = parent
                seen.add(at.id)
                yield at, channel

    def needed_by(self, heads: Iterable[Outline]) -> list[Outline]:
        needed = []
        for head in heads:
            needed += [head, *(ancestor for ancestor, _ in self.replayed_by(head))]
            if head.reads_parents_sends and (parent := self.parent_of(head)):
                needed.append(parent)
        return needed

    def _delta_channels(self, namespace: str) -> set[str]:
        """A checkpoint counts a DeltaChannel's updates, or has a snapshot of it: a blob behind an inline marker."""
        return {
            channel
            for one in self.namespaces[namespace].values()
            for channel in (*one.delta_channels, *(name for name in one.inline if one.blob_key(name) in self.blobs))
        }
