"""The fenced saver behaves as LangGraph expects, and leaves tables that the stock saver reads."""

import importlib

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import BASE_CAPABILITIES
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from orjson import loads

from tests.helpers import PROJECT, said
from threadgate.checkpoints.reader import Checkpoints
from threadgate.checkpoints.saver import FencedSaver
from threadgate.checkpoints.serde import StrictSerializer
from threadgate.db.pool import Database
from threadgate.db.writer import Committer, ThreadWriter
from threadgate.encoding import dumps
from threadgate.settings import Settings


class AnyThread(BaseCheckpointSaver):
    """The suite names any thread, and expects each write to be durable at once.

    So every call gets a new saver under a new fence, and can only see what earlier ones committed.
    """

    def __init__(self, db):
        super().__init__()
        self.db, self.checkpoints, self.committer = db, Checkpoints(db, StrictSerializer()), Committer(db)

    async def saver(self, config):
        row = await self.db.fetch_one(
            "INSERT INTO threads (thread_id, tenant_id, user_id) VALUES (%(thread_id)s, 'conformance', 'suite')"
            " ON CONFLICT (thread_id) DO UPDATE SET fence = nextval('fences') RETURNING thread_id, fence",
            config["configurable"],
        )
        return FencedSaver(
            self.checkpoints, ThreadWriter(self.committer, row["thread_id"], row["fence"]), {}, patient=True
        )

    async def write(self, method, config, *arguments, **options):
        saver = await self.saver(config)
        result = await method(saver, config, *arguments, **options)
        saver.write_interrupts()
        await saver.writer.commit()
        saver.writer.close()
        return result

    async def aput(self, *arguments):
        return await self.write(FencedSaver.aput, *arguments)

    async def aput_writes(self, *arguments, **options):
        await self.write(FencedSaver.aput_writes, *arguments, **options)

    async def aget_tuple(self, config):
        return await (await self.saver(config)).aget_tuple(config)

    async def alist(self, config, **options):
        async for saved in (await self.saver(config)).alist(config, **options):
            yield saved

    async def adelete_thread(self, thread_id):
        await (await self.saver(config_of(thread_id))).adelete_thread(thread_id)


def config_of(thread_id):
    return {"configurable": {"thread_id": thread_id}}


@pytest.fixture
async def any_thread(gateway):
    db = Database(Settings(database_url=gateway.database_url))
    await db.open()
    yield AnyThread(db)
    await db.close()


@pytest.fixture
def stock(gateway, monkeypatch, effects):
    """A graph of tests/project as a team would run it without Threadgate, on the gateway's database."""
    monkeypatch.syspath_prepend(PROJECT)
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    with PostgresSaver.from_conn_string(gateway.database_url) as saver:
        saver.setup()

        def graph(module, name):
            compiled = getattr(importlib.import_module(module), name)
            return compiled.copy({"checkpointer": saver, "store": InMemoryStore()})

        yield graph


async def test_conformance(any_thread):
    @checkpointer_test(name="FencedSaver")
    async def factory():
        yield any_thread

    report = await validate(factory)
    for capability in BASE_CAPABILITIES:
        result = report.results[capability.value]
        assert result.tests_passed > 0
        assert result.failures == []


async def test_a_saver_reaches_no_other_thread(any_thread, alice):
    other = alice.thread()
    other.wait(said("private"))
    saver = await any_thread.saver(config_of("mine"))
    theirs = {"configurable": {"thread_id": other.id, "checkpoint_ns": "", "checkpoint_id": "1"}}
    for attempt in (
        saver.aget_tuple(theirs),
        anext(saver.alist(theirs)),
        saver.aput_writes(theirs, [("messages", [])], "task"),
        saver.adelete_thread(other.id),
    ):
        with pytest.raises(PermissionError):
            await attempt
    assert [saved async for saved in saver.alist(None)] == []


@pytest.mark.parametrize(
    ("module", "name", "inputs"),
    [
        ("chats", "chat", [said("one"), said("NUL \x00 and ☃")]),
        ("chats", "nested_chat", [said("one")]),
        ("chats", "delta", [{"items": [str(number)]} for number in range(4)]),
        ("shapes", "typed", [{}, {}]),
        ("jobs", "steps", [{"tag": "stock", "note": "\x00", "pause": 0.0, "count": 2**62}]),
        ("payments", "payment", [{"tag": "stock", "amount": 5}]),
    ],
)
def test_the_stock_saver_reads_the_same_state_and_history(module, name, inputs, alice, stock):
    thread, graph = alice.thread(name), stock(module, name)
    for one in inputs:
        assert "__error__" not in thread.wait(one)
    served = [thread.state(), *thread.history()]
    read = [graph.get_state(config_of(thread.id)), *graph.get_state_history(config_of(thread.id))]
    assert len(served) >= 3
    for ours, theirs in zip(served, read, strict=True):
        assert ours["checkpoint_id"] == theirs.config["configurable"]["checkpoint_id"]
        assert ours["values"] == loads(dumps(theirs.values))
        assert (ours["next"], ours["metadata"]["step"]) == (list(theirs.next), theirs.metadata["step"])
        assert [one["value"] for one in ours["interrupts"]] == [one.value for one in theirs.interrupts]


async def test_a_team_can_leave_with_a_paused_thread(gateway, alice, stock, tag, effects):
    thread = alice.thread("payment")
    thread.wait({"tag": tag, "amount": 5})
    async with AsyncPostgresSaver.from_conn_string(gateway.database_url) as saver:
        graph = stock("payments", "payment").copy({"checkpointer": saver})
        values = await graph.ainvoke(Command(resume=True), config_of(thread.id))
    assert values["log"] == ["paid:5"]
    assert effects.of(tag) == ["pay"]
