"""A deploy changes a field's type, or a graph that its factory imports only when it is called."""

import dataclasses
import datetime
import enum
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage
from pydantic import BaseModel

from tests.helpers import User, ok, refused, sql
from threadgate.state_migration.field_types import fits, shape_of

FACTORIES = """
import importlib

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda: getattr(importlib.import_module("later.graphs"), name)
"""
GRAPHS = """
from typing import Any, TypedDict
from effects import line
from langgraph.types import interrupt

def paused(**fields):
    return line(TypedDict("State", fields | {{"seen": Any}}), ("ask", lambda state: {{"seen": interrupt("go on?")}}))

renamed = paused({amount}=int)
retyped = paused(amount={text})
nested = line(TypedDict("Outer", {{"amount": Any}}), ("child", retyped))
widened = paused(amount={wider})
same_shape = paused(amount=TypedDict("{Name}", {{"cents": int}}))
"""
OLD = {"amount": "amount", "text": "int", "wider": "int", "Name": "Price"}
NEW = {"amount": "total", "text": "list[str]", "wider": "float | str | None, more=int", "Name": "Cost"}
MIGRATION = '[graphs.retyped]\nstate_version = 2\nmigrations.2.function = "./steps.py:to_list"'
STEPS = 'def to_list(values):\n    return values | {"amount": [str(values["amount"])]}'


def test_a_lazily_imported_graph_is_guarded_and_harmless_changes_pass(launch, project, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    names = ("renamed", "retyped", "nested", "widened", "same_shape")

    def deploy(words, policy=""):
        files = {"factories.py": FACTORIES, "later/graphs.py": GRAPHS.format(**words), "steps.py": STEPS}
        graphs = {name: f"./factories.py:{name}" for name in names}
        return launch(config=project(graphs=graphs, files=files | {"threadgate.toml": policy}))

    def paused(graph, amount):
        thread = alice.thread(graph)
        thread.wait({"amount": amount})
        return thread

    alice = User(old := deploy(OLD))
    stopped = {name: paused(name, 5) for name in ("renamed", "retyped", "nested")}
    never_fitted, from_0_1, rolled_back = paused("retyped", "five"), paused("retyped", 5), paused("retyped", 5)
    harmless = [paused("widened", 5), paused("same_shape", {"cents": 5}), paused("retyped", None)]
    sql(old.database_url, "UPDATE threads SET stamp = '0123456789abcdef' WHERE thread_id = %s", from_0_1.id)
    sql(old.database_url, "UPDATE threads SET stamp = stamp || '?' WHERE thread_id = %s", rolled_back.id)
    old.stop()

    alice = alice.but(new := deploy(NEW))
    for name, thread in (*stopped.items(), ("retyped", rolled_back)):
        reason = "no longer exists" if name == "renamed" else "its new type does not take"
        for response in (thread.by(alice).resume(True), thread.by(alice).edit({"seen": 1}, as_node="__start__")):
            assert reason in refused(response, 409, "schema_drift")
    for thread in (*harmless, never_fitted, from_0_1):
        assert ok(thread.by(alice).resume(True))["seen"] is True
    new.stop()

    assert ok(stopped["retyped"].by(alice.but(deploy(NEW, MIGRATION))).resume(True))["amount"] == ["5"]


class Colour(enum.Enum):
    RED = "red"


class Tree(BaseModel):
    size: int
    branches: list[Tree] = []


@dataclasses.dataclass
class Address:
    city: str


class Label(TypedDict):
    size: NotRequired[str]


@pytest.mark.parametrize(
    ("hint", "taken", "not_taken"),
    [
        (float, 1, "1"),
        (Annotated[int, "cents"], 1, 1.5),
        (str | None, Colour.RED, 1),
        (Colour, "red", "blue"),
        (Literal["a", 1], 1, "b"),
        (datetime.datetime, datetime.datetime(2024, 1, 1), "2024-01-01"),
        (Sequence[str], ["a", None], "a"),
        (tuple[int, ...], [1], ["1"]),
        (dict[str, list[int]], {"a": [1]}, {"a": 1}),
        (Tree, Tree(size=1, branches=[Tree(size=2)]), Tree.model_construct(size="big")),
        (Address, {"city": "Oslo", "more": 1}, Address(1)),
        (Label, {}, Tree(size=1)),
        (list[AnyMessage], [AIMessage("hi")], ["hi"]),
        (list[BaseMessage], [{"type": "ai"}], AIMessage("hi")),
    ],
)
def test_which_values_a_type_takes(hint, taken, not_taken):
    assert (fits(taken, shape_of(hint)), fits(not_taken, shape_of(hint))) == (True, False)


def test_a_shape_does_not_depend_on_how_the_type_is_written():
    assert shape_of(typing.Optional[typing.List[int]]) == shape_of(list[int] | None)  # noqa: UP006, UP045
    assert shape_of(Address) == shape_of(TypedDict("Place", {"city": str}))
    assert [shape_of(hint) for hint in (Any, "Unresolved", typing.TypeVar("T"), typing.Callable)] == [{}] * 4
