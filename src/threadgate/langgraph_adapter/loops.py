"""LangGraph's loop, changed so that it goes on from a stored checkpoint only as far as the run's door allows.

Stock LangGraph passes a breakpoint on any resume, keeps deferred nodes and joins through new input, and cannot drop one
task. Without a door, as in a graph that runs outside the gateway's runs, nothing is gated.
"""

import hashlib
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, cast, override

from langgraph._internal._config import patch_configurable
from langgraph._internal._constants import (
    CONF,
    CONFIG_KEY_CHECKPOINT_MAP,
    CONFIG_KEY_CHECKPOINT_NS,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_TASK_ID,
    NS_END,
    NS_SEP,
    PULL,
    PUSH,
)
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.constants import START
from langgraph.errors import GraphDrained, GraphInterrupt, ParentCommand
from langgraph.pregel._algo import should_interrupt
from langgraph.pregel._loop import AsyncPregelLoop, SyncPregelLoop
from langgraph.types import All, Command, Interrupt, PregelExecutableTask

from threadgate.errors import SchemaDrift
from threadgate.langgraph_adapter import failures
from threadgate.langgraph_adapter.cache import ScopedCache
from threadgate.langgraph_adapter.callers import CALLER, caller_of
from threadgate.langgraph_adapter.door import AT_BREAKPOINT, REJECTED, Door, NotApproved, Stop, door_for
from threadgate.langgraph_adapter.internals import ERROR, INTERRUPT, MISSING, NO_WRITES, NULL_TASK_ID, RESUME, TASKS
from threadgate.langgraph_adapter.pending_work import has_pending_work, is_of_other_nodes, is_trigger, keys_held
from threadgate.langgraph_adapter.topology import nodes_behind
from threadgate.langgraph_adapter.validation import MendingLoop

# The one write of a task that was rejected. To LangGraph it is a task that finished with no output.
DROPPED = (NO_WRITES, REJECTED)
# The channel of a write that says that its checkpoint's breakpoint has been passed.
_PASSED = "__passed__"
# Takes the place of an interrupt that has been answered. Like any interrupt, it is stored only with the pause.
_ASKS_NOTHING = (INTERRUPT, ())
# In a task's config, with its id: a `Command(graph=PARENT)` would cut its step short, so it is kept as its result.
HOLDS_HAND_OFF = "__pregel_holds_hand_off"
_REASON = "The graph stopped at a breakpoint."
_OTHER_SUBGRAPH = (
    "The node {} has called another subgraph than before its pause, or that subgraph has changed."
    " A node must call the same subgraphs in the same order each time. New input starts afresh."
)


class SubgraphRejected(BaseException):
    """A subgraph has done all that it can after a rejection. The node that called it is dropped in turn.

    Like a cancellation it escapes `except Exception`, or that node would go on as if it had been approved.
    """


class _NothingToStore:
    """LangGraph waits for each step's checkpoint even in a subgraph with `checkpointer=False`, which has none."""

    def result(self) -> None:
        return None

    def __await__(self) -> Iterator[None]:
        return iter(())


def namespace_of(task: PregelExecutableTask) -> str:
    return cast(str, task.config[CONF][CONFIG_KEY_CHECKPOINT_NS])


def is_call(task: PregelExecutableTask) -> bool:
    """Whether a node started this task by calling a `@task`."""
    return task.path[0] == PUSH and task.path[-1] is True


def _was_dropped(task: PregelExecutableTask) -> bool:
    return bool(task.writes) and task.writes[-1][0] == NO_WRITES and DROPPED in task.writes


