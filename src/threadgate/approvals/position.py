"""Where a thread stands: one checkpoint, as its graph reads it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Interrupt, StateSnapshot

from threadgate.approvals.authority import Authority, needed_at
from threadgate.langgraph_adapter.internals import ERROR, INTERRUPT, NULL_TASK_ID, RETURN
from threadgate.langgraph_adapter.pending_work import has_pending_work
from threadgate.project.graphs import Graph
from threadgate.threads.state import config_at, read_snapshot
from threadgate.threads.tool_calls import messages_of, open_tool_calls


@dataclass(frozen=True, slots=True)
class AskingTask:
    """An unfinished task with a stored interrupt."""

    interrupt: Interrupt
    # The names of the subgraph nodes around it, and its own.
    path: tuple[str, ...]
    root_task_id: str


@dataclass(frozen=True, slots=True)
class Position:
    snapshot: StateSnapshot
    saved: CheckpointTuple

    @property
    def checkpoint_id(self) -> str:
        return self.saved.checkpoint["id"]

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.saved.metadata

    @property
    def graph_id(self) -> str | None:
        """The graph that wrote the checkpoint."""
        return self.metadata.get("graph_id")

    @property
    def has_command(self) -> bool:
        """Whether a `goto` or an `update` is stored on the checkpoint. Going on from it applies that again."""
        return any(task_id == NULL_TASK_ID for task_id, _, _ in self._writes)

    @property
    def has_results(self) -> bool:
        """Whether part of the step has been done, which a fork would do again."""
        in_subgraph = any(isinstance(task.state, StateSnapshot) for task in self.snapshot.tasks)
        return in_subgraph or any(channel not in (INTERRUPT, ERROR) for _, channel, _ in self._writes)

    @property
    def has_work(self) -> bool:
        return bool(self.snapshot.tasks) or self.has_command

    @property
    def has_work_of_any_graph(self) -> bool:
        """Whether work is pending, even if the checkpoint was read through another graph, which may see no task."""
        return self.has_work or has_pending_work(self.saved.checkpoint)

    @property
    def next_nodes(self) -> list[str]:
        """The unfinished nodes, and in place of a subgraph that is under way, its own."""
        return list(dict.fromkeys(path[-1] for _, path, _ in _waiting_tasks(self.snapshot)))

    def authority(self, *, forking: bool = False) -> Authority | None:
        """The authority that going on from here takes."""
        if not self.has_work:
            return None
        # As the door sees them: before the results of the step's finished tasks.
        stored = self.saved.checkpoint["channel_values"].get("messages")
        messages = stored if isinstance(stored, list) else messages_of(self.snapshot.values)
        return needed_at(self.metadata, self._writes, messages, forking=forking)

    def asking_tasks(self) -> list[AskingTask]:
        return [
            AskingTask(interrupt, path, root_task_id)
            for task, path, root_task_id in _waiting_tasks(self.snapshot)
            for interrupt in task.interrupts
        ]

    def task_that_asked(self, interrupt_id: str) -> str:
        """The id of the root graph's task that has this interrupt stored."""
        tasks = {task.id for task in self.snapshot.tasks}
        asked = [
            task_id
            for task_id, channel, value in self._writes
            if channel == INTERRUPT and any(one.id == interrupt_id for one in value)
        ]
        return next((task_id for task_id in asked if task_id in tasks), self.first_task_id)

    @property
    def first_task_id(self) -> str:
        return self.snapshot.tasks[0].id if self.snapshot.tasks else NULL_TASK_ID

    @property
    def has_open_tool_calls(self) -> bool:
        return bool(open_tool_calls(messages_of(self.snapshot.values)))

    def finished_messages(self) -> list[Any]:
        """The conversation, and the results of tool calls whose node has not finished."""
        returned = [value for _, channel, value in self._writes if channel == RETURN and isinstance(value, ToolMessage)]
        return messages_of(self.snapshot.values) + returned

    @property
    def _writes(self) -> list[Any]:
        return self.saved.pending_writes or []


def _waiting_tasks(snapshot: StateSnapshot, path: tuple[str, ...] = (), root: str | None = None) -> Iterator[Any]:
    for task in snapshot.tasks:
        if task.result is not None:
            continue
        if isinstance(task.state, StateSnapshot) and task.state.tasks:
            yield from _waiting_tasks(task.state, (*path, task.name), root or task.id)
        else:
            yield task, (*path, task.name), root or task.id


async def locate(graph: Graph, thread_id: str, address: Mapping[str, Any] | None = None) -> Position | None:
    """The newest checkpoint, or the one at `address`."""
    config = config_at(thread_id, address)
    saved = await cast(BaseCheckpointSaver[Any], graph.checkpointer).aget_tuple(config)
    return saved and Position(await read_snapshot(graph, config, subgraphs=True), saved)
