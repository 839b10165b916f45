"""What executing a run needs from the rest of the process."""

from collections.abc import Callable
from dataclasses import dataclass, field

from threadgate.approvals.records import Approvals
from threadgate.auth.blocks import BlockList
from threadgate.checkpoints.reader import Checkpoints
from threadgate.db.lease import Committer
from threadgate.drift.guard import DriftGuard
from threadgate.hosting import Host
from threadgate.policy import Policy
from threadgate.registry.graphs import Graphs
from threadgate.runs.handle import RunHandle
from threadgate.runs.planning import Planner
from threadgate.runs.turnstile import Turnstile
from threadgate.settings import Settings
from threadgate.threads.access import AccessControl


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
