"""How one thread's rows refer to each other, and which of them its current state is made of."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import orjson

from threadgate.checkpoints.deltas import PREFIX, BlobKey, Key, WriteKey, base_of

# Smaller writes are left as they are. A large one is mostly a whole state, which a subgraph or a Send passes on.
MIN_WRITE_BYTES = 2048

# The sizes come from the rows' headers: no value is read. Negative indexes are marks, which a later run may replace.
LAYOUT_SQL = f"""json_build_array(
    (SELECT json_agg(json_build_array(
        checkpoint_ns, checkpoint_id, parent_checkpoint_id, run_id, checkpoint -> 'v', checkpoint -> 'channel_versions',
        ARRAY(SELECT key FROM jsonb_each(checkpoint -> 'channel_values') WHERE value <> 'null'),
        ARRAY(SELECT jsonb_object_keys(metadata -> 'counters_since_delta_snapshot')), metadata -> 'parents' ->> ''
     )) FROM checkpoints WHERE thread_id = %(thread)s),
    (SELECT json_agg(json_build_array(
        json_build_array(checkpoint_ns, channel, version), channel, type, coalesce(octet_length(blob), 0), run_id
     )) FROM checkpoint_blobs WHERE thread_id = %(thread)s AND type <> 'empty'),
    (SELECT json_agg(json_build_array(
        json_build_array(checkpoint_ns, checkpoint_id, task_id, idx), channel, type, octet_length(blob), run_id
     )) FROM checkpoint_writes WHERE thread_id = %(thread)s AND idx >= 0
        AND (octet_length(blob) >= {MIN_WRITE_BYTES} OR starts_with(type, '{PREFIX}'))),
    (SELECT json_agg(run_id) FROM runs WHERE thread_id = %(thread)s AND (status = 'pending' OR status = 'running'))
)::text"""


class Checkpoint(NamedTuple):
    namespace: str
    id: str
    parent_id: str | None
    run_id: str | None
    format: int
    versions: dict[str, str | int]
    inline: list[str]
    delta_channels: list[str]
    # In a subgraph, the root graph's checkpoint that it was called from.
    called_from: str | None

    def blob_key(self, channel: str) -> BlobKey:
        return self.namespace, channel, str(self.versions.get(channel))

    def blob_keys(self) -> Iterator[BlobKey]:
        return map(self.blob_key, self.versions)

    @property
    def reads_parents_sends(self) -> bool:
        return self.format < 4


class Stored(NamedTuple):
    channel: str
    base: BlobKey | None
    size: int
    # Written by a run that has not ended, and so may yet be rolled back.
    provisional: bool


class Layout:
    def __init__(self, document: str) -> None:
        """`document` is the value of LAYOUT_SQL."""
        checkpoints, blobs, writes, open_runs = (part or [] for part in orjson.loads(document))
        self._open_runs = set(open_runs)
        self.blobs: dict[BlobKey, Stored]
        self.writes: dict[WriteKey, Stored]
        self.blobs, self.writes = (
            {
                tuple(key): Stored(channel, base_of(kind), size, run_id in self._open_runs)
                for key, channel, kind, size, run_id in rows
            }
            for rows in (blobs, writes)
        )
        # Each namespace's checkpoints by id, oldest first.
        self.namespaces: dict[str, dict[str, Checkpoint]] = defaultdict(dict)
        for checkpoint in sorted(map(Checkpoint._make, checkpoints), key=lambda one: one.id):
            self.namespaces[checkpoint.namespace][checkpoint.id] = checkpoint

    def stored(self) -> Iterator[tuple[Key, Stored]]:
        yield from self.blobs.items()
        yield from self.writes.items()

    def parent_of(self, checkpoint: Checkpoint) -> Checkpoint | None:
        return self.namespaces[checkpoint.namespace].get(checkpoint.parent_id or "")

    def heads(self, without_runs: Collection[str] = ()) -> list[Checkpoint]:
        """The newest checkpoint of the graph, of each subgraph call under way, and of each subgraph with a memory."""
        newest = {}
        for namespace, checkpoints in self.namespaces.items():
            if head := next((one for one in reversed(checkpoints.values()) if one.run_id not in without_runs), None):
                newest[namespace] = head
        root_id = newest[""].id if "" in newest else None
        # A call's namespace holds its task's id, after a colon.
        return [head for head in newest.values() if ":" not in head.namespace or head.called_from in (root_id, None)]

    def replayed_by(self, head: Checkpoint) -> Iterator[tuple[Checkpoint, str]]:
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

    def needed_by(self, heads: Iterable[Checkpoint]) -> list[Checkpoint]:
        needed = []
        for head in heads:
            needed += [head, *(ancestor for ancestor, _ in self.replayed_by(head))]
            if head.reads_parents_sends and (parent := self.parent_of(head)):
                needed.append(parent)
        return needed

    def current_keys(self) -> set[Key]:
        """What the stock saver reads for the thread's state, as it is and as a rollback would leave it."""
        keys: set[Key] = set()
        written: set[tuple[str, str, str | None]] = set()
        heads = self.heads() + self.heads(without_runs=self._open_runs)
        for head in {(one.namespace, one.id): one for one in heads}.values():
            keys.update(head.blob_keys())
            written.add((head.namespace, head.id, None))
            for ancestor, channel in self.replayed_by(head):
                keys.add(ancestor.blob_key(channel))
                written.add((ancestor.namespace, ancestor.id, channel))
        for key, write in self.writes.items():
            if (*key[:2], None) in written or (*key[:2], write.channel) in written:
                keys.add(key)
        return keys

    def _delta_channels(self, namespace: str) -> set[str]:
        """A checkpoint counts a DeltaChannel's updates, or has a snapshot of it: a blob behind an inline marker."""
        return {
            channel
            for one in self.namespaces[namespace].values()
            for channel in (*one.delta_channels, *(name for name in one.inline if one.blob_key(name) in self.blobs))
        }
