"""A thread's state and history, as its graph reads them and as clients expect them."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import PregelTask, StateSnapshot

from threadgate.checkpoints.history import HistoryReader
from threadgate.checkpoints.reader import Checkpoints, ThreadReader, Upgrade
from threadgate.encoding import dumps
from threadgate.errors import GatewayError
from threadgate.langgraph_adapter.internals import DELTA_COUNTERS
from threadgate.langgraph_adapter.pending_work import is_state_field
from threadgate.logs import current_ids
from threadgate.project.graphs import FactoryFailed, Graph, Graphs
from threadgate.project.invocation import GraphRequest, Invocation, user_of
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import HistoryQuery
from threadgate.threads.origin import blank_request, origin_of

# In a checkpoint's metadata, and not for clients: the stamp of the graph that wrote it.
DEPLOY = "__deploy__"

_EMPTY = StateSnapshot({}, (), {}, None, None, None, (), ())


def config_at(thread_id: str, address: Mapping[str, Any] | None = None) -> RunnableConfig:
    return {"configurable": {"checkpoint_ns": "", **(address or {}), "thread_id": thread_id}}


def reading_with(access: ThreadAccess, request: GraphRequest) -> Invocation:
    ids = {
        "thread_id": access.thread_id,
        "session_id": access.caller.session_id,
        "request_id": current_ids().request_id,
        "graph_id": request.graph_id,
        "assistant_id": request.assistant_id,
    }
    return request.invocation(ids)


async def read_snapshot(graph: Graph, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
    try:
        return await graph.aget_state(config, subgraphs=subgraphs)
    except GatewayError:
        raise
    except Exception:
        # A reducer that refused a node's result fails again here. Naming the checkpoint leaves that result out.
        saved = await cast(BaseCheckpointSaver[Any], graph.checkpointer).aget_tuple(config)
        if saved is None:
            raise
        return await graph.aget_state(saved.config)


class States:
    def __init__(self, graphs: Graphs, checkpoints: Checkpoints, upgrades: Mapping[str, Upgrade]) -> None:
        self._graphs, self._checkpoints, self._upgrades = graphs, checkpoints, upgrades

    def open(
        self, access: ThreadAccess, graph_id: str, use: Invocation, saver: BaseCheckpointSaver[Any] | None = None
    ) -> AbstractAsyncContextManager[Graph]:
        saver = saver or ThreadReader(self._checkpoints, access.thread_id, upgrade=self._upgrades.get(graph_id))
        return self._graphs.open(graph_id, use, "threads.read", saver, reader=user_of(access.caller))

    @asynccontextmanager
    async def open_at(
        self,
        access: ThreadAccess,
        graph_id: str,
        checkpoint_id: str | None,
        saver: BaseCheckpointSaver[Any] | None = None,
    ) -> AsyncIterator[Graph]:
        """The graph that can read this checkpoint, or the newest."""
        origin = await self.origin(access, graph_id, checkpoint_id)
        async with AsyncExitStack() as stack:
            try:
                graph = await stack.enter_async_context(
                    self.open(access, graph_id, reading_with(access, origin), saver)
                )
            except FactoryFailed:  # a token that the pause has kept may have expired
                unpaused = await origin_of(self._checkpoints.db, access, graph_id, checkpoint_id, with_pause=False)
                if unpaused == origin:
                    raise
                use = reading_with(access, unpaused)
                graph = await stack.enter_async_context(self.open(access, graph_id, use, saver))
            yield graph

    async def origin(self, access: ThreadAccess, graph_id: str, checkpoint_id: str | None) -> GraphRequest:
        """The request to build the graph with, in order to read or edit this checkpoint or the newest."""
        if graph_id not in self._graphs or self._graphs.fixed(graph_id):
            return blank_request(access, graph_id)
        return await origin_of(self._checkpoints.db, access, graph_id, checkpoint_id)

    async def snapshot(
        self, access: ThreadAccess, address: Mapping[str, Any], subgraphs: bool = False
    ) -> StateSnapshot:
        (snapshot,) = await self._without_answered(access, [await self.as_stored(access, address, subgraphs)])
        return snapshot

    async def as_stored(
        self, access: ThreadAccess, address: Mapping[str, Any], subgraphs: bool = False
    ) -> StateSnapshot:
        """Reads a snapshot with every interrupt that its tasks raised, answered or not."""
        if access.graph_id is None:
            return _EMPTY
        async with self.open_at(access, access.graph_id, address.get("checkpoint_id")) as graph:
            snapshot = await read_snapshot(graph, config_at(access.thread_id, address), subgraphs=subgraphs)
            return await self._with_later_fields(access, graph, snapshot)

    def is_ahead(self, snapshot: StateSnapshot) -> bool:
        """Whether a later deploy wrote it, at a state_version that this replica does not have."""
        labels: dict[str, Any] = {**(snapshot.metadata or {})}
        return any(upgrade.is_ahead(labels) for upgrade in self._upgrades.values())

    async def _with_later_fields(self, access: ThreadAccess, graph: Graph, snapshot: StateSnapshot) -> StateSnapshot:
        """Adds the fields that only a later deploy's graph has, which this one would leave out in silence."""
        if not self.is_ahead(snapshot) or snapshot.config["configurable"].get("checkpoint_ns"):
            return snapshot
        saved = await ThreadReader(self._checkpoints, access.thread_id).aget_tuple(snapshot.config)
        if saved is None or not isinstance(snapshot.values, dict):
            return snapshot
        passed_over = {*graph.channels, *cast(dict[str, Any], saved.metadata).get(DELTA_COUNTERS, ())}
        held = saved.checkpoint["channel_values"]
        later = {name: value for name, value in held.items() if is_state_field(name) and name not in passed_over}
        return snapshot._replace(values=later | snapshot.values)

    async def history(self, access: ThreadAccess, query: HistoryQuery) -> list[StateSnapshot]:
        """The first page of what the query asks for. It has fewer than `limit` snapshots if they are large."""
        if access.graph_id is None:
            return []
        before = config_at(access.thread_id, {"checkpoint_id": query.before}) if query.before else None
        reader = HistoryReader(self._checkpoints, access.thread_id, upgrade=self._upgrades.get(access.graph_id))
        async with self.open_at(access, access.graph_id, query.address().get("checkpoint_id"), reader) as graph:
            history = graph.aget_state_history(
                config_at(access.thread_id, query.address()), filter=query.metadata, before=before, limit=query.limit
            )
            snapshots = []
            async with aclosing(cast(AsyncGenerator[StateSnapshot], history)):
                async for snapshot in history:
                    snapshots.append(await self._with_later_fields(access, graph, snapshot))
                    if reader.is_full:
                        break
        return await self._without_answered(access, snapshots)

    async def history_page(self, access: ThreadAccess, query: HistoryQuery) -> tuple[bytes, HistoryQuery | None]:
        """The first page as a JSON array, and the query for the rest if there may be any."""
        snapshots = await self.history(access, query)
        page, left = dumps([state_json(one, query.select) for one in snapshots]), query.limit - len(snapshots)
        if not (left and snapshots and snapshots[-1].parent_config):
            return page, None
        oldest = snapshots[-1].config["configurable"]["checkpoint_id"]
        return page, query.model_copy(update={"limit": left, "before": oldest})

    async def _without_answered(self, access: ThreadAccess, snapshots: list[StateSnapshot]) -> list[StateSnapshot]:
        """Removes answered interrupts. LangGraph keeps them for ever, and a frontend would offer them again."""
        if not (asked := [one.id for snapshot in snapshots for one in snapshot.interrupts]):
            return snapshots
        rows = await self._checkpoints.db.fetch(
            """
            SELECT interrupt_id FROM approvals WHERE thread_id = %(thread_id)s AND interrupt_id = ANY (%(asked)s)
            GROUP BY 1
            HAVING bool_or(status IN ('approved', 'rejected', 'answered')) AND NOT bool_or(status = 'pending')
            """,
            {"thread_id": access.thread_id, "asked": asked},
        )
        answered = {row["interrupt_id"] for row in rows}
        return [_without(answered, snapshot) for snapshot in snapshots]


