"""The one place where LangGraph starts a task: a node, a `@task`, a Send or an error handler, in any subgraph."""

import asyncio
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph._internal._constants import CONF, CONFIG_KEY_CALL, CONFIG_KEY_SCRATCHPAD, NS_SEP
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.pregel import _retry
from langgraph.types import PregelExecutableTask, interrupt

from threadgate.langgraph_adapter import answers, failures
from threadgate.langgraph_adapter.door import Door, door_for
from threadgate.langgraph_adapter.internals import NO_WRITES
from threadgate.langgraph_adapter.loops import DROPPED, HOLDS_HAND_OFF, SubgraphRejected, is_call, namespace_of

MIDDLEWARE_MODULE = "langchain.agents.middleware.human_in_the_loop"
# A copy of CONFIG_KEY_CALL, which leads to the task and its loop. A node's `timeout` hides that one in a closure.
UNGUARDED_CALL = "__pregel_unguarded_call"
_POLL_SECONDS, _MOST_IDLE_SECONDS = 0.01, 2


async def arun_through_door(task: PregelExecutableTask, *arguments: Any, **options: Any) -> Any:
    door = door_for(task.config)
    if door is None or _needs_no_door(door, task):
        return await _retry.arun_with_retry(task, *arguments, **options)
    await door.enter(task.config[CONF])
    with _watching(door, task):
        if failure := door.earlier_failures.pop(task.id, None):
            raise await failures.rebuild_in_time(failure)
        try:
            return await _retry.arun_with_retry(task, *arguments, **_with_own_call(options))
        except GraphInterrupt:
            await _let_subgraphs_stop(door, task)
            raise


def run_through_door(task: PregelExecutableTask, *arguments: Any, **options: Any) -> Any:
    door = door_for(task.config)
    if door is None or _needs_no_door(door, task):
        return _retry.run_with_retry(task, *arguments, **options)
    door.enter_blocking(task.config[CONF])
    with _watching(door, task):
        if failure := door.earlier_failures.pop(task.id, None):
            raise failures.rebuild(failure)
        return _retry.run_with_retry(task, *arguments, **_with_own_call(options))


def _is_start(task: PregelExecutableTask) -> bool:
    return task.name == START and not is_call(task)


def _needs_no_door(door: Door, task: PregelExecutableTask) -> bool:
    """START copies the input and runs its edges. One of those may call `interrupt()`, and then has an answer due."""
    return _is_start(task) and not (door.shown or door.is_gated())


def _with_own_call(options: dict[str, Any]) -> dict[str, Any]:
    given = options.get("configurable") or {}
    return options | {"configurable": given | {UNGUARDED_CALL: given.get(CONFIG_KEY_CALL)}}


async def _let_subgraphs_stop(door: Door, task: PregelExecutableTask) -> None:
    """`gather` ends a node at one subgraph's interrupt. The others' work would be lost, and done again.

    A subgraph that starts no task for a while is a stream that the node has left unfinished.
    """
    below, idle = namespace_of(task) + NS_SEP, 0.0
    while task.id in door.open_subgraphs.values() and idle < _MOST_IDLE_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        idle = 0 if any(one.startswith(below) for one in list(door.running.values())) else idle + _POLL_SECONDS


@contextmanager
def _watching(door: Door, task: PregelExecutableTask) -> Iterator[None]:
    started, door.running[task.id] = time.perf_counter(), namespace_of(task)
    door.failures.pop(task.id, None)
    if door.shown:
        given = task.config[CONF]
        given[CONFIG_KEY_SCRATCHPAD] = answers.checking_values(door, given[CONFIG_KEY_SCRATCHPAD], namespace_of(task))
    try:
        yield
        if task.id in door.dropped_callers:  # it has caught the rejection, as `gather(return_exceptions=True)` does
            raise SubgraphRejected
    except BaseException as error:
        _report_end(door, task, started, error)
        if not isinstance(error, GraphBubbleUp | SubgraphRejected):
            door.failures[task.id] = error
        if isinstance(error, GraphInterrupt):
            answers.give_new_ids(door, error)
            if not any(error.args):
                door.stopped_callers.add(task.id)
        if isinstance(error, GraphInterrupt) and _comes_from_middleware(error):
            door.raised_by_middleware.update(one.id for one in error.args[0])
        if isinstance(error, SubgraphRejected) and not is_call(task):
            result: tuple[str, Any] = DROPPED
        elif isinstance(error, ParentCommand) and task.config[CONF].get(HOLDS_HAND_OFF) == task.id:
            result = NO_WRITES, error.args[0]
        else:
            raise
        task.writes.clear()
        task.writes.append(result)
    else:
        _report_end(door, task, started, None)
    finally:
        door.running.pop(task.id, None)


def _report_end(door: Door, task: PregelExecutableTask, started: float, error: BaseException | None) -> None:
    if not _is_start(task):
        door.task_ended(task.name, started, error)


def _comes_from_middleware(error: GraphInterrupt) -> bool:
    """By the code that called `interrupt()`. The value proves nothing, since a client may have written it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        len(frames) > 1
        and frames[-1].f_code is interrupt.__code__
        and frames[-2].f_globals.get("__name__") == MIDDLEWARE_MODULE
    )
