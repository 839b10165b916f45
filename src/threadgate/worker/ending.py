"""Records how a run ended, and where that leaves its thread, in one fenced commit."""

from typing import Any

from threadgate.approvals.pausing import pause_after_halt
from threadgate.approvals.position import Position, locate
from threadgate.approvals.settling import Settlement
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import Finish
from threadgate.db.pool import until_available
from threadgate.db.writer import FenceLost
from threadgate.encoding import dumps
from threadgate.errors import GatewayError, StepLimit
from threadgate.graph.host import ChildFailed
from threadgate.project.outputs import json_without_keys, private_keys
from threadgate.streams.feed import Feed
from threadgate.worker.child_rollback import roll_back_children
from threadgate.worker.outcomes import Halted, Progress, Settled
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec


def error_json(error: BaseException, request_id: str | None) -> dict[str, Any]:
    """What clients are told of an error. A graph's own exception text may hold anything, so only its class is shown."""
    name = type(error.__cause__ if isinstance(error, StepLimit) else error).__name__  # clients know LangGraph's
    if isinstance(error, ChildFailed):
        return {"error": name, "message": str(error), "code": "child_failed", "request_id": request_id}
    if isinstance(error, GatewayError):
        return {"error": name, "message": error.detail, "code": error.code, "request_id": request_id}
    message = f"The graph failed. The server's log has the cause, under request_id {request_id}."
    return {"error": name, "message": message, "code": "graph_failed", "request_id": request_id}


class Recorder:
    """Stores the outcome of one attempt: the run's status, the thread's summary and any new approvals."""

    def __init__(self, services: RunServices, spec: RunSpec, attempt: Attempt, saver: FencedSaver, feed: Feed) -> None:
        self._services, self._spec, self._attempt, self._saver, self._feed = services, spec, attempt, saver, feed
        self._writer = saver.writer
        self._private_keys: list[str] = []

    async def record(self, outcome: Settled | Halted, progress: Progress) -> tuple[Settled | Halted, bytes | None]:
        """Store the outcome. Returns the one that was stored, and what /wait answers with if the run knows that.

        If storing one outcome fails, that failure is stored instead: at the last try, without reading the thread.
        """
        failures = 0
        while True:
            if self._writer.failure:
                await self._writer.recover()
                self._saver.forget_interrupts()
                self._saver.content.forget()
            rolls_back = self._writer.cancel_action == "rollback"
            if rolls_back:
                outcome = Halted("interrupted")
            try:
                await self._prepare(outcome, rolls_back)
                if isinstance(outcome, Settled):
                    result: bytes | None = await self._store_settled(outcome)
                else:
                    result = await self._store_halted(outcome, progress, rolls_back, inspect=failures < 2)
            except FenceLost:
                raise
            except Exception as error:
                if (failures := failures + 1) > 2:
                    raise
                outcome = Halted("error", (isinstance(outcome, Halted) and outcome.error) or error)
            else:
                if rolls_back or self._writer.cancel_action != "rollback":  # else the database has refused this ending
                    return outcome, result and json_without_keys(result, self._private_keys)

    async def _prepare(self, outcome: Settled | Halted, rolls_back: bool) -> None:
        writer = self._writer
        if rolls_back:
            self._saver.forget_interrupts()
            writer.changes.roll_back = True
            await writer.commit()
        if isinstance(outcome, Halted) and outcome.status != "error":
            await self._services.cancel_children(writer)
        if rolls_back:
            await roll_back_children(self._services, self._spec, writer)

    async def _store_settled(self, outcome: Settled) -> bytes:
        self._private_keys = list(outcome.private_keys)
        for event, data in outcome.events:
            self._feed.add(event, data, hold=True)
        await self._finish("success", None, outcome.settlement)
        return outcome.settlement.result()

    async def _store_halted(
        self, outcome: Halted, progress: Progress, rolls_back: bool, *, inspect: bool
    ) -> bytes | None:
        error = None if outcome.error is None else error_json(outcome.error, self._spec.request_id)
        settlement = await self._settle(progress, error, rolls_back) if progress.begun and inspect else None
        if error:
            self._feed.add("error", error, hold=True)
        was_refused = isinstance(outcome.error, GatewayError) or self._attempt.thread_status != "idle"
        failed = settlement is None and (progress.begun or (error is not None and not was_refused))
        await self._finish(outcome.status, error, settlement, marks_thread_failed=failed, delete=rolls_back)
        if error:
            return dumps({"__error__": error})
        return (settlement.values or b"{}") if settlement else None

    async def _finish(
        self,
        status: str,
        error: dict[str, Any] | None,
        settlement: Settlement | None,
        *,
        marks_thread_failed: bool = False,
        delete: bool = False,
    ) -> None:
        self._saver.write_interrupts()
        checkpoint_id = settlement.checkpoint_id if settlement else None
        state = settlement.thread_state(self._services.policy, self._saver.stored_json) if settlement else None
        self._writer.changes.finish = Finish(
            status=status,
            error=error,
            last_event_id=self._feed.last_id,
            linger=self._spec.linger_seconds,
            checkpoint_id=checkpoint_id,
            state=state,
            marks_thread_failed=marks_thread_failed,
            delete=delete,
            private_keys=self._private_keys or None,
            erased=self._saver.erased,
        )
        await self._writer.commit()

    async def _settle(self, progress: Progress, error: dict[str, Any] | None, rolled_back: bool) -> Settlement:
        async with self._services.open_last_writer(self._spec, self._saver) as graph:
            position = await locate(graph, self._spec.thread_id)
            self._private_keys = private_keys(graph)
        if position is None:
            return Settlement("error" if error else "idle", None, None, None, error)
        if not position.has_work:
            return Settlement.at(position, error=error)
        return await until_available(lambda: self._settle_unfinished(position, progress, error, rolled_back))

    async def _settle_unfinished(
        self, position: Position, progress: Progress, error: dict[str, Any] | None, rolled_back: bool
    ) -> Settlement:
        spec, approvals = self._spec, self._services.approvals
        records, request = await approvals.of_thread(spec.thread_id, position.checkpoint_id), spec.request
        earlier = await approvals.pause_of(spec.thread_id)
        is_back = earlier and earlier.edit is None and earlier.checkpoint_id == position.checkpoint_id
        if earlier and is_back and (rolled_back or spec.kwargs.input is not None):
            request = earlier.request  # nothing of this run is left, so the thread waits for the same request again
        return pause_after_halt(
            position,
            request,
            records,
            () if rolled_back else progress.gates,
            self._services.policy.graph(position.graph_id).questions,
            error,
            held_authority=progress.held_authority,
            in_child=bool(spec.parents),
        )
