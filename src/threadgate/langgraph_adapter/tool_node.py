"""Gives each call of a `ToolNode` its own answers and its own stored result.

A ToolNode runs all the calls of a message in one task. When one of them interrupts, stock LangGraph later runs them all
again, and hands out answers in the order in which the tools happen to ask. An approved tool would run twice, or get
the answer that was meant for another.
"""

import contextvars
import dataclasses
import functools
import json
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import (
    CONF,
    CONFIG_KEY_CALL,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_SCRATCHPAD,
    NS_SEP,
    PUSH,
)
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.prebuilt import tool_node
from langgraph.pregel._algo import _scratchpad
from langgraph.pregel._loop import PregelLoop
from langgraph.types import Interrupt, PregelExecutableTask, _interrupt_id

from threadgate.langgraph_adapter.answers import checking_values, give_new_ids
from threadgate.langgraph_adapter.door import Door, door_for
from threadgate.langgraph_adapter.internals import CONFIG_KEY_RESUME_MAP, CONFIG_KEY_SEND, INTERRUPT, RESUME, RETURN
from threadgate.langgraph_adapter.loops import SubgraphRejected, namespace_of
from threadgate.langgraph_adapter.tasks import UNGUARDED_CALL

_CALL = "__threadgate_tool_call"
# The channel of a write that keeps the number under which a call's subgraph stores its checkpoints.
_SUBGRAPH = "__subgraph__"
# The channel of a write that keeps the `Command(graph=PARENT)` with which a call's subgraph ended.
_HAND_OFF = "__hand_off__"
_stock_configs = tool_node._configs_for_tool_calls
_stock_run_one, _stock_arun_one = tool_node.ToolNode._run_one, tool_node.ToolNode._arun_one


class _ToolCall:
    """One call, as a task of its own that runs inside its node's and appears in no stream."""

    def __init__(
        self, door: Door, loop: PregelLoop, node: PregelExecutableTask, name: str, group: list[_ToolCall]
    ) -> None:
        self.id = str(uuid.uuid5(uuid.UUID(node.id), name))
        self.group = group
        self.ended = False
        self.pause: BaseException | None = None
        self._door, self._loop, self._node = door, loop, node
        self._namespace = f"{namespace_of(node)}{NS_SEP}{self.id}"
        writes = loop.checkpoint_pending_writes
        self.results = [one[1:] for one in writes if one[0] == self.id and one[1] in (RETURN, _HAND_OFF)]
        self._subgraphs = [one[2][1] for one in writes if one[1] == _SUBGRAPH and one[2][0] == self.id]
        self._answered = False

    def with_own_answers(self, config: RunnableConfig) -> RunnableConfig:
        given = config[CONF]
        self._shared, self._send = given[CONFIG_KEY_SCRATCHPAD], given[CONFIG_KEY_SEND]
        for _ in self._subgraphs:
            self._shared.subgraph_counter()
        # With no stored write, LangGraph would not look at the answers.
        writes = self._loop.checkpoint_pending_writes or [(self.id, "", None)]
        answers, step, stop = given.get(CONFIG_KEY_RESUME_MAP), self._shared.step, self._shared.stop
        own = _scratchpad(None, writes, self.id, self._namespace, answers, step, stop)
        own = checking_values(self._door, own, self._namespace)
        self._own = dataclasses.replace(own, subgraph_counter=self._subgraph_numbers().__next__)
        changed = {CONFIG_KEY_SCRATCHPAD: self._own, CONFIG_KEY_SEND: self._write, _CALL: self}
        # `once` and `child_thread` know a task by this id, and must not take one call for another.
        changed[CONFIG_KEY_RUNTIME] = given[CONFIG_KEY_RUNTIME].patch_execution_info(task_id=self.id)
        config = cast(RunnableConfig, {**config, CONF: given | changed})
        # The id of a `@task` that the tool calls is made from this path.
        self._task = dataclasses.replace(self._node, id=self.id, path=(PUSH, self.id, True), config=config)
        call = given[UNGUARDED_CALL]
        config[CONF][CONFIG_KEY_CALL] = functools.partial(call.func, weakref.ref(self._task), **call.keywords)
        return config

    @contextmanager
    def running(self) -> Iterator[None]:
        """The node ends with its first exception. So a call that pauses waits, and the last to end raises for all."""
        try:
            with self._asking_as_itself():
                yield
        except (GraphBubbleUp, SubgraphRejected) as pause:
            self.pause = pause
            if isinstance(pause, ParentCommand) and not self.results:
                self._loop.put_writes(self.id, [(_HAND_OFF, pause.args[0])])
        finally:
            self.ended = True
        if all(one.ended for one in self.group) and (pauses := [one.pause for one in self.group if one.pause]):
            raise min(pauses, key=lambda one: isinstance(one, ParentCommand))  # a hand-off must not skip a gate

    @contextmanager
    def _asking_as_itself(self) -> Iterator[None]:
        var_child_runnable_config.set(self._task.config)  # for a wrapper that calls interrupt()
        try:
            yield
        except GraphInterrupt as pause:
            stock_id = _interrupt_id(namespace_of(self._node), len(self._own.resume))
            own_id = _interrupt_id(self._namespace, len(self._own.resume))
            raised = [
                Interrupt(one.value, own_id, response_schema=one.response_schema) if one.id == stock_id else one
                for one in pause.args[0]
            ]
            pause.args = (tuple(raised),)
            give_new_ids(self._door, pause)
            if self._answered:
                self._loop.put_writes(self.id, [(INTERRUPT, list(pause.args[0])), (RESUME, self._own.resume)])
            raise

    def kept(self) -> Any:
        channel, result = self.results[0]
        if channel == _HAND_OFF:
            raise ParentCommand(result)
        return result

    def keep(self, result: Any) -> Any:
        self._loop.put_writes(self.id, [(RETURN, result)])
        return result

    def _write(self, writes: Iterable[tuple[str, Any]]) -> None:
        for channel, value in writes:
            if channel == RESUME:
                self._answered = True
            else:
                self._send([(channel, value)])

    def _subgraph_numbers(self) -> Iterator[int]:
        """Yield the numbers of this call's subgraphs: first the stored ones, then new ones, which it stores.

        A call keeps its numbers, although the calls that took the others may not run again.
        """
        yield from sorted(self._subgraphs)
        while True:
            number = self._shared.subgraph_counter()
            self._loop.put_writes(str(uuid.uuid5(uuid.UUID(self.id), str(number))), [(_SUBGRAPH, [self.id, number])])
            yield number


