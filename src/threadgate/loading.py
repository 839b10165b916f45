"""Loads a project's graphs and what stores their state. The server and several commands need this much."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from threadgate.approvals.quorum import needs_other_people
from threadgate.checkpoints import reader
from threadgate.checkpoints.serde import StrictSerializer
from threadgate.db.migrate import migrate
from threadgate.db.pool import Connection, Database
from threadgate.errors import StartupError
from threadgate.memory.store import Memory
from threadgate.project.graphs import Graph, Graphs, node_names
from threadgate.project.imports import import_target
from threadgate.project.invocation import Invocation, User
from threadgate.project.manifest import Manifest, load_manifest
from threadgate.project.policy import FILE_NAME, Policy, load_policy
from threadgate.project.stops import describe_stops
from threadgate.settings import DEFAULT_MAX_STEPS
from threadgate.state_migration.guard import DriftGuard


class LoadedProject:
    """The project's graphs, imported, with their checkpoints and memory. The database need not be open yet."""

    def __init__(self, db: Database, manifest: Manifest, policy: Policy, max_steps: int = DEFAULT_MAX_STEPS) -> None:
        self.policy = policy
        manifest.prepare_process()
        self.memory = open_memory(db, manifest, policy.memory.shared)
        allowed = map(tuple, manifest.checkpointer.serde.allowed_msgpack_modules)
        serde = StrictSerializer(manifest.source_folders(), allowed)
        self.graphs = graphs = Graphs(manifest, serde, self.memory, max_steps)
        self.checkpoints = reader.Checkpoints(db, serde)
        reviewed = {name for name, rules in policy.graphs.items() if needs_other_people(rules)}
        self.drift = DriftGuard(self.checkpoints, graphs, policy, manifest, reviewed)

    @classmethod
    def from_config(cls, db: Database, config: Path) -> LoadedProject:
        manifest = load_manifest(config)
        return cls(db, manifest, load_policy(manifest.folder, manifest.graphs))

    async def check_question_nodes(self) -> None:
        """Raises StartupError if the policy lists a node under `questions` that its graph lacks."""
        for graph_id, rules in self.policy.graphs.items():
            if not rules.questions:
                continue
            try:
                async with self._open_to_look_at(graph_id) as graph:
                    unknown = rules.questions - node_names(graph)
            except Exception as error:
                raise StartupError(f"{FILE_NAME} names nodes of {graph_id}, whose factory failed: {error!r}") from error
            if unknown:
                raise StartupError(f"{FILE_NAME}: the graph {graph_id} has no node named {min(unknown)}.")

    async def describe_stops(self) -> list[str]:
        """Sentences that say which permission each interrupt takes. It calls every factory."""
        sentences: list[str] = []
        for graph_id in self.graphs.ids:
            try:
                async with self._open_to_look_at(graph_id) as graph:
                    sentences += describe_stops(graph_id, graph, self.policy.graph(graph_id))
            except Exception as error:
                sentences.append(
                    f"{graph_id} could not be examined without a user ({type(error).__name__})."
                    " Its interrupts need thread:approve, unless policy lists their nodes under `questions`."
                )
        return sentences

    def _open_to_look_at(self, graph_id: str) -> AbstractAsyncContextManager[Graph]:
        nobody = Invocation(User("", "", [], [], "", is_authenticated=False), {"graph_id": graph_id})
        return self.graphs.open(graph_id, nobody, "assistants.read")


def open_memory(db: Database, manifest: Manifest, shared: frozenset[str] = frozenset()) -> Memory:
    index = manifest.store.index
    if index and not (index.get("dims") and isinstance(index.get("embed"), str)):
        raise StartupError("store.index in langgraph.json needs `dims` and `embed`.")
    if index and (".py:" in index["embed"] or index["embed"].startswith(".")):  # else "provider:model"
        index = index | {"embed": import_target(manifest, index["embed"], "store.index.embed")}
    return Memory(db, shared, index, manifest.store.ttl)


async def migrate_all(db: Database, memory: Memory) -> list[str]:
    """Applies our migrations and LangGraph's, and returns the names of ours that were new."""

    async def library_tables(conn: Connection) -> None:
        await reader.create_tables(conn)
        await memory.create_tables(conn)

    return await migrate(db, library_tables)
