"""A copy of a thread does not repeat the original's effects."""

from tests.approvals.support import copy_of
from tests.helpers import User

GRAPHS = """
from typing import Any, TypedDict
from effects import is_held, line, record
from threadgate.graph import idempotency_key, once

class State(TypedDict, total=False):
    tag: str
    result: Any

BANK = set()

async def charge(state):
    key = idempotency_key("charge", key="INV-1")

    async def send():
        if key not in BANK:
            BANK.add(key)
            record(state["tag"], "charge")
        if is_held(state["tag"]):
            raise TimeoutError
        return "charged"

    async def find():
        return "found" if key in BANK else None

    return {"result": await once("charge", send, key="INV-1", check=find)}

charging = line(State, charge)
"""


def test_an_effect_in_doubt_is_not_repeated_by_a_copy(launch, project, effects, tag):
    config = project(graphs={"charging": "./charges.py:charging"}, files={"charges.py": GRAPHS})
    thread = User(launch(config=config)).thread("charging")
    with effects.holding(tag):
        assert "__error__" in thread.wait({"tag": tag})
    copy = copy_of(thread)
    assert thread.wait()["result"] == "found"
    copy.wait()
    assert effects.of(tag) == ["charge"]