def configs_for_tool_calls(config: RunnableConfig, tool_calls: list[Any]) -> list[RunnableConfig]:
    if _CALL in config.get(CONF, {}):  # a ToolNode of a graph that runs inside a tool
        config = cast(RunnableConfig, {**config, CONF: config[CONF] | {_CALL: None}})
    configs, door = _stock_configs(config, tool_calls), door_for(config)
    call = config.get(CONF, {}).get(UNGUARDED_CALL)
    if len(tool_calls) < 2 or door is None or call is None:
        return configs
    node, loop = call.args[0](), call.keywords["schedule_task"].__self__
    if loop.checkpointer is not door.saver:
        return configs
    group: list[_ToolCall] = []
    attempt = config[CONF][CONFIG_KEY_RUNTIME].execution_info.node_attempt
    for one in tool_calls:
        # A node may call a ToolNode many times, with a model that numbers its calls from 0 each time.
        name = json.dumps([one["id"], one["name"], one["args"]], skipkeys=True, default=lambda _: None)
        loop.tool_calls_seen[key := f"{node.id} {attempt} {name}"] += 1
        group.append(_ToolCall(door, loop, node, f"{name} {loop.tool_calls_seen[key]}", group))
    return [one.with_own_answers(config) for one, config in zip(group, configs, strict=True)]


def run_one(self: tool_node.ToolNode, tool_call: Any, input_type: Any, runtime: Any) -> Any:
    call: _ToolCall | None = runtime.config.get(CONF, {}).get(_CALL)
    if call is None:
        return _stock_run_one(self, tool_call, input_type, runtime)

    def run() -> Any:
        with call.running():
            return call.kept() if call.results else call.keep(_stock_run_one(self, tool_call, input_type, runtime))

    return contextvars.copy_context().run(run)


async def arun_one(self: tool_node.ToolNode, tool_call: Any, input_type: Any, runtime: Any) -> Any:
    call: _ToolCall | None = runtime.config.get(CONF, {}).get(_CALL)
    if call is None:
        return await _stock_arun_one(self, tool_call, input_type, runtime)
    with call.running():
        return call.kept() if call.results else call.keep(await _stock_arun_one(self, tool_call, input_type, runtime))
