"""Threads pause, a deploy changes their graphs, and then it is rolled back or given migrations."""

import pytest

from tests import commands
from tests.helpers import User, ok, refused, sql

GRAPHS = """
import dataclasses, enum
from typing import Any, TypedDict
from effects import line
from langgraph.types import interrupt
from pydantic import BaseModel

class {Invoice}(BaseModel):
    total: int

@dataclasses.dataclass
class Address:
    {city}: str = ""

class Person(BaseModel):
    {nickname}: str = ""

Colour = enum.Enum("Colour", {colours}, module=__name__)

def paused(fields, write, node="ask"):
    def ask(state):
        return {{"seen": [interrupt("go on?"), repr(dict(sorted(state.items())))]}}
    return line(TypedDict("State", dict.fromkeys([*fields, "seen"], Any)), ("write", lambda _: write), (node, ask))

field = paused(["{amount}"], {{"{amount}": [100]}})
node = paused([], {{}}, "{ask}")
model = paused(["it"], {{"it": {Invoice}(total=1)}})
dataclass_field = paused(["it"], {{"it": Address("Oslo")}})
model_field = paused(["it"], {{"it": Person({nickname}="Al")}})
member = paused(["it"], {{"it": list(Colour)[0]}})
nested = line(TypedDict("Outer", {{"seen": Any}}), ("child", field))
added = paused(["it", *{extra}], {{"it": 1}})
emptied = paused(["{amount}"], {{"{amount}": []}})

def to_bill(values):
    return values | {{"it": {Invoice}(**values["it"])}}
"""
OLD = {"Invoice": "Invoice", "city": "city", "nickname": "nickname", "amount": "amount", "ask": "ask"}
NEW = {"Invoice": "Bill", "city": "town", "nickname": "alias", "amount": "sum", "ask": "confirm"}
DIFFERENCES = {
    "field": "the field amount",
    "node": "the node ask",
    "model": "the class graphs.Invoice",
    "dataclass_field": "the class graphs.Address",
    "model_field": "no longer has the field nickname",
    "member": "the class graphs.Colour",
    "nested": "the field amount",
}
MIGRATIONS = """
[graphs.field]
state_version = 3
migrations.2.rename = { amount = "interim" }
migrations.3.rename = { interim = "sum" }
[graphs.model]
state_version = 2
migrations.2.function = "./graphs.py:to_bill"
[graphs.model_field]
state_version = 2
migrations.2.drop = ["it"]
[graphs.node]
state_version = 2
migrations.2.drop = ["ask"]
"""


@pytest.fixture
def deploy(launch, project, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def start(new, policy=""):
        words = NEW | {"colours": {"BLUE": 2}, "extra": ["more"]} if new else OLD | {"colours": {"RED": 1}, "extra": []}
        graphs = {name: f"./graphs.py:{name}" for name in (*DIFFERENCES, "added", "emptied")}
        return launch(
            config=project(graphs=graphs, files={"graphs.py": GRAPHS.format(**words), "threadgate.toml": policy})
        )

    return start


def test_a_deploy_never_loses_state_in_silence(deploy):
    old = deploy(new=False)
    alice, url = User(old), old.database_url
    threads = {graph: alice.thread(graph) for graph in (*DIFFERENCES, "added", "emptied")}
    spares = {graph: alice.thread(graph) for graph in ("field", "model", "model_field", "node")}
    finished, switched, queued = (alice.thread("field") for _ in range(3))
    for thread in (*threads.values(), *spares.values(), finished, switched, queued):
        thread.wait({})
    ok(finished.resume(True))
    switched.graph = "added"
    switched.wait({})
    decision = queued.start(command={"resume": True}, after_seconds=600)
    old.stop()

    new = deploy(new=True)
    before = sql(url, "SELECT count(*), max(checkpoint_id) FROM checkpoints")
    for graph, difference in DIFFERENCES.items():
        thread = threads[graph].by(alice.but(new))
        attempts = [thread.resume(True), thread.send({}), thread.send(), thread.edit({"seen": 1}, as_node="__start__")]
        for response in (*attempts, thread.user.decide(thread.pending()[0])):
            assert difference in refused(response, 409, "schema_drift")
    assert "the field amount" in refused(finished.by(alice.but(new)).send({}), 409)
    sql(url, "UPDATE runs SET start_at = now() WHERE run_id = %s", decision)
    assert queued.by(alice.but(new)).join(decision)["__error__"]["code"] == "schema_drift"
    assert sql(url, "SELECT count(*), max(checkpoint_id) FROM checkpoints") == before
    for thread in (threads.pop("added"), threads.pop("emptied"), switched):
        assert ok(thread.by(alice.but(new)).resume(True))["seen"][0] is True

    settings = {name[11:].lower(): value for name, value in new.environment.items() if name.startswith("THREADGATE_")}
    status, report = commands.run(new.config.parent, "doctor", **settings)
    assert status == 1
    assert (threads["member"].id in report, switched.id in report) == (True, False)
    new.stop()

    migrating = deploy(new=True, policy=MIGRATIONS)
    spares = {graph: thread.by(alice.but(migrating)) for graph, thread in spares.items()}
    assert spares["field"].state()["values"] == spares["field"].history()[0]["values"] == {"sum": [100]}
    assert spares["model"].state()["values"] == {"it": {"total": 1}}
    assert [ok(spares[graph].resume(True))["seen"][1] for graph in ("field", "model", "model_field")] == [
        "{'sum': [100]}",
        "{'it': Bill(total=1)}",
        "{}",
    ]
    refused(spares["node"].resume(True), 409, "schema_drift")
    for graph in ("node", "model"):
        assert "__interrupt__" in spares[graph].wait({})
    assert len(migrating.logs(event="state_migrated")) == 4
    newest = "SELECT metadata FROM checkpoints WHERE thread_id = %s ORDER BY checkpoint_id DESC LIMIT 1"
    assert sql(url, newest, spares["field"].id)[0]["metadata"]["state_version"] == 3
    migrating.stop()

    rolled_back = alice.but(deploy(new=False))
    for thread in (*threads.values(), queued):
        assert ok(thread.by(rolled_back).resume(True))["seen"][0] is True
    assert "state_version 3" in refused(spares["field"].by(rolled_back).send({}), 409, "schema_drift")
