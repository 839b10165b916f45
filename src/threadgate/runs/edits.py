"""State edits. An edit takes the thread's fence as a run does, and is steering unless new input could do as much."""

import copy
import dataclasses
import traceback
from typing import Any

from langgraph.constants import END, START
from langgraph.errors import InvalidUpdateError
from langgraph.types import Command, StateUpdate

from threadgate.approvals.authority import AS_INPUT, STEERED
from threadgate.approvals.decisions import may_steer, require_steering
from threadgate.approvals.edits import settle_edit
from threadgate.approvals.plain_edits import require_plain_edit
from threadgate.approvals.position import Position, locate
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.records import ApprovalRecord
from threadgate.approvals.settling import Settlement
from threadgate.auth.caller import Permission
from threadgate.auth.inner_call import inner_call
from threadgate.checkpoints.drafts import DraftSaver
from threadgate.checkpoints.reader import ThreadReader
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import Begin
from threadgate.db.idempotency import IdempotencyKey
from threadgate.db.writer import FenceLost, ThreadWriter
from threadgate.encoding import dumps
from threadgate.errors import CheckpointNotFound, ForLaterDeploy, GatewayError, InvalidUpdate, ThreadBusy
from threadgate.langgraph_adapter.first_edge import with_input_keys_only
from threadgate.langgraph_adapter.internals import INPUT
from threadgate.langgraph_adapter.pending_work import ClearedBeforeUpdate
from threadgate.logs import log
from threadgate.observability import audit
from threadgate.project.graphs import Graph
from threadgate.project.inputs import check_message_count, check_values
from threadgate.state_migration.migrations import Migrations
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import Update
from threadgate.threads.origin import blank_request
from threadgate.threads.queries import Threads
from threadgate.threads.state import States, checkpoint_json, config_at, reading_with
from threadgate.worker.services import RunServices

Steps = list[list[Update]]


class Editor:
    def __init__(self, services: RunServices, threads: Threads, states: States) -> None:
        self._services, self._threads, self._states = services, threads, states

    def require_editing(self, access: ThreadAccess, *, as_input: bool = False) -> str:
        """Returns the graph that the thread would be edited through."""
        services = self._services
        access.require(*([Permission.RUN, Permission.APPROVE] if as_input else [Permission.APPROVE]))
        access.require_independence()
        graph_id = access.graph_id or access.labelled_graph_id
        if graph_id is None or graph_id not in services.graphs:
            raise InvalidUpdate("The thread has no graph yet. Run one on it, or name one in its metadata.graph_id.")
        if not (as_input and access.may(Permission.RUN)):
            require_steering(access, services.policy, [graph_id], [])
        services.policy.require_use(access.caller, graph_id)
        return graph_id

    async def edit(
        self, access: ThreadAccess, steps: Steps, address: dict[str, Any], key: IdempotencyKey | None = None
    ) -> dict[str, Any]:
        """Returns the new checkpoint. One commit stores it, with the thread's summary and approvals."""
        services, steps = self._services, await self._at_turn_start(access, steps, address)
        as_input = _only_update(steps, address, START, INPUT) is not None
        # `get_client()` cannot steer. It may make those of its user's edits that turn out to steer nothing.
        plain = False
        if not as_input and (as_user := _with_users_permissions(access)) and _is_one_update(steps, address):
            access.require(Permission.RUN)
            access, plain = as_user, True
        steers = not (as_input or plain)
        graph_id = self.require_editing(access, as_input=as_input)
        if await services.drift.is_for_newer_replica(access.thread_id, graph_id):
            raise ForLaterDeploy
        fence = await self._threads.take_fence(access)
        if fence is None:
            raise ThreadBusy
        writer = ThreadWriter(services.committer, access.thread_id, fence)
        labels = services.drift.labels(graph_id) | {"user_id": access.caller.user_id}
        labels |= {} if steers else {AS_INPUT: True}
        saver = DraftSaver(services.checkpoints, writer, labels)
        saver.carry(STEERED.labels() if steers else {})
        try:
            origin = await self._states.origin(access, graph_id, address.get("checkpoint_id"))
            editor = blank_request(access, graph_id)
            if origin.actor.identity == editor.actor.identity:
                editor = dataclasses.replace(origin, actor=editor.actor, session_id=editor.session_id)
            use = reading_with(access, origin)
            async with services.graphs.open(graph_id, use, "threads.update", saver, reader=editor.actor) as graph:
                await services.drift.record_types(graph_id, graph)
                keys = {} if address["checkpoint_ns"] else dict(_sent_state(steps))
                if await services.drift.version_for(graph_id, keys) > services.drift.versions[graph_id]:
                    raise ForLaterDeploy
                ends = any(update.as_node == END for update in steps[0])
                await services.drift.check(
                    access.thread_id, graph_id, graph, address, keeps_results=ends, writer=writer
                )
                if not address["checkpoint_ns"]:
                    migrations = services.drift.migrations[graph_id]
                    steps = [[_with_current_names(update, migrations, graph) for update in step] for step in steps]
                records = await services.approvals.of_thread(access.thread_id)
                earlier = await services.approvals.pause_of(access.thread_id)
                start = await self._check(access, graph, steps, address, None if as_input else records)
                config = config_at(access.thread_id, reading_with(access, editor).configurable() | address)
                newest = await locate(graph, access.thread_id) if plain else None
                edited = with_input_keys_only(graph) if needs_other_people(services.policy.graph(graph_id)) else graph
                checkpoint = await _apply(
                    _starting_afresh(edited, saver) if as_input and start else edited, config, steps
                )
                position = await locate(graph, access.thread_id)
                assert position is not None
                if plain:
                    require_plain_edit(graph, steps[0][0].values, records, [newest, start], position)
                settlement = settle_edit(position, editor, earlier, records) if steers else Settlement.at(position)
                await services.cancel_children(writer)
                changes = writer.changes
                changes.state = settlement.thread_state(services.policy, saver.stored_json)
                changes.begin, changes.stamp = Begin(supersede=True), services.drift.stamp(graph_id)
                changes.key = key.row(dumps(checkpoint).decode()) if key else None
                if steers:
                    changes.audit.append(
                        audit.entry("steered", graph_id=graph_id, checkpoint_id=checkpoint["checkpoint_id"])
                    )
                await self._commit(saver, checkpoint)
                return checkpoint
        except FenceLost:
            raise ThreadBusy("A run or another edit took the thread first.") from None
        finally:
            writer.close()

    async def _at_turn_start(self, access: ThreadAccess, steps: Steps, address: dict[str, Any]) -> Steps:
        """From someone who may not steer, an edit that names no node acts as input at a turn's first checkpoint.

        So does that of `get_client()` on a new thread, where LangGraph itself takes it for input.
        """
        update = _only_update(steps, address, None)
        if update and access.graph_id is None and _with_users_permissions(access):
            return [[update.model_copy(update={"as_node": START})]]
        if update and "checkpoint_id" in address and not may_steer(access, self._services.policy, access.graph_id):
            reader = ThreadReader(self._services.checkpoints, access.thread_id)
            saved = await reader.aget_tuple(config_at(access.thread_id, address))
            if saved and saved.metadata.get("source") == "input":
                return [[update.model_copy(update={"as_node": START})]]
        return steps

    async def _check(
        self,
        access: ThreadAccess,
        graph: Graph,
        steps: Steps,
        address: dict[str, Any],
        steered: list[ApprovalRecord] | None,
    ) -> Position | None:
        """Returns the checkpoint that is edited. `steered` are the open approvals, if the edit steers."""
        newest = await locate(graph, access.thread_id)
        start = (
            await locate(graph, access.thread_id, address) if len(address) > 1 or address["checkpoint_ns"] else newest
        )
        if start is None and (address.get("checkpoint_id") or address["checkpoint_ns"]):
            raise CheckpointNotFound
        if steered is not None:
            require_steering(access, self._services.policy, {one.graph_id for one in (start, newest) if one}, steered)
        check_message_count(graph, _sent_state(steps))
        for update in steps[0]:
            if isinstance(update.values, dict) and not address["checkpoint_ns"]:
                check_values(graph, "values", update.values, start.snapshot.values if start else None)
        return start

    async def _commit(self, saver: DraftSaver, checkpoint: dict[str, Any]) -> None:
        try:
            await saver.writer.commit()
        except FenceLost:
            # A commit whose answer was lost is sent again, and finds the fence that it has ended itself.
            reader = ThreadReader(self._services.checkpoints, saver.thread_id)
            if await reader.aget_tuple(config_at(saver.thread_id, checkpoint)) is None:
                raise


