"""Accepting a run: its row is committed before the client hears of it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from threadgate.approvals.decisions import DecisionRequest
from threadgate.approvals.records import Approval
from threadgate.assistants.records import Assistant
from threadgate.auth.caller import Permission
from threadgate.db.batch import Batcher, in_order
from threadgate.db.idempotency import IdempotencyKey
from threadgate.db.packing import Packed, pack
from threadgate.db.pool import ConnectionLost, Database, Row
from threadgate.encoding import dumps
from threadgate.errors import (
    ApprovalClosed,
    GatewayError,
    IdempotencyConflict,
    QueueFull,
    QuotaExceeded,
    ThreadBusy,
    ThreadNotFound,
    Unavailable,
)
from threadgate.fields import check_size
from threadgate.logs import current_ids
from threadgate.observability import audit
from threadgate.runs.models import RunRequest
from threadgate.streams.feed import Feed
from threadgate.threads.access import ThreadAccess
from threadgate.webhooks.allowlist import Allowlist
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.worker import Worker

T = TypeVar("T")

# How long a request waits to learn whether its run was accepted, when the connection broke before the answer.
_DOUBT_SECONDS = 60
# How long a stateless run's result waits for a client that has to reconnect.
_LINGER_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Accepted:
    access: ThreadAccess
    run_id: str
    # For /runs, which answers with it; None if this is an earlier request's run.
    run: Row | None = None
    feed: Feed | None = None


@dataclass(frozen=True, slots=True)
class CheckedRun:
    """A run that has passed every check but those that only its row's statement can make."""

    access: ThreadAccess
    order: RunSpec
    item: Packed
    kwargs: bytes

    def accepted(self, result: dict[str, Any], feed: Feed | None = None) -> Accepted:
        order, created_at = self.order, datetime.fromisoformat(result["created_at"])
        run = {
            "run_id": order.run_id,
            "thread_id": order.thread_id,
            "assistant_id": order.assistant_id,
            "status": "pending",
            "metadata": order.metadata,
            "kwargs": self.kwargs,
            "strategy": self.item.fields["strategy"],
            "error": None,
            "created_at": created_at,
            "updated_at": created_at,
        }
        return Accepted(self.access, order.run_id, run, feed)


