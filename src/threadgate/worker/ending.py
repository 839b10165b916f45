"""Records how a run ended, and where that leaves its thread, in one fenced commit."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from langgraph.errors import GraphRecursionError

from threadgate.approvals.decisions import widest
from threadgate.approvals.gates import Position, gate_of, gates_of_halt, gates_of_pause, locate
from threadgate.approvals.settling import Origin, Settlement
from threadgate.encoding import dumps, raw
from threadgate.errors import GatewayError, StepLimit
from threadgate.graph.host import ChildFailed
from threadgate.project.graphs import Graph
from threadgate.streams.feed import Feed
from threadgate.threads.state import config_at
from threadgate.worker.services import RunServices
from threadgate.worker.work import Work


@dataclass(frozen=True, slots=True)
class Ending:
    status: str
    error: BaseException | None = None


def error_json(error: BaseException, request_id: str | None, step_limit: int = 0) -> dict[str, Any]:
    """A graph's own exception text may hold anything, so only its class is shown."""
    name = type(error).__name__
    if isinstance(error, GraphRecursionError):
        error = StepLimit(f"The run reached its limit of {step_limit} steps.")
    if isinstance(error, ChildFailed):
        return {"error": name, "message": str(error), "code": "child_failed", "request_id": request_id}
    if isinstance(error, GatewayError):
        return {"error": name, "message": error.detail, "code": error.code, "request_id": request_id}
    message = f"The graph failed. The server's log has the cause, under request_id {request_id}."
    return {"error": name, "message": message, "code": "graph_failed", "request_id": request_id}


class Finisher:
    def __init__(self, services: RunServices, work: Work, feed: Feed) -> None:
        self._services, self._work, self._feed = services, work, feed

    async def finish(self, ending: Ending, *, inspect: bool = True) -> bytes:
        """Returns what /wait answers with. Without `inspect`, the graph is not asked where the thread stands."""
        work, lease = self._work, self._work.lease
        rolling_back = lease.cancel_action == "rollback"
        if rolling_back:
            work.saver.forget_pauses()
            await lease.commit(roll_back=True)
        await work.saver.settle_fork(taken_over=work.attempt.attempt > 1)
        if rolling_back or ending.status in ("interrupted", "timeout"):
            query = "SELECT cancel_children(%(thread_id)s, %(fence)s)"
            await self._services.checkpoints.db.fetch(query, {"thread_id": lease.thread_id, "fence": lease.fence})
        error = None
        if ending.error is not None:
            error = error_json(ending.error, work.order.private.request_id, work.step_limit)
        moved_thread = work.begun or work.asking_again is not None or work.attempt.attempt > 1
        settlement = None
        if inspect and (moved_thread or not error):
            settlement = await self._settle(None if rolling_back else ending, error)
        if settlement and ending.status == "success":
            if settlement.gates:
                work.publisher.publish_pause(settlement)
            elif not work.publisher.saw_values and "values" in work.order.kwargs.stream_mode:
                self._feed.add("values", raw(settlement.values), hold=True)
        if error:
            self._feed.add("error", error, hold=True)
        work.saver.write_pauses()
        finish: dict[str, Any] = {
            "status": ending.status,
            "error": error,
            "last_event_id": self._feed.last_id,
            "linger": work.order.private.linger_seconds,
        }
        if settlement:
            finish["checkpoint_id"] = settlement.checkpoint_id
            finish["state"] = settlement.fields(lease.changes, self._services.policy)
        elif moved_thread or (work.attempt.thread_status == "idle" and not isinstance(ending.error, GatewayError)):
            finish["thread_status"] = "error"
        if rolling_back:
            finish["delete"] = True
        await lease.commit(finish=finish)
        if lease.cancel_action == "rollback" and not rolling_back:
            return await self.finish(Ending("interrupted"), inspect=inspect)
        if error or settlement is None:
            return dumps({"__error__": error} if error else {})
        return settlement.result() if ending.status == "success" else settlement.values or b"{}"

    async def _settle(self, ending: Ending | None, error: dict[str, Any] | None) -> Settlement:
        """`ending` is None after a rollback."""
        work, order, publisher = self._work, self._work.order, self._work.publisher
        if ending and ending.status == "success" and publisher.saw_values and not publisher.paused:
            graph_id = order.graph_id if work.saver.touched else None
            return Settlement("idle", dumps(publisher.values), work.saver.newest_id, graph_id)
        saved = await work.saver.aget_tuple(config_at(order.thread_id))
        if saved is None:
            return Settlement("error" if error else "idle", None, None, None, error=error)
        graph_id = str(saved.metadata.get("graph_id", order.graph_id))
        graphs = self._services.graphs
        if work.graph and (graph_id == order.graph_id or graph_id not in graphs):
            return await self._inspect(work.graph, graph_id, ending, error)
        async with graphs.open(graph_id, order.invocation(), "threads.read", work.saver) as graph:
            return await self._inspect(graph, graph_id, ending, error)

    async def _inspect(
        self, graph: Graph, graph_id: str, ending: Ending | None, error: dict[str, Any] | None
    ) -> Settlement:
        work, order = self._work, self._work.order
        position = await locate(graph, order.thread_id)
        assert position is not None
        status = "error" if error else "interrupted" if position.has_work else "idle"
        settlement = Settlement(status, dumps(position.snapshot.values), position.checkpoint_id, graph_id, error=error)
        if position.has_work:
            paused = ending is not None and ending.status == "success" and work.asking_again is None
            await self._find_gates(settlement, position, paused)
        return settlement

    async def _find_gates(self, settlement: Settlement, position: Position, paused: bool) -> None:
        work, order, kwargs = self._work, self._work.order, self._work.order.kwargs
        questions = self._services.policy.graph(settlement.graph_id).questions
        carries = work.approved if position.unfinished(work.approved) else None
        # The request that was shown stays bound to its gate, and the gate to the graph that wrote the checkpoint.
        origin = dataclasses.replace(order.origin(carries), graph_id=settlement.graph_id or order.graph_id)
        if paused:
            settlement.gates = gates_of_pause(position, questions, work.saver.raised_interrupts)
            settlement.origin = origin
            return
        records = await self._services.approvals.of_thread(order.thread_id, position.checkpoint_id)
        standing = [one for one in records if one.open and one.checkpoint_id == position.checkpoint_id]
        if standing and not work.begun:
            first = standing[0]
            settlement.gates = [gate_of(one, position) for one in standing]
            settlement.origin = Origin(
                first.graph_id, first.assistant_id, first.requested_by, first.pinned, first.carries
            )
            return
        approved = widest([work.approved, position.approved_work(records)])
        before, after = kwargs.interrupt_before, kwargs.interrupt_after
        settlement.gates = await gates_of_halt(position, questions, approved, before, after)
        settlement.origin = dataclasses.replace(origin, carries=position.approved_work())
