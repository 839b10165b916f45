"""State edits. An edit takes the thread's fence as a run does, and counts as steering."""

import dataclasses
import traceback
from typing import Any

from langgraph.errors import InvalidUpdateError
from langgraph.types import Command, StateUpdate

from threadgate.approvals.decisions import require_steering
from threadgate.approvals.gates import Position, gates_of_halt, locate
from threadgate.approvals.records import Approval
from threadgate.approvals.settling import Origin, Settlement
from threadgate.assistants.defaults import default_assistant_id
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.idempotency import IdempotencyKey
from threadgate.db.writer import LeaseLost, ThreadWriter
from threadgate.encoding import dumps
from threadgate.errors import CheckpointNotFound, GatewayError, InvalidUpdate, ThreadBusy
from threadgate.logs import log
from threadgate.observability import audit
from threadgate.project.graphs import Graph
from threadgate.project.inputs import check_values
from threadgate.project.invocation import user_of
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import Update
from threadgate.threads.queries import Threads
from threadgate.threads.state import checkpoint_json, config_at, reading_as
from threadgate.worker.services import RunServices

Steps = list[list[Update]]


class Editor:
    def __init__(self, services: RunServices, threads: Threads) -> None:
        self._services, self._threads = services, threads

    def require_editing(self, access: ThreadAccess) -> str:
        """Returns the graph that the thread would be edited through."""
        services = self._services
        access.require_independence()
        graph_id = access.graph_id or access.labelled_graph_id
        if graph_id is None or graph_id not in services.graphs:
            raise InvalidUpdate("The thread has no graph yet. Run one on it, or name one in its metadata.graph_id.")
        require_steering(access, services.policy, [graph_id], [])
        services.policy.require_use(access.caller, graph_id)
        return graph_id

    async def edit(
        self, access: ThreadAccess, steps: Steps, place: dict[str, Any], key: IdempotencyKey | None = None
    ) -> dict[str, Any]:
        """Returns the new checkpoint."""
        services, graph_id = self._services, self.require_editing(access)
        fence = await self._threads.take_fence(access)
        if fence is None:
            raise ThreadBusy
        lease = ThreadWriter(services.committer, access.thread_id, fence)
        saver = FencedSaver(
            services.checkpoints, lease, services.drift.labels(graph_id) | {"user_id": access.caller.user_id}
        )
        try:
            async with services.graphs.open(graph_id, reading_as(access, graph_id), "threads.update", saver) as graph:
                await services.drift.check(access.thread_id, graph_id, graph, place, lease=lease)
                records = await services.approvals.of_thread(access.thread_id)
                checkpoint = await self._apply(access, graph, graph_id, steps, place, records)
                entry = audit.entry("steered", graph_id=graph_id, checkpoint_id=checkpoint["checkpoint_id"])
                if key:
                    lease.changes.fields["key"] = key.fields() | {"created_id": dumps(checkpoint).decode()}
                await lease.commit(audit=[entry], begin={"supersede": True}, **services.drift.writer(graph_id))
                await self._settle(access, graph, graph_id, saver, records)
                return checkpoint
        except LeaseLost:
            raise ThreadBusy("A run or another edit took the thread first.") from None
        finally:
            lease.close()

    async def _apply(
        self,
        access: ThreadAccess,
        graph: Graph,
        graph_id: str,
        steps: Steps,
        place: dict[str, Any],
        records: list[Approval],
    ) -> dict[str, Any]:
        start = await locate(graph, access.thread_id, place)
        if start is None and (place.get("checkpoint_id") or place["checkpoint_ns"]):
            raise CheckpointNotFound
        newest = await locate(graph, access.thread_id) if len(place) > 1 or place["checkpoint_ns"] else start
        written_by = {position.metadata.get("graph_id") for position in (start, newest) if position}
        require_steering(access, self._services.policy, written_by, records)
        for update in steps[0]:
            if isinstance(update.values, dict) and not place["checkpoint_ns"]:
                check_values(graph, "values", update.values, start.snapshot.values if start else None)
        config = config_at(access.thread_id, reading_as(access, graph_id).configurable() | place)
        try:
            return (
                checkpoint_json(await graph.abulk_update_state(config, [list(map(_for_graph, step)) for step in steps]))
                or {}
            )
        except (GatewayError, LeaseLost):
            raise
        except InvalidUpdateError as error:
            about_node = str(error).startswith(("Node ", "Ambiguous"))  # the others quote the values
            raise InvalidUpdate(f"{error}." if about_node else "values does not fit the graph's state.") from error
        except Exception as error:
            stack = "".join(traceback.format_tb(error.__traceback__))  # the error's own text may quote the values
            log.warning("state_edit_failed", error=type(error).__name__, stack=stack)
            raise InvalidUpdate(f"The graph refused the edit with {type(error).__name__}.") from error

    async def _settle(
        self, access: ThreadAccess, graph: Graph, graph_id: str, saver: FencedSaver, records: list[Approval]
    ) -> None:
        lease = saver.lease
        try:
            await saver.settle_fork()
            position = await locate(graph, access.thread_id)
            assert position is not None
            status = "interrupted" if position.has_work else "idle"
            settlement = Settlement(status, dumps(position.snapshot.values), position.checkpoint_id, graph_id)
            await self._find_gates(access, settlement, position, records)
            await lease.commit(state=settlement.fields(lease.changes, self._services.policy))
        except LeaseLost:
            return  # the edit is stored, and the run that took over settles the thread

    async def _find_gates(
        self, access: ThreadAccess, settlement: Settlement, position: Position, records: list[Approval]
    ) -> None:
        graph_id, caller = settlement.graph_id or "", access.caller
        pinned = {
            "actor": user_of(caller),
            "values": {},
            "config": {},
            "interrupt_before": None,
            "interrupt_after": None,
        }
        origin = Origin(graph_id, default_assistant_id(graph_id), caller.user_id, pinned, None)
        for one in records[:1]:  # the edit changes what is asked, not who asked or with which config
            origin = dataclasses.replace(
                origin, assistant_id=one.assistant_id, requested_by=one.requested_by, pinned=one.pinned
            )
        questions = self._services.policy.graph(graph_id).questions
        settlement.origin = origin
        settlement.gates = await gates_of_halt(position, questions, None, origin.pinned["interrupt_before"], None)
        blocked = next((one for one in records if one.blocks), None)
        if blocked and blocked.node in position.snapshot.next and not settlement.gates:
            settlement.gates = [position.blocking_gate(blocked.kind, list(position.snapshot.next))]


def _for_graph(update: Update) -> StateUpdate:
    values: Any = Command(**vars(update.command)) if update.command else update.values
    return StateUpdate(values, update.as_node)