class Admission:
    def __init__(self, db: Database, services: RunServices, worker: Worker, allowlist: Allowlist) -> None:
        self._db, self._services, self._worker, self._allowlist = db, services, worker, allowlist
        self._batcher: Batcher[Packed, Row | None] = Batcher(self._admit_many)

    async def check(
        self,
        access: ThreadAccess,
        assistant: Assistant,
        request: RunRequest,
        key: IdempotencyKey | None,
        verdict: tuple[Approval, DecisionRequest] | None = None,
        child_run: tuple[str, str] | None = None,
    ) -> CheckedRun:
        """`child_run` is the id that the run must have, and that of the run which starts it."""
        settings = self._services.settings
        check_size("metadata", request.metadata, settings.max_metadata_bytes)
        if request.webhook:
            self._allowlist.require(request.webhook)
        if access.temporary and access.exists:
            raise ThreadBusy("This thread belongs to a stateless run.")
        order = RunSpec.from_request(access, assistant, request)
        if child_run:
            order.run_id, order.private.parents["parent_run_id"] = child_run
        order.private.linger_seconds = settings.idempotency_retention_seconds if key else _LINGER_SECONDS
        await self._services.planner.accept(access, order, verdict)
        if not child_run and (order.update or order.goto or not order.private.decisions):
            access.require_independence()
        kwargs, private = order.encoded()
        return CheckedRun(access, order, self._item(access, order, request, key, kwargs, private), kwargs)

    async def admit(self, application: CheckedRun) -> Accepted:
        order, item = application.order, application.item
        tenure = None if item.fields["delay"] else self._worker.reserve(order.run_id, item.fields["tenant_id"])
        item.fields["worker_id"] = tenure and tenure.worker_id
        try:
            row = await _despite_doubt([item], lambda: self._batcher.submit(item, item.size))
        finally:
            self._worker.unreserve(order.run_id)
        assert row is not None
        result = self._unless_refused(row["result"])
        current_ids().run_id = order.run_id
        if tenure and result.get("fence"):
            attempt = Attempt(result["fence"], result["thread_status"], result["thread_stamp"])
            return application.accepted(result, self._worker.launch(order, attempt, tenure))
        self._worker.wake()
        return application.accepted(result)

    async def admit_all(self, applications: list[CheckedRun]) -> list[Accepted]:
        """All or none, because a client repeats the whole batch after a 429."""
        items = [application.item for application in applications]
        query = "SELECT * FROM admit_all_runs(%(batch)s::jsonb, %(payload)b) ORDER BY number"
        rows = await _despite_doubt(items, lambda: self._db.fetch(query, pack(items)))
        results = [self._unless_refused(row["result"]) for row in rows]
        self._worker.wake()
        return [application.accepted(result) for application, result in zip(applications, results, strict=True)]

    def _item(
        self,
        access: ThreadAccess,
        order: RunSpec,
        request: RunRequest,
        key: IdempotencyKey | None,
        kwargs: bytes,
        private: bytes,
    ) -> Packed:
        """The `item` of `admit_run`."""
        settings, caller, decisions = self._services.settings, access.caller, order.private.decisions
        strategy = request.multitask_strategy
        if strategy in ("interrupt", "rollback") and not access.may(Permission.RUN):
            strategy = "reject"  # cancelling takes thread:run
        item = Packed(
            **access.key(),
            run_id=order.run_id,
            user_id=caller.user_id,
            **self._services.drift.writer(order.graph_id),
            assistant_id=order.assistant_id,
            metadata=order.metadata,
            strategy=strategy,
            webhook=request.webhook or None,
            delay=request.after_seconds,
            thread_queue=settings.max_waiting_runs_per_thread,
            tenant_queue=settings.max_waiting_runs_per_tenant,
        )
        fields = item.fields
        fields["kwargs"], fields["private"] = item.attach(kwargs), item.attach(private)
        if not access.exists:
            fields["create"] = "temporary" if access.temporary else "lasting"
        if key:
            fields |= {"key": key.key, "digest": key.digest}
        # Refusing work costs nothing, so it needs no quota.
        if (limits := self._services.policy.limits_of(caller.tenant_id)) and not any(one.drops for one in decisions):
            fields["limits"] = limits
        if decisions:
            fields["decisions"] = [
                {
                    "approval_id": one.approval_id,
                    "status": one.status,
                    "comment": one.comment,
                    "value": item.attach(dumps(one.answer)),
                }
                for one in decisions
            ]
            fields["audit"] = [
                audit.entry(one.status, approval_id=one.approval_id, graph_id=order.graph_id) | {"run_id": order.run_id}
                for one in decisions
            ]
        return item

    def _unless_refused(self, result: dict[str, Any]) -> dict[str, Any]:
        if "refused" in result:
            raise self._refusal(result)
        return result

    def _refusal(self, result: dict[str, Any]) -> GatewayError:
        settings = self._services.settings
        match result["refused"]:
            case "no_thread":
                return ThreadNotFound()
            case "repeated":
                return IdempotencyConflict()
            case "approval_closed":
                return ApprovalClosed()
            case "busy":
                return ThreadBusy()
            case "thread_queue":
                return QueueFull(f"This thread has {settings.max_waiting_runs_per_thread} waiting runs.", retry_after=2)
            case "tenant_queue":
                return QueueFull(f"Your tenant has {settings.max_waiting_runs_per_tenant} waiting runs.", retry_after=2)
            case _:
                detail = f"The quota {result['quota']} of {result['allowed']} is used up."
                return QuotaExceeded(detail, retry_after=int(result["retry_after"]))

    async def _admit_many(self, batch: Sequence[Packed]) -> list[Row | None]:
        rows = await self._db.fetch("SELECT * FROM admit_runs(%(batch)s::jsonb, %(payload)b)", pack(batch))
        return in_order(rows, len(batch))


async def _despite_doubt(items: list[Packed], submit: Callable[[], Awaitable[T]]) -> T:
    """A 503 makes clients send the request again, so it is not given while the run may have been accepted."""
    deadline = time.monotonic() + _DOUBT_SECONDS
    while True:
        try:
            return await submit()
        except Unavailable as error:
            for item in items if isinstance(error, ConnectionLost) else ():
                item.fields["again"] = True
            if "again" not in items[0].fields or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)
