"""Supervises one attempt at a run, and sees to it that the attempt ends in a true status or goes back to the queue."""

import asyncio
import time
from contextlib import closing

from threadgate.checkpoints.hot_threads import HotThread
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import Release
from threadgate.db.writer import FenceLost, ThreadWriter
from threadgate.errors import WorkerCrashed
from threadgate.langgraph_adapter.sdk_client import current_sender
from threadgate.logs import Ids, current_ids
from threadgate.observability import report
from threadgate.project.invocation import checkpoint_labels
from threadgate.streams.feed import Feed
from threadgate.streams.frames import IDS_PER_ATTEMPT
from threadgate.worker.ending import Recorder
from threadgate.worker.graph_call import AttemptIO
from threadgate.worker.handle import ChildWaits
from threadgate.worker.heartbeat import MAX_TRIES, WorkerLease
from threadgate.worker.observer import Observer, add_usage
from threadgate.worker.outcomes import Halted, HandedOver, Outcome, Settled, WaitingForChildren
from threadgate.worker.run_client import RunClient
from threadgate.worker.runner import Runner
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.watchdog import Watchdog

# How long a node gets to honour its cancellation. After that the run ends without it, and its writes are refused.
_UNWIND_SECONDS = 3


class Execution:
    """One attempt at a run. It owns the writer and the feed, runs a Runner under a watchdog, and stores the outcome."""

    def __init__(self, services: RunServices, spec: RunSpec, attempt: Attempt, lease: WorkerLease) -> None:
        self._services, self.spec, self._attempt, self.lease = services, spec, attempt, lease
        self.writer = ThreadWriter(services.committer, spec.thread_id, attempt.fence, spec.run_id)
        self.writer.note_cancel(attempt.cancel)
        first_id = max(attempt.last_event_id, attempt.breaks * IDS_PER_ATTEMPT) + 1
        self._hot = services.hot_threads.take(spec.thread_id, attempt.revision)
        self.feed = Feed(self.writer, self._hot.content, attempt.last_event_id, first_id)
        self._watchdog = Watchdog(self.writer, lease, services.settings.max_run_seconds, attempt.seconds_used)
        # The other threads on which its graph has started or joined a run, with `get_client()`.
        self.awaited_threads: set[str] = set()

    def hand_over(self) -> None:
        """Stop at the next step boundary."""
        self._watchdog.control.request_drain()

    def evict(self) -> None:
        """Stop now. The node that is running will run again elsewhere."""
        self._watchdog.evict()

    async def run(self) -> None:
        services, spec, attempt, started = self._services, self.spec, self._attempt, time.perf_counter()
        report.run_started(spec.log_ids(), spec.graph_id, attempt.attempt, round(1000 * attempt.seconds_waited, 2))
        ids = current_ids()
        waits = ChildWaits()
        saver, observer = self._saver(waits), Observer(spec, self.writer, ids)
        runner = Runner(services, spec, attempt, AttemptIO(saver, self.feed, observer, self._watchdog, waits))
        # A hand-over is seamless. After a break the client is told, since the broken node's tokens start again.
        if spec.kwargs.stream_mode and attempt.last_event_id <= attempt.breaks * IDS_PER_ATTEMPT:
            self.feed.add("metadata", {"run_id": spec.run_id, "attempt": attempt.attempt})
        client, result = RunClient(services.app, spec, self.writer, self._watchdog), None
        current_sender.set(client.send)
        try:
            with closing(client):
                outcome = await self._supervise(runner, saver)
            observer.end_open_calls()
            if isinstance(outcome, HandedOver | WaitingForChildren):
                await self._release(outcome, ids)
                return
            add_usage(self.writer, spec, runs=1)
            outcome, result = await Recorder(services, spec, attempt, saver, self.feed).record(
                outcome, runner.progress()
            )
            self._keep_hot(outcome, saver)
            status, error = ("success", None) if isinstance(outcome, Settled) else (outcome.status, outcome.error)
            duration_ms = _milliseconds(started, time.perf_counter())
            first_token_ms = observer.first_token_at and _milliseconds(started, observer.first_token_at)
            report.run_finished(ids, spec.graph_id, status, error, duration_ms, first_token_ms)
        except FenceLost:
            observer.end_open_calls()
            report.run_fenced_off(ids, attempt.fence)
        except Exception as failure:
            report.run_not_recorded(ids, failure)  # the worker finds it abandoned, and puts it back in the queue
        finally:
            self.writer.close()
            self.feed.close(result)

    def _saver(self, waits: ChildWaits) -> FencedSaver:
        services, spec = self._services, self.spec
        labels = checkpoint_labels(spec.metadata) | {
            **services.drift.labels(spec.graph_id),
            "run_id": spec.run_id,
            "assistant_id": spec.request.assistant_id,
            "user_id": spec.request.actor.identity,
        }
        stamp = services.drift.stamp(spec.graph_id)
        is_news = stamp.stamp != self._attempt.thread_stamp  # then the drift guard may migrate the newest checkpoint
        return FencedSaver(
            services.checkpoints,
            self.writer,
            labels,
            stamp=stamp if is_news else None,
            hot=HotThread(self._hot.content) if is_news else self._hot,
            is_wait=waits.has_interrupt,
            patient=True,
        )

    def _keep_hot(self, outcome: Outcome, saver: FencedSaver) -> None:
        revision, is_gone = self.writer.revision, saver.erased or self.spec.kwargs.temporary
        if revision and isinstance(outcome, Settled) and not is_gone:
            self._services.hot_threads.put(self.spec.thread_id, revision, saver.as_hot_thread())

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

    async def _release(self, outcome: HandedOver | WaitingForChildren, ids: Ids) -> None:
        if isinstance(outcome, HandedOver):
            self.writer.changes.release = Release(mid_node=outcome.mid_node)
            await self.writer.commit()
            report.run_handed_over(ids, outcome.mid_node)
        else:
            self.writer.changes.release = Release(waiting_for=outcome.thread_ids)
            await self.writer.commit()
            report.run_waiting_for_children(ids, outcome.thread_ids)


async def _outcome_of(runner: Runner) -> Outcome:
    try:
        return await runner.run()
    except BaseException as error:  # even sys.exit() in a node is only that run's failure
        return Halted("error", error)


def _milliseconds(start: float, end: float) -> float:
    return round(1000 * (end - start), 2)
