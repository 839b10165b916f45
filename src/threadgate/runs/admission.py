"""Accepting a run: its row is committed before the client hears of it."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from threadgate.db.batch import Batcher, in_order
from threadgate.db.changes import AuditRow, GraphStamp, KeyRow, VoteRow
from threadgate.db.packing import Packed, as_parameters, pack
from threadgate.db.pool import ConnectionLost, Database, Row
from threadgate.db.writer import FenceLost
from threadgate.errors import (
    ApprovalClosed,
    GatewayError,
    IdempotencyConflict,
    QueueFull,
    ThreadBusy,
    ThreadNotFound,
    Unavailable,
)
from threadgate.logs import current_ids
from threadgate.project.policy import Quota
from threadgate.streams.feed import Feed
from threadgate.threads.access import ThreadAccess
from threadgate.worker.quotas import quota_error
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.worker import Worker

# How long a request waits to learn whether its run was accepted, when the connection broke before the answer.
_DOUBT_SECONDS = 60


@dataclass(frozen=True)
class CronFiring:
    """One firing of a cron. The statement that accepts its run also moves the cron on, so that it happens once."""

    cron_id: str
    due: datetime
    following: datetime | None


@dataclass(frozen=True)
class Admission:
    """A run's row and all that goes with it, as `admit_run` in admission.sql reads it."""

    run_id: str
    thread_id: str
    tenant_id: str
    owner_id: str
    user_id: str
    on_behalf_of: str | None
    stamp: GraphStamp
    state_version: int
    assistant_id: str
    metadata: dict[str, Any]
    format: int
    kwargs: bytes
    private: bytes
    strategy: str
    webhook: str | None
    delay: float
    create: Literal["temporary", "lasting"] | None
    # How many runs may wait, and the quotas that apply.
    thread_queue: int
    tenant_queue: int
    limits: dict[Quota, int] | None
    votes: list[VoteRow]
    audit: list[AuditRow]
    key: KeyRow | None
    cron: CronFiring | None
    # The run's id may be in use by this same run, which is then the answer.
    may_exist: bool
    # For a run that a parent starts: the fence that the parent's thread must still have.
    parent_fence: int | None
    # The worker that has room to start it at once.
    worker_id: str | None = None
    # For the thread, if the run creates it.
    thread_metadata: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class CheckedRun:
    """A run that has passed every check but those that only its row's statement can make."""

    access: ThreadAccess
    spec: RunSpec
    admission: Admission
    # Then it must not start in this process.
    is_for_later_deploy: bool


@dataclass(frozen=True, slots=True)
class Accepted:
    """A run whose row is committed, with the caller's access to its thread."""

    access: ThreadAccess
    run_id: str
    # For /runs, which answers with it; None if this is an earlier request's run.
    run: Row | None = None
    feed: Feed | None = None


class RunAdmitter:
    """Commits the rows of checked runs, in batches, and hands those that can start at once to the worker."""

    def __init__(self, db: Database, worker: Worker) -> None:
        self._db, self._worker = db, worker
        self._batcher: Batcher[Packed, Row | None] = Batcher(self._admit_many)

    async def admit(self, run: CheckedRun) -> Accepted:
        """Store the run, and start it in this process if there is room and its thread is free."""
        spec = run.spec
        must_queue = run.admission.delay or run.is_for_later_deploy
        lease = None if must_queue else self._worker.reserve(spec.run_id, spec.caller)
        admission = dataclasses.replace(run.admission, worker_id=lease.worker_id) if lease else run.admission
        try:
            row = await _despite_doubt([admission], lambda items: self._batcher.write(items[0], len(items[0].payload)))
        finally:
            self._worker.unreserve(spec.run_id)
        assert row is not None
        result = _unless_refused(row["result"], admission)
        current_ids().run_id = spec.run_id
        self._worker.note_awaited(spec.thread_id)
        if lease and result.get("fence"):
            attempt = Attempt(result["fence"], result["thread_status"], result["thread_stamp"], result["revision"])
            return _accepted(run.access, admission, result, self._worker.launch(spec, attempt, lease))
        self._worker.wake()
        return _accepted(run.access, admission, result)

    async def admit_all(self, runs: list[tuple[ThreadAccess, Admission]]) -> list[Accepted]:
        """Store all of these runs or none, because a client repeats the whole batch after a 429."""
        query = "SELECT * FROM admit_all_runs(%(batch)s::jsonb, %(payload)b) ORDER BY number"
        admissions = [admission for _, admission in runs]
        rows = await _despite_doubt(admissions, lambda items: self._db.fetch(query, as_parameters(items)))
        results = [_unless_refused(row["result"], admissions[row["number"] - 1]) for row in rows]
        for admission in admissions:
            self._worker.note_awaited(admission.thread_id)
        self._worker.wake()
        return [_accepted(*run, result) for run, result in zip(runs, results, strict=True)]

    async def _admit_many(self, batch: Sequence[Packed]) -> list[Row | None]:
        rows = await self._db.fetch("SELECT * FROM admit_runs(%(batch)s::jsonb, %(payload)b)", as_parameters(batch))
        return in_order(rows, len(batch))


def _accepted(access: ThreadAccess, admission: Admission, result: dict[str, Any], feed: Feed | None = None) -> Accepted:
    created_at = datetime.fromisoformat(result["created_at"])
    row = {
        "run_id": admission.run_id,
        "thread_id": admission.thread_id,
        "assistant_id": admission.assistant_id,
        "status": "pending",
        "metadata": admission.metadata,
        "kwargs": admission.kwargs,
        "strategy": admission.strategy,
        "error": None,
        "created_at": created_at,
        "updated_at": created_at,
    }
    return Accepted(access, admission.run_id, row, feed)


def _unless_refused(result: dict[str, Any], admission: Admission) -> dict[str, Any]:
    if "refused" in result:
        raise _refusal(result, admission)
    return result


def _refusal(result: dict[str, Any], admission: Admission) -> GatewayError | FenceLost:
    match result["refused"]:
        case "parent_fence":
            return FenceLost()
        case "no_thread":
            return ThreadNotFound()
        case "repeated":
            return IdempotencyConflict()
        case "approval_closed":
            several = any(vote.required > 1 for vote in admission.votes)
            return ApprovalClosed("You have approved this already, or it is no longer pending." if several else None)
        case "busy":
            return ThreadBusy()
        case "thread_queue":
            return QueueFull(f"This thread has {admission.thread_queue} waiting runs.", retry_after=2)
        case "tenant_queue":
            return QueueFull(f"Your tenant has {admission.tenant_queue} waiting runs.", retry_after=2)
        case _:
            return quota_error(result)


async def _despite_doubt[T](admissions: list[Admission], submit: Callable[[list[Packed]], Awaitable[T]]) -> T:
    """Call `submit`, and again after a lost connection until it is known whether the runs were accepted.

    A 503 makes clients send the request again, so it is not given while that is in doubt.
    """
    deadline = time.monotonic() + _DOUBT_SECONDS
    while True:
        try:
            return await submit([pack(admission) for admission in admissions])
        except Unavailable as error:
            if isinstance(error, ConnectionLost):
                admissions = [dataclasses.replace(admission, may_exist=True) for admission in admissions]
            if not admissions[0].may_exist or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)
