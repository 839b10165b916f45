"""The one place where LangGraph starts a task: a node, a `@task`, a Send or an error handler, in any subgraph."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph._internal._constants import CONF
from langgraph.constants import START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.pregel import _retry
from langgraph.types import PregelExecutableTask, interrupt

from threadgate.langgraph_adapter.door import Door, door_for
from threadgate.langgraph_adapter.internals import NO_WRITES
from threadgate.langgraph_adapter.loops import DROPPED, HOLDS_HAND_OFF, SubgraphRejected, is_call

MIDDLEWARE_MODULE = "langchain.agents.middleware.human_in_the_loop"


async def arun_through_door(task: PregelExecutableTask, *arguments: Any, **options: Any) -> Any:
    door = door_for(task.config)
    if door is None or (task.name == START and not is_call(task)):  # that task only copies the input
        return await _retry.arun_with_retry(task, *arguments, **options)
    await door.enter(task.config[CONF])
    with _watching(door, task):
        return await _retry.arun_with_retry(task, *arguments, **options)


def run_through_door(task: PregelExecutableTask, *arguments: Any, **options: Any) -> Any:
    door = door_for(task.config)
    if door is None or (task.name == START and not is_call(task)):
        return _retry.run_with_retry(task, *arguments, **options)
    door.enter_blocking(task.config[CONF])
    with _watching(door, task):
        return _retry.run_with_retry(task, *arguments, **options)


@contextmanager
def _watching(door: Door, task: PregelExecutableTask) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
        if task.id in door.dropped_callers:  # it has caught the rejection, as `gather(return_exceptions=True)` does
            raise SubgraphRejected
    except BaseException as error:
        door.task_ended(task.name, started, error)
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
        door.task_ended(task.name, started, None)


def _comes_from_middleware(error: GraphInterrupt) -> bool:
    """By the code that called `interrupt()`. The value proves nothing, since a client may have written it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        len(frames) > 1
        and frames[-1].f_code is interrupt.__code__
        and frames[-2].f_globals.get("__name__") == MIDDLEWARE_MODULE
    )
