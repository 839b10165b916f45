"""Work in the outside world that a replay must not repeat."""

import asyncio
import hashlib
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, cast

from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo, get_runtime
from langgraph.types import Interrupt

from threadgate.graph.host import Effect, Host, current_host

_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
_ANSWER = {"anyOf": [{"const": True}, {"type": "object", "required": ["result"]}]}
_REASON = (
    "This was started, and may or may not have taken effect."
    ' Approve to run it again, or approve with {"result": ...} if it did take effect.'
)


async def once[T](
    name: str,
    fn: Callable[[], Awaitable[T]],
    *,
    key: str | None = None,
    check: Callable[[], Awaitable[T | None]] | None = None,
    nothing_done_on: tuple[type[BaseException], ...] = (),
) -> T:
    """Run `fn()` once for this task, or with a business `key` once for the thread. A replay gets the stored result.

    If an earlier try started and left no result, `check()` is asked for it, and answers None if nothing happened.
    Without `check`, the run pauses for a person. An exception leaves that doubt, unless it is in `nothing_done_on`.
    """
    host, effect_id = current_host(), _effect_id(name, key)
    if key is None and host.count_call(effect_id, current_task()):
        raise ValueError(f"This task has already called once({name!r}). Give each effect its own name, or a key.")
    async with _locks.setdefault(idempotency_key(name, key=key), asyncio.Lock()):
        effect = await host.read_effect(effect_id)
        if effect.done:
            return cast(T, effect.result)
        found: dict[str, Any] = {}
        if effect.in_doubt and (check is None or effect.inherited):  # `check` would look under the copy's key
            found = _ask_a_person(host, name, key, effect)
        elif effect.in_doubt and check and (result := await check()) is not None:
            found = {"result": result}
        if "result" not in found:
            await host.write_effect(effect_id, Effect(effect.tries + 1, in_doubt=True))
            try:
                found = {"result": await fn()}
            except nothing_done_on:
                await host.write_effect(effect_id, Effect(effect.tries + 1))
                raise
        await host.write_effect(effect_id, Effect(effect.tries + 1, done=True, result=found["result"]))
        return cast(T, found["result"])


def idempotency_key(name: str, *, key: str | None = None) -> str:
    """For the outside service: the same on every try of `once` with these arguments, and for nothing else."""
    return digest(current_host().identity()["thread_id"], _effect_id(name, key))


def current_task() -> ExecutionInfo:
    task = get_runtime().execution_info
    assert task is not None
    return task


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _effect_id(name: str, key: str | None) -> str:
    return digest("task", current_task().task_id, name) if key is None else digest("key", str(key), name)


def _ask_a_person(host: Host, name: str, key: str | None, effect: Effect) -> dict[str, Any]:
    # Not interrupt(), which matches answers by position: on a later replay the node's own would get this one's.
    outside_key = idempotency_key(name, key=key)
    interrupt_id = digest(_effect_id(name, key), effect.tries)
    answer = host.answer_to_doubt(_effect_id(name, key), interrupt_id)
    if answer is None:
        asked = {
            "type": "effect_in_doubt",
            "effect": name,
            "key": key,
            "idempotency_key": outside_key,
            "reason": _REASON,
        }
        raise GraphInterrupt([Interrupt(asked, interrupt_id, response_schema=_ANSWER)])
    return answer if isinstance(answer, dict) else {}
