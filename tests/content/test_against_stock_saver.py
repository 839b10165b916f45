"""Whatever is done to a thread, its checkpoints equal those of a twin that LangGraph runs on the stock saver."""

import importlib
import random

import orjson
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command

from tests.approvals.support import copy_of
from tests.checkpoints.support import hang
from tests.commands import ForkedGateway
from tests.helpers import PROJECT, ok, unique
from threadgate.encoding import dumps

STEPS = ["say", "trim", "reword", "mutate", "file", "slide", "insert", "shelve", "log", "send", "inner"]


class Twins:
    def __init__(self, site, replica, graph, seed):
        self.site, self.graph, self.random = site, graph, random.Random(seed)
        self.users = [site.alice, site.alice, site.alice.but(replica)]
        self.thread, self.config = site.alice.thread("attic"), {"configurable": {"thread_id": unique()}}
        # How many of the twin's oldest checkpoints the thread has lost by pruning.
        self.pruned = 0

    def histories(self):
        theirs = list(self.graph.get_state_history(self.config))
        return self.thread.history(), theirs[: len(theirs) - self.pruned]

    def compare(self):
        ours, theirs = self.histories()
        assert [(one["values"], one["next"]) for one in ours] == [
            (orjson.loads(dumps(one.values)), list(one.next)) for one in theirs
        ]

    def somewhere(self):
        """The end of an earlier turn, in both."""
        ours, theirs = self.random.choice([pair for pair in zip(*self.histories(), strict=True) if not pair[1].next])
        return {"checkpoint": ours["checkpoint"]}, theirs.config

    def turn(self, steps=None, at=None):
        given = {"steps": steps or " ".join(self.random.sample(STEPS, 3))}
        ours, theirs = at or ({}, self.config)
        self.thread = self.thread.by(self.random.choice(self.users))
        last = self.thread.stream(given, **ours)[-1].data
        last.pop("__interrupt__", None)
        expected = self.graph.invoke(given, theirs, durability="sync")
        expected.pop("__interrupt__", None)
        assert last == self.thread.get()["values"] == orjson.loads(dumps(expected))

    def mutate_without_writing(self):
        self.thread = self.thread.by(self.site.alice)
        for steps in ("say", "mutate quietly", "say"):
            assert self.thread.wait({"steps": steps})
            self.graph.invoke({"steps": steps}, self.config, durability="sync")

    def pause(self):
        self.turn("say ask")
        ok(self.thread.resume("yes"))
        self.graph.invoke(Command(resume="yes"), self.config, durability="sync")

    def fork(self):
        self.turn(at=self.somewhere())

    def edit(self):
        (ours, theirs), values = (
            self.somewhere(),
            {"text": self.random.randbytes(5000).hex(), "journal": ["edit" * 2000]},
        )
        ok(self.thread.edit(values, as_node="repeat", **ours))
        self.graph.update_state(theirs, values, "repeat")

    def roll_back(self):
        self.thread.cancel(hang(self.thread, {"steps": "say file"}), "rollback")
        self.turn("say file")  # which needs the very pieces that were deleted

    def copy(self):
        original, self.thread = self.thread, copy_of(self.thread)
        ok(original.user.delete(original.path), 204)

    def prune(self):
        ok(self.thread.user.post("/threads/prune", json={"thread_ids": [self.thread.id], "strategy": "keep_latest"}))
        self.pruned = len(list(self.graph.get_state_history(self.config))) - 1

    def archive(self):
        assert "deleted 1 threads" in self.site.expire(self.thread)
        assert self.site.sql("SELECT 1 FROM pieces WHERE thread_id = %s", self.thread.id) == []
        self.site.command("restore", self.thread.id)

    def leave_and_come_back(self):
        assert "Expanded 1 threads" in self.site.command("compact", "--undo")
        with PostgresSaver.from_conn_string(self.site.url) as saver:
            read = self.graph.copy({"checkpointer": saver}).get_state({"configurable": {"thread_id": self.thread.id}})
        assert read.values == self.graph.get_state(self.config).values
        assert "Compacted 1 threads" in self.site.command("compact")


@pytest.fixture(scope="module")
def second(archiving_gateway):
    gateway = archiving_gateway
    with ForkedGateway(gateway.config, gateway.database_url, gateway.environment, ()) as process:
        yield process


@pytest.mark.parametrize("seed", range(2))
def test_every_checkpoint_equals_the_stock_savers(site, second, new_database, monkeypatch, seed):
    monkeypatch.syspath_prepend(PROJECT)
    with PostgresSaver.from_conn_string(new_database()) as saver:
        saver.setup()
        twins = Twins(site, second, importlib.import_module("attics").attic.copy({"checkpointer": saver}), seed)
        twins.turn("12 say file slide insert shelve log")
        names = ["mutate_without_writing", "pause", "fork", "fork", "edit", "roll_back", "copy", "prune", "archive"]
        names.append("leave_and_come_back")
        for name in twins.random.sample(names, len(names)):
            twins.turn()
            twins.compare()
            getattr(twins, name)()
        twins.turn()
        twins.compare()


def test_a_change_to_an_equal_value_is_stored(site, second):
    thread = site.alice.thread("attic")
    thread.wait({"steps": "say"})
    for user in [site.alice] * 3 + [site.alice.but(second), site.alice]:
        returned = thread.by(user).stream({"steps": "recast"})[-1].data["messages"][0]["response_metadata"]
        assert repr(thread.state()["values"]["messages"][0]["response_metadata"]) == repr(returned)