class _GatedLoop(MendingLoop):
    _door: Door | None = None
    _resuming = _forked = _left_work = _shares_start = False
    _rejected: frozenset[str] = frozenset()
    _behind_rejected: frozenset[str] = frozenset()

    @override
    def _first(self, *, input_keys: str | Sequence[str], updated_channels: set[str] | None) -> set[str] | None:
        door = door_for(self.config)
        if self.checkpointer is None:
            self._put_checkpoint_fut = cast(Any, _NothingToStore())
        if door and self.cache is not None:
            self.cache = ScopedCache(self.cache, door)
        if door is None or self.checkpointer is not door.saver:
            return super()._first(input_keys=input_keys, updated_channels=updated_channels)
        self._door, self._resuming = door, True  # until `_put_checkpoint` sees new input
        self.interrupt_before, self.interrupt_after = map(self._by_name, (self.interrupt_before, self.interrupt_after))
        self.tool_calls_seen: Counter[str] = Counter()
        is_anothers = door.distrusts(self.checkpoint_metadata)
        if is_anothers and self.is_nested:  # with `checkpointer=True`, its memory goes by the name of its node alone
            door.require_input_keys(keys_held(self.checkpoint, self.channels))
        caller = caller_of(self.config)
        is_memory = caller is not None and not self._keep_calls_apart(door, caller)
        self._stored = dict[str, Any](self.checkpoint_metadata), list(self.checkpoint_pending_writes)
        if door.steering and (self.input is None or isinstance(self.input, Command)):
            self._stored[0].pop(REJECTED, None)
        self._left_work = has_pending_work(self.checkpoint) or any(one[0] == NULL_TASK_ID for one in self._stored[1])
        self._left_work |= is_anothers  # it may have filled half of a join that has the same name here
        updated = super()._first(input_keys=input_keys, updated_channels=updated_channels)
        if self._resuming and self.is_nested and (not is_memory or has_pending_work(self.checkpoint)):
            if is_of_other_nodes(self.checkpoint, self.nodes):  # it would find nothing to do, and end with no gate
                raise SchemaDrift(_OTHER_SUBGRAPH.format("/".join(self._path())))
            if is_memory:
                self._take_over(door)
        if self._resuming:
            self._require_authority(door)
            self._reject(door, self._stored[0].get(REJECTED, ()))
            if not door.approved_retry:
                door.earlier_failures.update(one[2] for one in self._stored[1] if one[1] == failures.FAILURE)
        return updated

    def _by_name(self, nodes: All | Sequence[str]) -> Sequence[str]:
        """LangGraph's "*" passes tasks with the tag `langsmith:hidden`, which a client can give to all of them."""
        return [name for name in self.nodes if name != START] if nodes == "*" else nodes

    @override
    def _suppress_interrupt(self, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
        door = self._door
        if door and door.stopped_callers:
            self._keep_answers(door)
        if door and not self.is_nested and isinstance(error, GraphInterrupt | GraphDrained) and door.is_gated():
            for task_id, failure in list(door.failures.items()):
                write = failures.FAILURE, [task_id, failures.describe(failure)]
                self.put_writes(str(uuid.uuid5(uuid.UUID(task_id), failures.FAILURE)), [write])
        return super()._suppress_interrupt(kind, error, traceback)

    def _keep_answers(self, door: Door) -> None:
        """LangGraph stores a task's answers with its next interrupt, and a subgraph's breakpoint brings none."""
        for task in list(self.tasks.values()):
            if task.id in door.stopped_callers and (given := [one for one in task.writes if one[0] == RESUME]):
                self.put_writes(task.id, [_ASKS_NOTHING, given[-1]])

    @override
    def output_writes(self, task_id: str, writes: Sequence[tuple[str, Any]], *, cached: bool = False) -> None:
        if writes[0] is not _ASKS_NOTHING:
            super().output_writes(task_id, writes, cached=cached)

    @override
    def _put_checkpoint(self, metadata: CheckpointMetadata) -> None:
        if (door := self._door) and metadata is not self.checkpoint_metadata:
            labels = cast(dict[str, Any], metadata)
            if labels["source"] == "input":
                self._resuming = False
                self._forget_earlier_turn()
                if self._shares_start:
                    self._delta_channels_forced_snapshot.update(self._delta_channel_names)
            elif labels["source"] == "fork":
                self._forked = True
                self._require_authority(door)  # before the fork is stored, since it would not say that it needs any
                labels |= {key: self._stored[0][key] for key in (AT_BREAKPOINT, REJECTED) if key in self._stored[0]}
            else:
                self._label_step(door, labels)
        super()._put_checkpoint(metadata)

    @override
    def tick(self) -> bool:
        if (door := self._door) is None:
            return super().tick()
        try:
            more = self._resume(door) if self._resuming else super().tick()
        except GraphInterrupt:
            self._report_breakpoint(door)
            raise
        if self.status == "draining":
            door.drained = True
        elif self.status == "done" and self._rejected and self.is_nested:
            self._drop_caller(door)
        return more

    @override
    def after_tick(self) -> None:
        if self._door and self.is_nested:
            self._hand_off(self._door)
        try:
            super().after_tick()
        except GraphInterrupt:
            if self._door:
                self._report_breakpoint(self._door)
            raise

    @override
    def put_writes(self, task_id: str, writes: Sequence[tuple[str, Any]], *, cached: bool = False) -> None:
        if (door := self._door) and writes and writes[0][0] == INTERRUPT:
            task = self.tasks.get(task_id)
            if task and not is_call(task):  # a `@task` hands its interrupt on to its node
                self._report_interrupts(door, task, writes[0][1])
        super().put_writes(task_id, writes, cached=cached)

    @override
    def _prepare_tasks_and_emit_checkpoint(self) -> None:
        super()._prepare_tasks_and_emit_checkpoint()
        if behind := self._behind_rejected:  # a Send brings its own input, from a branch that was not rejected
            self.tasks = {key: one for key, one in self.tasks.items() if one.path[0] != PULL or one.name not in behind}
        if self._door and self.is_nested and (len(self.tasks) > 1 or self._rejected or self.interrupt_after):
            for task in self.tasks.values():
                task.config[CONF][HOLDS_HAND_OFF] = task.id

    @override
    def _resume_error_handlers_if_applicable(self) -> None:
        """Also restore a finished error handler's writes, or LangGraph would run it again at each resume."""
        known = set(self.tasks)
        super()._resume_error_handlers_if_applicable()
        if self._door:
            self._reapply_writes_to_succeeded_nodes({key: one for key, one in self.tasks.items() if key not in known})

    def _drop_caller(self, door: Door) -> NoReturn:
        door.dropped_callers.add(self.config[CONF][CONFIG_KEY_TASK_ID])
        raise SubgraphRejected

    def _hand_off(self, door: Door) -> None:
        """Leave the subgraph for a `Command(graph=PARENT)` that was held until every gate of its step was decided."""
        tasks = list(self.tasks.values())
        held = [
            (one, value)
            for one in tasks
            for channel, value in one.writes
            if channel == NO_WRITES and isinstance(value, Command)
        ]
        if not held:
            return
        (task, command), stop_id = held[0], self._breakpoint_id("after")
        if self._rejected or door.rejects(namespace_of(task)) or any(_was_dropped(one) for one in tasks):
            self._drop_caller(door)
        stops_after = any(one.name in self.interrupt_after for one in tasks)
        was_asked = any(write[:2] == (task.id, NO_WRITES) for write in self._stored[1])
        if stops_after and not (was_asked and door.passes(stop_id)):
            interrupt = Interrupt({"reason": _REASON, "next": list(self._path()[-1:])}, stop_id)
            door.stops[stop_id] = Stop(interrupt, (*self._path(), task.name), (namespace_of(task),), is_breakpoint=True)
            raise GraphInterrupt
        raise ParentCommand(command)

    def _keep_calls_apart(self, door: Door, caller: str) -> bool:
        """Whether this call owns the checkpoint. With `checkpointer=True`, another call's is only taken as memory."""
        parents = self.config[CONF].get(CONFIG_KEY_CHECKPOINT_MAP, {})
        is_first = door.first_callers.setdefault(self.checkpoint["id"], caller) == caller
        if self.config[CONF].get(CONFIG_KEY_CHECKPOINT_NS) in parents:  # the request names this checkpoint
            is_own = is_first
        elif CALLER in self.checkpoint_metadata:
            is_own = self.checkpoint_metadata.get(CALLER) == caller
        else:  # adopted, or stored by an earlier release
            is_own = is_first and parents.items() <= self.checkpoint_metadata.get("parents", {}).items()
        if not is_own:
            self.config = patch_configurable(self.config, {CONFIG_KEY_RESUMING: False})
        # A DeltaChannel is rebuilt from the writes on a checkpoint's ancestors, so two calls must not share those.
        self._shares_start = not is_first or has_pending_work(self.checkpoint)
        self._loaded_latest &= not self._shares_start
        return is_own

    def _take_over(self, door: Door) -> None:
        """A call with no input goes on with another call's work in a fork of its own, where the gates ask anew."""
        if not door.may_take_over(self._stored[0]):
            raise NotApproved
        self.checkpoint_pending_writes, self._stored = [], (self._stored[0], [])
        self._delta_channels_forced_snapshot.update(self._delta_channel_names)
        self._put_checkpoint({"source": "fork"})

    def _require_authority(self, door: Door) -> None:
        triggers = (self.channels.get(name) for name in (*self.trigger_to_nodes, TASKS))
        if any(channel is not None and channel.is_available() for channel in triggers):
            metadata, writes = self._stored
            if not door.may_go_on(metadata, writes, self._messages(), forking=self._forked):
                raise NotApproved

    def _forget_earlier_turn(self) -> None:
        """Empty the deferred nodes and joins that an unfinished or gated turn left. They would fire in this one."""
        if self._left_work or "approved" in self._stored[0] or REJECTED in self._stored[0]:
            channels, versions = cast(dict[str, Any], self.channels), self.checkpoint["channel_versions"]
            for name in filter(is_trigger, list(versions)):
                versions[name] = self.checkpointer_get_next_version(versions[name], None)
                if name in channels:
                    channels[name] = channels[name].from_checkpoint(MISSING)

    def _label_step(self, door: Door, labels: dict[str, Any]) -> None:
        tasks = self.tasks.values()
        self._reject(door, [one.name for one in tasks if _was_dropped(one)])
        if self._rejected:
            labels[REJECTED] = sorted(self._rejected)
        if self.interrupt_after and should_interrupt(self.checkpoint, self.interrupt_after, tasks):
            labels[AT_BREAKPOINT] = True
        if not self.is_nested:
            door.failures.clear()
            door.step_finished(self._messages())

    def _reject(self, door: Door, names: Sequence[str]) -> None:
        if names:
            self._rejected |= set(names)
            if not self.is_nested:
                door.rejected_nodes = self._rejected
            channels: Any = self.channels
            self._behind_rejected = frozenset(nodes_behind(self._rejected, self.nodes, channels, self.trigger_to_nodes))

    def _resume(self, door: Door) -> bool:
        """The first tick from a stored checkpoint."""
        self._resuming = False
        passed = not self._forked and any(one[1] in (_PASSED, INTERRUPT, ERROR) for one in self._stored[1])
        passing = not passed and door.passes(self._breakpoint_id())
        # LangGraph marks only this graph's channels as seen. One that another graph or an earlier deploy
        # left would count as news at every resume, and the breakpoint would ask for ever.
        self.checkpoint["versions_seen"][INTERRUPT] = dict(self.checkpoint["channel_versions"])
        if not passed and not passing:
            if self._stored[0].get(AT_BREAKPOINT):
                self.status = "interrupt_after"
                self._prepare_tasks_and_emit_checkpoint()
                if self.tasks or self.is_nested:
                    raise GraphInterrupt
            if self.interrupt_before:
                self.checkpoint["versions_seen"][INTERRUPT] = {}  # LangGraph has just marked it as seen
        more = super().tick()
        for task in self.tasks.values() if more else ():
            if not task.writes and door.rejects(namespace_of(task)):
                task.writes.append(DROPPED)
                self.put_writes(task.id, task.writes)
        if passing and self.status != "draining":
            self.put_writes(str(uuid.uuid5(uuid.UUID(self.checkpoint["id"]), _PASSED)), [(_PASSED, True)])
        return more

    def _report_breakpoint(self, door: Door) -> None:
        tasks = list(self.tasks.values())
        if self.status == "interrupt_before":
            tasks = should_interrupt(self.checkpoint, self.interrupt_before, tasks)
        if tasks or self.is_nested:
            nodes = list(dict.fromkeys(task.name for task in tasks))
            interrupt = Interrupt({"reason": _REASON, "next": nodes or list(self._path()[-1:])}, self._breakpoint_id())
            path = (*self._path(), *nodes[:1])
            door.stops[interrupt.id] = Stop(interrupt, path, tuple(map(namespace_of, tasks)), is_breakpoint=True)

    def _report_interrupts(self, door: Door, task: PregelExecutableTask, interrupts: Sequence[Interrupt]) -> None:
        namespace = namespace_of(task)
        for interrupt in interrupts:  # the innermost graph reports it first
            door.stops.setdefault(interrupt.id, Stop(interrupt, (*self._path(), task.name), (namespace,)))
            if not self.is_nested:  # an error handler's namespace starts with that of the task that failed
                door.root_tasks[interrupt.id] = namespace.split(NS_SEP)[0].rpartition(NS_END)[2]

    def _path(self) -> tuple[str, ...]:
        return tuple(part.partition(NS_END)[0] for part in self.checkpoint_ns if not part.isdigit())

    def _breakpoint_id(self, *which: str) -> str:
        return hashlib.sha256(ascii((self.checkpoint_ns, self.checkpoint["id"], *which)).encode()).hexdigest()[:32]

    def _messages(self) -> Any:
        channel = self.channels.get("messages")
        return channel.get() if channel is not None and channel.is_available() else None


class GatedAsyncLoop(_GatedLoop, AsyncPregelLoop):
    @override
    def _first(self, **options: Any) -> set[str] | None:
        updated = super()._first(**options)
        if self._door and self.is_nested:
            self._door.open_subgraphs[id(self)] = self.config[CONF].get(CONFIG_KEY_TASK_ID, "")
        return updated

    @override
    async def __aexit__(self, *error: Any) -> bool | None:
        try:
            return await super().__aexit__(*error)
        finally:
            # A bound method of the loop itself. That cycle would keep the run's whole state until the next collection.
            self._checkpointer_put_after_previous = None
            if self._door:
                self._door.open_subgraphs.pop(id(self), None)


class GatedSyncLoop(_GatedLoop, SyncPregelLoop):
    pass
