"""Supervises one attempt at a run, and sees to it that the attempt ends in a true status or goes back to the queue."""

import asyncio
import time
from typing import Any

from langgraph.errors import GraphDrained

from threadgate.db.pool import wait_out_outages
from threadgate.db.writer import LeaseLost, ThreadWriter
from threadgate.errors import GatewayError, InvalidRequest, TimeLimit, WorkerCrashed
from threadgate.logs import log
from threadgate.streams.feed import Feed
from threadgate.streams.frames import IDS_PER_ATTEMPT
from threadgate.waiting import Signal
from threadgate.worker.ending import Ending, Finisher
from threadgate.worker.heartbeat import MAX_TRIES, WorkerLease
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.work import Work

# How long a node gets to honour its cancellation. After that the run ends without it, and its writes are refused.
_UNWIND_SECONDS = 3
_HANDED_OVER = Ending("handed_over")
_EVICTED = Ending("evicted")
_PARKED = Ending("parked")


class Execution:
    def __init__(self, services: RunServices, order: RunSpec, attempt: Attempt, tenure: WorkerLease) -> None:
        self._services, self.order, self._attempt, self.tenure = services, order, attempt, tenure
        self._changed = Signal()
        self.lease = ThreadWriter(services.committer, order.thread_id, attempt.fence, order.run_id)
        self.lease.cancel_action, self.lease.on_trouble = attempt.cancel, self._changed.fire
        first_id = max(attempt.last_event_id, attempt.breaks * IDS_PER_ATTEMPT) + 1
        self.feed = Feed(self.lease, attempt.last_event_id, first_id)
        self._deadline = time.monotonic() + services.settings.max_run_seconds - attempt.seconds_used
        self._work: Work | None = None
        self._draining = self._evicted = self._counted = False

    def cancel(self, action: str) -> None:
        self.lease.cancel_action = action
        self._changed.fire()

    def hand_over(self) -> None:
        """Stop at the next step boundary."""
        self._draining = True
        if self._work:
            self._work.control.request_drain()

    def evict(self) -> None:
        """Stop now. The node that is running will run again elsewhere."""
        self._evicted = True
        self._changed.fire()

    async def run(self) -> None:
        order, attempt, started = self.order, self._attempt, time.perf_counter()
        order.log_ids().bind()
        wait_out_outages()
        log.info(
            "run_started",
            graph_id=order.graph_id,
            attempt=attempt.attempt,
            waited_ms=round(1000 * attempt.seconds_waited, 2),
        )
        work = self._work = Work(self._services, order, attempt, self.lease, self.feed, self._confirm_lease)
        if self._draining:
            self.hand_over()
        self.lease.before_flush.append(self._add_usage)
        # A hand-over is seamless. After a break the client is told, since the broken node's tokens start again.
        if order.kwargs.stream_mode and attempt.last_event_id <= attempt.breaks * IDS_PER_ATTEMPT:
            self.feed.add("metadata", {"run_id": order.run_id, "attempt": attempt.attempt})
        result = None
        try:
            ending = await self._supervise(work)
            if ending in (_HANDED_OVER, _EVICTED):
                await self.lease.commit(release=ending is _EVICTED)
                log.info("run_handed_over", mid_node=ending is _EVICTED)
                return
            if ending is _PARKED:
                await self.lease.commit(release=False, waiting_for=work.awaited_children)
                log.info("run_waiting_for_children", children=work.awaited_children)
                return
            ending, result = await self._finish(work, ending)
            moments = {"duration_ms": time.perf_counter(), "first_token_ms": work.observer.first_token_at}
            times = {name: round(1000 * (moment - started), 2) for name, moment in moments.items() if moment}
            _log_ending(ending, graph_id=order.graph_id, **times)
        except LeaseLost:
            log.warning("lease_lost", fence=attempt.fence)
        except Exception:
            log.exception("run_not_recorded")  # the worker finds it abandoned, and puts it back in the queue
        finally:
            self.lease.close()
            self.feed.close(result)
            self._work = None  # they refer to each other
            work.observer.let_go()

    async def _supervise(self, work: Work) -> Ending:
        if self._attempt.crashes >= MAX_TRIES:
            return Ending("error", WorkerCrashed())
        if stopped := self._reason_to_stop():
            return stopped
        task = asyncio.create_task(_outcome(work))
        task.add_done_callback(lambda _: self._changed.fire())
        while not task.done() and not (stopped := self._reason_to_stop()):
            await self._changed.wait(self._deadline - time.monotonic())
        if not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        unstorable = work.saver.failure
        work.saver.seal()
        work.observer.end_open_calls()
        if self.lease.lost:
            raise LeaseLost
        error = self.lease.failure or unstorable or (task.result() if task.done() and not task.cancelled() else _STUCK)
        if error is None or (isinstance(error, GraphDrained) and work.saver.raised_interrupts):
            if work.awaited_children:  # the step's other interrupts are raised again when it goes on
                return _PARKED
            work.publisher.paused |= error is not None
            return Ending("success")
        if stopped := stopped or self._reason_to_stop():
            return stopped
        return _HANDED_OVER if isinstance(error, GraphDrained) else Ending("error", error)

    def _reason_to_stop(self) -> Ending | None:
        if self.lease.lost or self.lease.failure:
            return Ending("error", self.lease.failure)
        if self.lease.cancel_action:
            return Ending("interrupted")
        if time.monotonic() >= self._deadline:
            limit = self._services.settings.max_run_seconds
            return Ending("timeout", TimeLimit(f"The run reached its limit of {limit:g} seconds."))
        return _EVICTED if self._evicted else None

    async def _finish(self, work: Work, ending: Ending) -> tuple[Ending, bytes]:
        finisher = Finisher(self._services, work, self.feed)
        self._counted = True
        for last_resort in (False, False, True):
            if self.lease.failure:
                await self.lease.recover()
                work.saver.forget_pauses()
            try:
                return ending, await finisher.finish(ending, inspect=not last_resort)
            except LeaseLost:
                raise
            except Exception as error:
                if last_resort:
                    raise
                ending = Ending("error", ending.error or error)
        raise AssertionError

    async def _confirm_lease(self) -> None:
        """A process that was frozen or cut off must learn whether the run is still its own before it starts a node."""
        while time.monotonic() > self.tenure.safe_until and not self.lease.lost:
            await asyncio.sleep(0.05)
        self.lease.check()
        if self._reason_to_stop():
            raise asyncio.CancelledError

    def _add_usage(self) -> None:
        tokens = self._work.observer.tokens if self._work else []
        if tokens or self._counted:
            used = [tokens.pop() for _ in range(len(tokens))]
            actor = self.order.private.actor
            totals = int(self._counted), sum(one[0] for one in used), sum(one[1] for one in used)
            self.lease.changes.fields["usage"] = (actor.tenant_id, actor.identity, self.order.graph_id, *totals)
            self._counted = False


_STUCK = RuntimeError("A node did not stop when it was cancelled.")


async def _outcome(work: Work) -> BaseException | None:
    try:
        await work.run()
    except BaseException as error:  # even sys.exit() in a node is only that run's failure
        return error
    return None


def _log_ending(ending: Ending, **fields: Any) -> None:
    fields["status"] = ending.status
    if ending.error is None:
        log.info("run_finished", **fields)
    elif isinstance(ending.error, InvalidRequest):  # its cause may quote the input
        log.error("run_finished", **fields, code=ending.error.code, detail=ending.error.detail)
    else:
        code = ending.error.code if isinstance(ending.error, GatewayError) else "graph_failed"
        log.error("run_finished", **fields, code=code, exc_info=ending.error)
