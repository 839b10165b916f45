"""Everything that a run or a state edit can write, as `commit_changes` in commit.sql reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NewType

import orjson

from threadgate.db.packing import Chunks, Rows

ThreadStatus = Literal["idle", "interrupted", "error"]
# An Authority as it is stored. Only `Authority.labels` in approvals/authority.py makes one.
AuthorityLabels = NewType("AuthorityLabels", dict[str, Any])


@dataclass
class PieceRow:
    digest: str
    data: bytes
    # Digests, as a PostgreSQL array.
    parts: str | None


@dataclass
class BlobRow:
    checkpoint_ns: str
    channel: str
    version: str
    type: str
    blob: bytes | None


@dataclass
class WriteRow:
    checkpoint_ns: str
    checkpoint_id: str
    task_id: str
    task_path: str
    idx: int
    channel: str
    type: str
    blob: bytes


@dataclass
class CheckpointRow:
    checkpoint_ns: str
    checkpoint_id: str
    parent_checkpoint_id: str | None
    checkpoint: orjson.Fragment
    metadata: orjson.Fragment


@dataclass
class EffectRow:
    effect_id: str
    tries: int
    in_doubt: bool
    type: str | None
    result: bytes | None


@dataclass
class EventRow:
    """Consecutive server-sent events, up to and including `last_id`."""

    last_id: int
    frames: Chunks
    # A large event's data, and where in `frames` it has been left out.
    reference: bytes | None = None
    reference_at: int | None = None


@dataclass
class UsageRow:
    tenant_id: str
    user_id: str
    graph_id: str
    runs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class GraphStamp:
    """The graph that writes to a thread, as this deploy has it: see state_migration/stamps.py."""

    graph_id: str
    stamp: str


@dataclass(frozen=True)
class KeyRow:
    """An Idempotency-Key, and what its request made."""

    tenant_id: str
    user_id: str
    key: str
    digest: str
    created_id: str


@dataclass(frozen=True, kw_only=True)
class AuditRow:
    """One entry for `record_audit`. Make it with `observability.audit.entry`."""

    tenant_id: str | None
    user_id: str | None
    session_id: str | None
    thread_id: str | None
    run_id: str | None
    request_id: str | None
    action: str
    detail: dict[str, Any]


@dataclass(frozen=True)
class Begin:
    """A run leaves the thread's pause and uses up its decisions."""

    # Close the approvals that this run does not decide, too.
    supersede: bool = False
    ticket_id: str | None = None
    # Unless the ticket can be spent, nothing of this happens.
    needs_ticket: bool = False
    authority: AuthorityLabels | None = None
    # Someone has approved doing the work again, so its child threads may be started again too.
    approved_retry: bool = False


@dataclass(frozen=True, slots=True)
class GateSource:
    """Where a gate was met. It is unknown for a pause that was adopted, or stored by 0.1."""

    # The namespaces of the tasks that wait at the gate, which a rejection drops.
    tasks: Sequence[str]
    by_middleware: bool = False
    in_subgraph: bool = False
    # A state edit has asked it again, so its requester is someone who may steer.
    by_edit: bool = False
    # Its node has asked again with another value, and did not get the answers to the interrupts with these ids.
    voids: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ApprovalRow:
    kind: str
    node: str
    interrupt_id: str
    value: bytes
    response_schema: bytes
    source: GateSource | None
    approvals_required: int
    lifetime: float | None
    webhook: str | None


@dataclass(frozen=True)
class PauseRow:
    graph_id: str
    assistant_id: str
    user_id: str
    checkpoint_id: str
    request: bytes
    pins_config: bool
    ticket_id: str | None
    # After a state edit: the node of each gate that the edit replaced, by interrupt id.
    edit: dict[str, str] | None
    approvals: list[ApprovalRow]


@dataclass(frozen=True)
class ThreadState:
    """Where a run or an edit leaves its thread."""

    status: ThreadStatus
    graph_id: str | None
    # JSON, or a reference to it.
    values: bytes | None
    interrupts: bytes | None = None
    error: dict[str, Any] | None = None
    pause: PauseRow | None = None
    # A new ticket for `pause`. The thread's earlier ones are void either way, unless the pause keeps one.
    new_ticket_id: str | None = None


@dataclass(frozen=True)
class VoteRow:
    """One person's decision. The approval is decided once `required` people have given this same answer."""

    interrupt_id: str
    approval_id: str | None
    user_id: str
    status: str
    answer: bytes
    comment: str | None
    required: int
    # Whether the record stays when its thread is deleted. The column is `kept`.
    outlives_thread: bool
    # The positions of the tool calls that `answer` refuses.
    refused_calls: Sequence[int]
    # Policy names no reviewers, so an earlier vote counts only while its voter has the thread.
    needs_grant: bool
    # What the record keeps of it: a Vote of approvals/models.py. None for the answer to a question.
    entry: bytes | None


@dataclass(frozen=True)
class Finish:
    status: str
    error: dict[str, Any] | None
    last_event_id: int
    # How long a stateless run's thread is kept.
    linger: float
    checkpoint_id: str | None = None
    # None if the run did not touch the thread, or the graph could not say where it stands.
    state: ThreadState | None = None
    marks_thread_failed: bool = False
    delete: bool = False
    # The keys of the state that the run's result leaves out.
    private_keys: list[str] | None = None
    # The run has deleted checkpoints, whose pieces must go too.
    erased: bool = False


@dataclass(frozen=True)
class Release:
    """The run goes back to the queue."""

    mid_node: bool = False
    waiting_for: list[str] | None = None


@dataclass
class Changes:
    """What one writer sends in one statement. It is applied in the order of these fields."""

    thread_id: str
    fence: int
    run_id: str | None
    # Counts the writer's commits, so that one which is sent twice adds its `audit` and `usage` once.
    serial: int
    # Approvals that the run opens, and decides with `votes`, without ending.
    ask: PauseRow | None = None
    votes: list[VoteRow] | None = None
    begin: Begin | None = None
    pieces: list[PieceRow] = field(default_factory=list)
    blobs: Rows = field(default_factory=Rows)
    writes: Rows = field(default_factory=Rows)
    # A task's interrupt, answers or error, which replace its earlier ones.
    task_states: Rows = field(default_factory=Rows)
    checkpoints: Rows = field(default_factory=Rows)
    stamp: GraphStamp | None = None
    effects: Rows = field(default_factory=Rows)
    roll_back: bool = False
    erase: bool = False
    events: list[EventRow] = field(default_factory=list)
    audit: list[AuditRow] = field(default_factory=list)
    key: KeyRow | None = None
    usage: UsageRow | None = None
    # At most one of these three, which each end the writer's fence.
    state: ThreadState | None = None
    release: Release | None = None
    finish: Finish | None = None
