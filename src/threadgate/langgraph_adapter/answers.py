"""Makes an answer count only for the value that was shown with its interrupt.

LangGraph enters a paused node again from its start, and hands out answers by position, whatever the node asks now.
Here a position that asks about another value loses its answer, and asks again under a new interrupt id. So an answer
that is still on its way to the old value cannot land on the new one.
"""

import dataclasses
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, _interrupt_id

from threadgate.encoding import fingerprint
from threadgate.langgraph_adapter.door import Door
from threadgate.langgraph_adapter.internals import CONFIG_KEY_RESUME_MAP, CONFIG_KEY_SEND, RESUME


def checking_values(door: Door, scratchpad: PregelScratchpad, namespace: str) -> PregelScratchpad:
    """The scratchpad of the task with this namespace, changed to check each `interrupt()` before it is answered."""

    def count() -> int:
        # Projects import `interrupt` by name, so it cannot be replaced. This is the first thing that it calls.
        caller, position = sys._getframe(1).f_locals, scratchpad.interrupt_counter()
        if position <= len(scratchpad.resume):
            _check(door, namespace, position, caller["value"], scratchpad.resume, caller["conf"])
        return position

    return dataclasses.replace(scratchpad, interrupt_counter=count) if door.shown else scratchpad


def give_new_ids(door: Door, pause: GraphInterrupt) -> None:
    """Rename the pause's interrupts as `door.new_ids` says. LangGraph names one after its position alone."""
    if door.new_ids and pause.args:
        renamed = (
            Interrupt(one.value, door.new_ids.get(one.id, one.id), response_schema=one.response_schema)
            for one in pause.args[0]
        )
        pause.args = (tuple(renamed),)


def _check(door: Door, namespace: str, position: int, value: Any, answers: list[Any], conf: Mapping[str, Any]) -> None:
    stock_id = _interrupt_id(namespace, position)
    asked_as = _latest_id(door, stock_id)
    if door.shown.get(asked_as) not in (None, fingerprint(value)):
        new_id = door.new_ids[stock_id] = _next_id(asked_as)
        # The node's later answers go too: they were given after the old value had been approved.
        later = range(position, len(answers) + 1)
        door.withheld.setdefault(new_id, [_latest_id(door, _interrupt_id(namespace, one)) for one in later])
        del answers[position:]
        conf[CONFIG_KEY_SEND]([(RESUME, answers)])
    elif asked_as != stock_id and position == len(answers) and stock_id not in door.new_ids:
        if asked_as in (given := conf.get(CONFIG_KEY_RESUME_MAP) or {}):
            answers.append(given[asked_as])
        else:
            door.new_ids[stock_id] = asked_as


def _latest_id(door: Door, interrupt_id: str) -> str:
    while (following := _next_id(interrupt_id)) in door.shown:
        interrupt_id = following
    return interrupt_id


def _next_id(interrupt_id: str) -> str:
    return hashlib.sha256(interrupt_id.encode()).hexdigest()[:32]