def _only_update(steps: Steps, address: dict[str, Any], *as_nodes: str | None) -> Update | None:
    """The edit's only update, if it is made as one of these nodes."""
    return steps[0][0] if _is_one_update(steps, address) and steps[0][0].as_node in as_nodes else None


def _is_one_update(steps: Steps, address: dict[str, Any]) -> bool:
    """Whether the edit is a single update of plain values to the root graph."""
    match steps:
        case [[update]]:
            return update.command is None and not address["checkpoint_ns"]
    return False


def _with_users_permissions(access: ThreadAccess) -> ThreadAccess | None:
    """If `get_client()` has sent the request for a user who has `thread:approve`, the access that this user has."""
    call, caller = inner_call.get(), access.caller
    if call is None or not call.user_may_approve:
        return None
    return dataclasses.replace(
        access, caller=dataclasses.replace(caller, permissions=caller.permissions | {Permission.APPROVE})
    )


def _sent_state(steps: Steps) -> list[tuple[str, Any]]:
    sent = [update.command.update if update.command else update.values for step in steps for update in step]
    return [pair for values in sent if isinstance(values, dict) for pair in values.items()]


def _with_current_names(update: Update, migrations: Migrations, graph: Graph) -> Update:
    """A client may be older than a migration that renamed what it sends."""
    values, command = update.values, update.command
    if isinstance(values, dict):
        values = migrations.with_current_names(values, graph.channels)
    if command and command.update:
        command = command.model_copy(update={"update": migrations.with_current_names(command.update, graph.channels)})
    return update.model_copy(update={"values": values, "command": command})


def _starting_afresh(graph: Graph, saver: FencedSaver) -> Graph:
    afresh = copy.copy(graph)
    afresh.checkpointer = ClearedBeforeUpdate(saver)
    return afresh


async def _apply(graph: Graph, config: Any, steps: Steps) -> dict[str, Any]:
    try:
        return (
            checkpoint_json(await graph.abulk_update_state(config, [list(map(_for_graph, step)) for step in steps]))
            or {}
        )
    except GatewayError, FenceLost:
        raise
    except InvalidUpdateError as error:
        about_node = str(error).startswith(("Node ", "Ambiguous"))  # the others quote the values
        raise InvalidUpdate(f"{error}." if about_node else "values does not fit the graph's state.") from error
    except Exception as error:
        stack = "".join(traceback.format_tb(error.__traceback__))  # the error's own text may quote the values
        log.warning("state_edit_failed", error=type(error).__name__, stack=stack)
        raise InvalidUpdate(f"The graph refused the edit with {type(error).__name__}.") from error


def _for_graph(update: Update) -> StateUpdate:
    values: Any = Command(**vars(update.command)) if update.command else update.values
    return StateUpdate(values, update.as_node)