def _without(answered: set[str], snapshot: StateSnapshot) -> StateSnapshot:
    tasks = tuple(
        task._replace(
            interrupts=tuple(one for one in task.interrupts if one.id not in answered and task.result is None),
            state=_without(answered, task.state) if isinstance(task.state, StateSnapshot) else task.state,
        )
        for task in snapshot.tasks
    )
    return snapshot._replace(tasks=tasks, interrupts=tuple(one for task in tasks for one in task.interrupts))


def checkpoint_json(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns only the checkpoint's address, because the rest of a config may hold secrets."""
    if not config:
        return None
    address = config["configurable"]
    return {
        key: address[key] for key in ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map") if key in address
    }


def state_json(snapshot: StateSnapshot, select: list[str] | None = None) -> dict[str, Any]:
    checkpoint = checkpoint_json(snapshot.config) if snapshot.created_at else None
    parent = checkpoint_json(snapshot.parent_config)
    state = {
        "values": snapshot.values,
        "next": snapshot.next,
        "tasks": [_task_json(task) for task in snapshot.tasks],
        "interrupts": snapshot.interrupts,
        "metadata": snapshot.metadata and {key: one for key, one in snapshot.metadata.items() if key != DEPLOY},
        "created_at": snapshot.created_at,
        "checkpoint": checkpoint,
        "parent_checkpoint": parent,
        "checkpoint_id": checkpoint and checkpoint["checkpoint_id"],
        "parent_checkpoint_id": parent and parent["checkpoint_id"],
    }
    if not select:
        return state
    selected = {field: state[field] for field in select if field in state}
    keys = [field.removeprefix("values.") for field in select if field.startswith("values.")]
    if keys and "values" not in selected and isinstance(snapshot.values, dict):
        selected["values"] = {key: snapshot.values[key] for key in keys if key in snapshot.values}
    return selected


def _task_json(task: PregelTask) -> dict[str, Any]:
    nested = task.state if isinstance(task.state, StateSnapshot) else None
    return {
        "id": task.id,
        "name": task.name,
        "path": task.path,
        "error": task.error,
        "interrupts": task.interrupts,
        "checkpoint": None if nested else checkpoint_json(cast(RunnableConfig | None, task.state)),
        "state": state_json(nested) if nested else None,
        "result": task.result,
    }
