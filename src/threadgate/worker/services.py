"""What executing a run needs from the rest of the process."""

from collections.abc import Callable
from dataclasses import dataclass, field

from threadgate.approvals.records import Approvals
from threadgate.auth.blocks import BlockList
from threadgate.checkpoints.reader import Checkpoints
from threadgate.db.writer import Committer
from threadgate.graph.host import Host
from threadgate.project.graphs import Graphs
from threadgate.project.policy import Policy
from threadgate.settings import Settings
from threadgate.state_migration.guard import DriftGuard
from threadgate.threads.access import AccessControl
from threadgate.worker.handle import RunHandle
from threadgate.worker.planning import Planner
from threadgate.worker.turnstile import Turnstile


@dataclass(frozen=True, slots=True)
class RunServices:
    settings: Settings
    policy: Policy
    graphs: Graphs
    checkpoints: Checkpoints
    committer: Committer
    access: AccessControl
    blocks: BlockList
    approvals: Approvals
    planner: Planner
    drift: DriftGuard
    host_for: Callable[[RunHandle], Host]
    turnstile: Turnstile = field(default_factory=Turnstile)
