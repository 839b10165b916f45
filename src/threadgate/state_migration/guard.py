"""Keeps a deploy from losing a thread's state in silence: the thread is migrated, or its run is refused."""

from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.pregel import Pregel

from threadgate.checkpoints.fidelity import FaithfulLoader
from threadgate.checkpoints.reader import Checkpoints, ThreadReader
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import GraphStamp
from threadgate.db.writer import ThreadWriter
from threadgate.encoding import dumps
from threadgate.errors import SchemaDrift
from threadgate.langgraph_adapter.internals import NULL_TASK_ID, recast_checkpoint_ns
from threadgate.langgraph_adapter.pending_work import due_nodes, state_keys
from threadgate.logs import log
from threadgate.project.graphs import Graph, Graphs
from threadgate.project.manifest import Manifest
from threadgate.project.policy import Policy
from threadgate.state_migration.differences import changed_types, differences
from threadgate.state_migration.field_types import FieldTypes, types_of
from threadgate.state_migration.foreign_state import require_own_state
from threadgate.state_migration.migrations import Migrations
from threadgate.state_migration.stamps import stamps_of
from threadgate.state_migration.waiting_input import outdated_sends, with_renamed_input
from threadgate.threads.state import DEPLOY, config_at


class DriftGuard:
    def __init__(
        self, checkpoints: Checkpoints, graphs: Graphs, policy: Policy, manifest: Manifest, reviewed: Collection[str]
    ) -> None:
        """`reviewed` names the graphs whose approvals other people decide."""
        self._checkpoints, self._graphs, self._reviewed = checkpoints, graphs, reviewed
        self.migrations = {name: Migrations(name, policy.graph(name), manifest) for name in graphs.ids}
        self.versions = {name: migrations.version for name, migrations in self.migrations.items()}
        self.stamps = stamps_of(graphs, policy, manifest)
        self._recorded: set[str] = set()
        # A factory's are those of the graph that it built last.
        self._keys = {name: state_keys(graph) if (graph := graphs.fixed(name)) else set() for name in graphs.ids}

    async def record_types(self, graph_id: str, graph: Graph) -> None:
        """Call this before the graph writes, so that a later deploy can tell which types it has changed."""
        if not self._graphs.fixed(graph_id):
            self._keys[graph_id] = state_keys(graph)
        if graph_id not in self._recorded:
            await self._checkpoints.db.fetch(
                "INSERT INTO field_types VALUES (%(stamp)s, %(types)s::jsonb) ON CONFLICT DO NOTHING",
                {"stamp": self.stamps[graph_id], "types": dumps(types_of(graph)).decode()},
            )
            self._recorded.add(graph_id)

    def stamp(self, graph_id: str) -> GraphStamp:
        """Returns the stamp that a thread gets when this graph writes to it."""
        return GraphStamp(graph_id, self.stamps[graph_id])

    def labels(self, graph_id: str) -> dict[str, Any]:
        """Returns the metadata that names this graph, its deploy and its state_version in a checkpoint."""
        version = self.migrations[graph_id].version
        labels = {"graph_id": graph_id, DEPLOY: self.stamps[graph_id]}
        return labels | {"state_version": version} if version > 1 else labels

    def is_of_this_deploy(self, graph_id: str, metadata: Mapping[str, Any]) -> bool:
        """Tells whether the graph wrote the checkpoint that has this metadata with the code that it has now."""
        return metadata.get(DEPLOY) == self.stamps[graph_id]

    async def is_for_newer_replica(self, thread_id: str, graph_id: str) -> bool:
        """Tells whether a later deploy has migrated the thread, and has a replica running."""
        (row,) = await self._checkpoints.db.fetch(
            "SELECT stored > %(version)s AND is_version_served(%(graph_id)s, stored) AS newer"
            " FROM stored_state_version(%(thread_id)s, %(graph_id)s, NULL) AS stored",
            {"thread_id": thread_id, "graph_id": graph_id, "version": self.versions[graph_id]},
        )
        return bool(row["newer"])

    async def version_for(self, graph_id: str, keys: Collection[str]) -> int:
        """The state_version that a request needs. A key that this graph would drop may be a later deploy's."""
        own = self.versions[graph_id]
        if not self._unknown(graph_id, keys):
            return own
        (row,) = await self._checkpoints.db.fetch(
            "SELECT greatest(max((state_versions ->> %(graph_id)s)::integer), %(own)s) AS version FROM workers",
            {"graph_id": graph_id, "own": own},
        )
        return int(row["version"])

    async def require_known_keys(self, run_id: str, graph_id: str, keys: Collection[str]) -> None:
        """Refuses a run that was meant for a deploy which has been rolled back, if this graph would drop its input."""
        if (unknown := self._unknown(graph_id, keys)) and await self._checkpoints.db.fetch(
            "SELECT 1 FROM runs WHERE run_id = %(run_id)s AND state_version > %(own)s",
            {"run_id": run_id, "own": self.versions[graph_id]},
        ):
            raise SchemaDrift(f"This run is for a later deploy of {graph_id}. This one has no {min(unknown)[:80]}.")

    def _unknown(self, graph_id: str, keys: Collection[str]) -> set[str]:
        known = self._keys[graph_id]
        return set() if known is None else set(keys) - known

    async def check(
        self,
        thread_id: str,
        graph_id: str,
        graph: Graph,
        address: Mapping[str, Any] | None = None,
        *,
        resuming: bool = False,
        keeps_results: bool = False,
        writer: ThreadWriter | None = None,
    ) -> None:
        """Raises SchemaDrift if the graph would lose state, and NotAllowed if it would take another graph's word.

        With a `writer`, it stores what it migrates. `keeps_results` is for an edit that takes over what the nodes
        returned after an earlier checkpoint, where anything else starts from before them.
        """
        reader = ThreadReader(self._checkpoints, thread_id)
        reader.hides_adopted_config = False  # a migration stores the checkpoint again
        reader.serde = cast(SerializerProtocol, FaithfulLoader(self._checkpoints.serde))
        address = address or {}
        root_id = (
            address.get("checkpoint_map", {}).get("") if address.get("checkpoint_ns") else address.get("checkpoint_id")
        )
        stored = await reader.aget_tuple(config_at(thread_id, {"checkpoint_id": root_id}))
        if stored is None:
            return
        if stored.metadata.get("graph_id", graph_id) != graph_id:
            if graph_id in self._reviewed:
                await require_own_state(self._checkpoints.db, self._graphs, graph_id, graph, stored)
            await self._migrate_anothers(stored, graph_id, writer)
            return
        migrations = self.migrations[graph_id]
        saved, since = migrations.applied_to(stored), cast(Any, stored.metadata).get("state_version", 1)
        if saved is not stored:
            saved = with_renamed_input(saved, graph, migrations, since)
        is_fork = root_id and not (address.get("checkpoint_ns") or keeps_results)
        if is_fork and migrations.renamed and await self._has_successor(thread_id, stored.checkpoint["id"]):
            examined = saved._replace(pending_writes=[w for w in saved.pending_writes or () if w[0] == NULL_TASK_ID])
        else:
            examined = saved
        # Dropping a node abandons its work, which an approval must not seem to carry out.
        dropped = migrations.dropped - due_nodes(saved.checkpoint) if resuming else migrations.dropped
        former = await self._former_types(thread_id, graph_id)
        found = [
            one.text
            for one in (
                *differences(graph, examined, dropped),
                *changed_types(graph, examined, former.get("", {})),
                *outdated_sends(examined, graph, migrations, since),
            )
            if not (one.channel and await self._is_another_graphs(stored, one.channel, graph_id))
        ]
        async for name, subgraph, nested in _subgraph_checkpoints(reader, graph, saved):
            found += [one.text for one in differences(subgraph, nested, dropped)]
            found += [one.text for one in changed_types(subgraph, nested, former.get(name, {}))]
        if found:
            raise SchemaDrift(
                f"The graph {graph_id} has changed since this thread was written: {'; '.join(sorted(set(found))[:5])}."
                " Roll the deploy back, or register a migration."
            )
        if writer and saved is not stored:
            await self._store(writer, stored, saved)

    async def _has_successor(self, thread_id: str, checkpoint_id: str) -> bool:
        row = await self._checkpoints.db.fetch_one(
            """
            SELECT true FROM checkpoints WHERE thread_id = %(thread_id)s AND checkpoint_ns = ''
              AND checkpoint_id > %(id)s AND parent_checkpoint_id = %(id)s LIMIT 1
            """,
            {"thread_id": thread_id, "id": checkpoint_id},
        )
        return row is not None

    async def _former_types(self, thread_id: str, graph_id: str) -> FieldTypes:
        """The types of the earlier deploy that last wrote to the thread. Those of release 0.1 are not known."""
        row = await self._checkpoints.db.fetch_one(
            """
            SELECT types FROM threads JOIN field_types ON field_types.stamp = rtrim(threads.stamp, '?')
            WHERE thread_id = %(thread_id)s AND graph_id = %(graph_id)s AND field_types.stamp <> %(stamp)s
            """,
            {"thread_id": thread_id, "graph_id": graph_id, "stamp": self.stamps[graph_id]},
        )
        return row["types"] if row else {}

    async def _migrate_anothers(self, stored: CheckpointTuple, graph_id: str, writer: ThreadWriter | None) -> None:
        """Migrates this graph's fields in a checkpoint of another graph, which carried them along unchanged."""
        migrations = self.migrations[graph_id]
        (row,) = await self._checkpoints.db.fetch(
            "SELECT stored_state_version(%(thread_id)s, %(graph_id)s, %(id)s) AS version",
            {
                "thread_id": stored.config["configurable"]["thread_id"],
                "id": stored.checkpoint["id"],
                "graph_id": graph_id,
            },
        )
        if row["version"] in (None, migrations.version):
            return
        labels: Any = stored.metadata
        saved = migrations.applied_to(stored._replace(metadata=labels | {"state_version": row["version"]}))
        marks: Any = {
            "state_version": labels.get("state_version", 1),
            "migrated": labels.get("migrated", {}) | {graph_id: migrations.version},
        }
        if writer:
            await self._store(writer, stored, saved._replace(metadata=saved.metadata | marks))

    async def _store(self, writer: ThreadWriter, stored: CheckpointTuple, saved: CheckpointTuple) -> None:
        saver = FencedSaver(self._checkpoints, writer.outside_its_run(), {}, patient=True)
        before, after = stored.checkpoint["channel_versions"], saved.checkpoint["channel_versions"]
        changed = {name: version for name, version in after.items() if version != before.get(name)}
        await saver.aput(saved.parent_config or config_at(writer.thread_id), saved.checkpoint, saved.metadata, changed)
        await saver.writer.commit()
        log.info("state_migrated", state_version=saved.metadata.get("state_version"))

    async def _is_another_graphs(self, saved: CheckpointTuple, channel: str, graph_id: str) -> bool:
        """Tells whether another graph wrote this field. A thread keeps the fields of every graph that has run on it."""
        row = await self._checkpoints.db.fetch_one(
            """
            SELECT metadata ->> 'graph_id' AS graph_id FROM checkpoints
            WHERE thread_id = %(thread_id)s AND checkpoint_ns = ''
              AND checkpoint -> 'channel_versions' ->> %(channel)s = %(version)s
            ORDER BY checkpoint_id LIMIT 1
            """,
            {
                "thread_id": saved.config["configurable"]["thread_id"],
                "channel": channel,
                "version": str(saved.checkpoint["channel_versions"].get(channel)),
            },
        )
        return row is not None and row["graph_id"] not in (None, graph_id)


async def _subgraph_checkpoints(
    reader: ThreadReader, graph: Graph, root: CheckpointTuple
) -> AsyncIterator[tuple[str, Graph, CheckpointTuple]]:
    """Yields the newest checkpoint of each subgraph call under way, and of each subgraph with its own memory."""
    subgraphs = {name: part for name, part in graph.get_subgraphs(recurse=True) if isinstance(part, Pregel)}
    newest: dict[str, CheckpointTuple | None] = {}
    if subgraphs:
        async for saved in reader.alist(None, filter={"parents": {"": root.checkpoint["id"]}}):
            newest.setdefault(saved.config["configurable"]["checkpoint_ns"], saved)
    for name, part in subgraphs.items():
        if part.checkpointer is True:
            newest[name] = await reader.aget_tuple(config_at(reader.thread_id, {"checkpoint_ns": name}))
    for namespace, found in newest.items():
        if found and (name := recast_checkpoint_ns(namespace)) in subgraphs:
            yield name, subgraphs[name], found
