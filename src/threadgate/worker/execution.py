"""Supervises one attempt at a run, and sees to it that the attempt ends in a true status or goes back to the queue."""

import asyncio
import time
from typing import Any

from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import Release
from threadgate.db.writer import FenceLost, ThreadWriter
from threadgate.errors import GatewayError, InvalidRequest, WorkerCrashed
from threadgate.logs import current_ids, log
from threadgate.project.invocation import checkpoint_labels
from threadgate.streams.feed import Feed
from threadgate.streams.frames import IDS_PER_ATTEMPT
from threadgate.worker.ending import Recorder
from threadgate.worker.graph_call import AttemptIO
from threadgate.worker.heartbeat import MAX_TRIES, WorkerLease
from threadgate.worker.observer import Observer, add_usage
from threadgate.worker.outcomes import Halted, HandedOver, Outcome, Settled, WaitingForChildren
from threadgate.worker.runner import Runner
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.watchdog import Watchdog

# How long a node gets to honour its cancellation. After that the run ends without it, and its writes are refused.
_UNWIND_SECONDS = 3


class Execution:
    def __init__(self, services: RunServices, spec: RunSpec, attempt: Attempt, lease: WorkerLease) -> None:
        self._services, self.spec, self._attempt, self.lease = services, spec, attempt, lease
        self.writer = ThreadWriter(services.committer, spec.thread_id, attempt.fence, spec.run_id)
        self.writer.note_cancel(attempt.cancel)
        first_id = max(attempt.last_event_id, attempt.breaks * IDS_PER_ATTEMPT) + 1
        self.feed = Feed(self.writer, attempt.last_event_id, first_id)
        self._watchdog = Watchdog(self.writer, lease, services.settings.max_run_seconds, attempt.seconds_used)

    def hand_over(self) -> None:
        """Stop at the next step boundary."""
        self._watchdog.control.request_drain()

    def evict(self) -> None:
        """Stop now. The node that is running will run again elsewhere."""
        self._watchdog.evict()

    async def run(self) -> None:
        services, spec, attempt, started = self._services, self.spec, self._attempt, time.perf_counter()
        spec.log_ids().bind()
        waited_ms = round(1000 * attempt.seconds_waited, 2)
        log.info("run_started", graph_id=spec.graph_id, attempt=attempt.attempt, waited_ms=waited_ms)
        saver, observer = self._saver(), Observer(spec, self.writer, current_ids())
        runner = Runner(services, spec, attempt, AttemptIO(saver, self.feed, observer, self._watchdog))
        # A hand-over is seamless. After a break the client is told, since the broken node's tokens start again.
        if spec.kwargs.stream_mode and attempt.last_event_id <= attempt.breaks * IDS_PER_ATTEMPT:
            self.feed.add("metadata", {"run_id": spec.run_id, "attempt": attempt.attempt})
        result = None
        try:
            outcome = await self._supervise(runner, saver)
            observer.end_open_calls()
            if isinstance(outcome, HandedOver | WaitingForChildren):
                await self._release(outcome)
                return
            add_usage(self.writer, spec, runs=1)
            outcome, result = await Recorder(services, spec, attempt, saver, self.feed).record(
                outcome, runner.progress()
            )
            moments = {"duration_ms": time.perf_counter(), "first_token_ms": observer.first_token_at}
            times = {name: round(1000 * (moment - started), 2) for name, moment in moments.items() if moment}
            _log_ending(outcome, graph_id=spec.graph_id, **times)
        except FenceLost:
            observer.end_open_calls()
            log.warning("lease_lost", fence=attempt.fence)
        except Exception:
            log.exception("run_not_recorded")  # the worker finds it abandoned, and puts it back in the queue
        finally:
            self.writer.close()
            self.feed.close(result)

    def _saver(self) -> FencedSaver:
        services, spec = self._services, self.spec
        labels = checkpoint_labels(spec.metadata) | {
            **services.drift.labels(spec.graph_id),
            "run_id": spec.run_id,
            "assistant_id": spec.request.assistant_id,
            "user_id": spec.request.actor.identity,
        }
        stamp = services.drift.stamp(spec.graph_id)
        is_news = stamp.stamp != self._attempt.thread_stamp
        return FencedSaver(services.checkpoints, self.writer, labels, stamp=stamp if is_news else None)

    async def _supervise(self, runner: Runner, saver: FencedSaver) -> Outcome:
        """Run the runner until it ends, or until the watchdog has a reason to stop it."""
        watchdog = self._watchdog
        if self._attempt.crashes >= MAX_TRIES:
            return Halted("error", WorkerCrashed())
        if stopped := watchdog.reason_to_stop():
            return stopped
        task = asyncio.create_task(_outcome_of(runner))
        task.add_done_callback(lambda _: watchdog.wake())
        while not task.done() and not (stopped := watchdog.reason_to_stop()):
            await watchdog.wait()
        if not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        saver.seal()
        if self.writer.lost:
            raise FenceLost
        outcome = task.result() if task.done() and not task.cancelled() else None
        if outcome and not (isinstance(outcome, Halted) or self.writer.failure):
            return outcome
        stopped = stopped or watchdog.reason_to_stop()
        return stopped or (Halted("error", saver.failure) if saver.failure or outcome is None else outcome)

    async def _release(self, outcome: HandedOver | WaitingForChildren) -> None:
        if isinstance(outcome, HandedOver):
            self.writer.changes.release = Release(mid_node=outcome.mid_node)
            await self.writer.commit()
            log.info("run_handed_over", mid_node=outcome.mid_node)
        else:
            self.writer.changes.release = Release(waiting_for=outcome.thread_ids)
            await self.writer.commit()
            log.info("run_waiting_for_children", children=outcome.thread_ids)


async def _outcome_of(runner: Runner) -> Outcome:
    try:
        return await runner.run()
    except BaseException as error:  # even sys.exit() in a node is only that run's failure
        return Halted("error", error)


def _log_ending(outcome: Settled | Halted, **fields: Any) -> None:
    if isinstance(outcome, Settled):
        log.info("run_finished", **fields, status="success")
    elif outcome.error is None:
        log.info("run_finished", **fields, status=outcome.status)
    elif isinstance(outcome.error, InvalidRequest):  # its cause may quote the input
        log.error("run_finished", **fields, status=outcome.status, code=outcome.error.code, detail=outcome.error.detail)
    else:
        code = outcome.error.code if isinstance(outcome.error, GatewayError) else "graph_failed"
        log.error("run_finished", **fields, status=outcome.status, code=code, exc_info=outcome.error)
