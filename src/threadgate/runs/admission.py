"""Accepting a run: its row is committed before the client hears of it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from threadgate import audit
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
    InvalidRequest,
    QueueFull,
    QuotaExceeded,
    ThreadBusy,
    ThreadNotFound,
    Unavailable,
)
from threadgate.events.feed import Feed
from threadgate.fields import check_size
from threadgate.logs import current_ids
from threadgate.runs.models import RunRequest
from threadgate.runs.order import Attempt, Order
from threadgate.runs.services import RunServices
from threadgate.runs.worker import Worker
from threadgate.threads.access import ThreadAccess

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


class Admission:
    def __init__(self, db: Database, services: RunServices, worker: Worker) -> None:
        self._db, self._services, self._worker = db, services, worker
        self._batcher: Batcher[Packed, Row | None] = Batcher(self._admit_many)

    async def accept(
        self,
        access: ThreadAccess,
        assistant: Assistant,
        request: RunRequest,
        key: IdempotencyKey | None,
        verdict: tuple[Approval, DecisionRequest] | None = None,
    ) -> Accepted:
        settings = self._services.settings
        check_size("metadata", request.metadata, settings.max_metadata_bytes)
        if request.webhook:
            raise InvalidRequest("webhook: this server sends no webhooks.")
        if access.temporary and access.exists:
            raise ThreadBusy("This thread belongs to a stateless run.")
        order = Order.from_request(access, assistant, request)
        order.private.linger_seconds = settings.idempotency_retention_seconds if key else _LINGER_SECONDS
        await self._services.planner.accept(access, order, verdict)
        kwargs, private = order.encoded()
        item = self._item(access, order, request, key, kwargs, private)
        tenure = None if request.after_seconds else self._worker.reserve(order.run_id)
        item.fields["worker_id"] = tenure and tenure.worker_id
        try:
            result = await self._submit(item)
        finally:
            self._worker.unreserve(order.run_id)
        if "refused" in result:
            raise self._refusal(result)
        current_ids().run_id = order.run_id
        feed = None
        if tenure and result.get("fence"):
            attempt = Attempt(result["fence"], result["thread_status"], result["thread_graph_id"])
            feed = self._worker.launch(order, attempt, tenure)
        else:
            self._worker.wake()
        created_at = datetime.fromisoformat(result["created_at"])
        run = {
            "run_id": order.run_id,
            "thread_id": order.thread_id,
            "assistant_id": order.assistant_id,
            "status": "pending",
            "metadata": order.metadata,
            "kwargs": kwargs,
            "strategy": item.fields["strategy"],
            "error": None,
            "created_at": created_at,
            "updated_at": created_at,
        }
        return Accepted(access, order.run_id, run, feed)

    def _item(
        self,
        access: ThreadAccess,
        order: Order,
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
            graph_id=order.graph_id,
            assistant_id=order.assistant_id,
            metadata=order.metadata,
            strategy=strategy,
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

    async def _submit(self, item: Packed) -> dict[str, Any]:
        """A 503 makes clients send the request again, so it is not given while the run may have been accepted."""
        deadline = time.monotonic() + _DOUBT_SECONDS
        while True:
            try:
                row = await self._batcher.submit(item, item.size)
                assert row is not None
                return dict(row["result"])
            except Unavailable as error:
                if isinstance(error, ConnectionLost):
                    item.fields["again"] = True
                if "again" not in item.fields or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.2)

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
