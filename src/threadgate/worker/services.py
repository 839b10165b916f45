"""What executing a run needs from the rest of the process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.types import ASGIApp

from threadgate.approvals.records import Approvals
from threadgate.auth.blocks import BlockList
from threadgate.checkpoints.hot_threads import HotThreads
from threadgate.checkpoints.reader import Checkpoints
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.fence import fetch_fenced
from threadgate.db.writer import Committer, ThreadWriter
from threadgate.graph.host import Host
from threadgate.project.graphs import Graph, Graphs
from threadgate.project.policy import Policy
from threadgate.settings import Settings
from threadgate.state_migration.guard import DriftGuard
from threadgate.threads.access import AccessControl
from threadgate.threads.state import config_at
from threadgate.worker.handle import ChildWaits, RunHandle
from threadgate.worker.planner import Planner
from threadgate.worker.spec import RunSpec
from threadgate.worker.turnstile import Turnstile


@dataclass(frozen=True, slots=True)
class RunServices:
    """The objects that all of a replica's runs share."""

    settings: Settings
    policy: Policy
    graphs: Graphs
    checkpoints: Checkpoints
    hot_threads: HotThreads
    committer: Committer
    access: AccessControl
    blocks: BlockList
    approvals: Approvals
    planner: Planner
    drift: DriftGuard
    host_for: Callable[[RunHandle, ChildWaits], Host]
    # The whole application, for the requests that graphs make in process.
    app: ASGIApp
    turnstile: Turnstile = field(default_factory=Turnstile)

    async def cancel_children(self, writer: ThreadWriter) -> None:
        """Stop the child threads of work that is being given up, and close their approvals."""
        await fetch_fenced(self.checkpoints.db, writer, "SELECT cancel_children(%(thread_id)s, %(fence)s)")

    @asynccontextmanager
    async def open_last_writer(
        self, spec: RunSpec, saver: FencedSaver, own: Graph | None = None
    ) -> AsyncIterator[Graph]:
        """The graph that wrote the thread's newest checkpoint, which alone knows all its tasks. `own` is the run's."""
        saved = await saver.aget_tuple(config_at(spec.thread_id))
        graph_id = str(saved.metadata.get("graph_id")) if saved else spec.graph_id
        graph_id = graph_id if graph_id in self.graphs else spec.graph_id
        if own is not None and graph_id == spec.graph_id:
            yield own
        else:
            async with self.graphs.open(graph_id, spec.invocation(), "threads.read", saver) as graph:
                yield graph
