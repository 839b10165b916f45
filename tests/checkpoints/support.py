"""A look at what a gateway has stored, and a way to compact and prune it from outside."""

import asyncio
from contextlib import contextmanager

from langgraph.checkpoint.postgres import PostgresSaver
from threadgate.checkpoints.compaction import compact_thread

from tests.helpers import eventually, sql
from tests.project.hoards import hoard
from threadgate.checkpoints.pruning import keep_latest
from threadgate.checkpoints.reader import Checkpoints, ThreadReader
from threadgate.checkpoints.serde import StrictSerializer
from threadgate.db.pool import Database
from threadgate.settings import Settings

TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")


class Storage:
    def __init__(self, url, run, db, stock):
        self.url, self.run, self.db, self.stock = url, run, db, stock

    def compact(self, thread):
        return self.run(compact_thread(self.db, thread.id))

    def prune(self, thread):
        return self.run(keep_latest(self.db, thread.id))

    def total(self, thread, what, tables=TABLES):
        parts = [f"(SELECT coalesce({what}, 0) FROM {table} AS t WHERE thread_id = %s)" for table in tables]
        query = f"SELECT {' + '.join(parts)} AS total"
        return self.stock.conn.execute(query, [thread.id] * len(tables)).fetchone()["total"]

    def size(self, thread):
        """With no help from PostgreSQL's own compression of values."""
        return self.total(thread, "sum(pg_column_size(t.*))", TABLES[:1]) + self.total(
            thread, "sum(octet_length(blob) + octet_length(type) + 200)", TABLES[1:]
        )

    def deltas(self, thread):
        return self.total(thread, "count(*) FILTER (WHERE starts_with(type, 'delta:'))", TABLES[1:])

    def rows(self, thread):
        return [sql(self.url, f"SELECT * FROM {t} AS t WHERE thread_id = %s ORDER BY t", thread.id) for t in TABLES]

    async def read_everything(self, thread):
        return [saved async for saved in ThreadReader(Checkpoints(self.db, StrictSerializer()), thread.id).alist(None)]

    def everything(self, thread):
        """The checkpoints of all namespaces, with their pending writes."""
        return self.run(self.read_everything(thread))

    def assert_stock_saver_agrees(self, thread):
        """For a thread of `hoard`."""

        def assert_same(theirs, ours):
            assert theirs.values == ours["values"]
            for their_task, our_task in zip(theirs.tasks, ours["tasks"], strict=True):
                assert [one.id for one in their_task.interrupts] == [one["id"] for one in our_task["interrupts"]]
                if our_task["state"]:
                    assert_same(their_task.state, our_task["state"])

        config = {"configurable": {"thread_id": thread.id}}
        graph = hoard.copy({"checkpointer": self.stock})
        assert_same(graph.get_state(config, subgraphs=True), thread.state(subgraphs=True))
        self.stock.get_tuple({"configurable": {"thread_id": thread.id, "checkpoint_ns": "diary"}})


@contextmanager
def storage_of(url):
    db = Database(Settings(database_url=url, _env_file=None))
    with asyncio.Runner() as runner, PostgresSaver.from_conn_string(url) as stock:
        runner.run(db.open())
        try:
            yield Storage(url, runner.run, db, stock)
        finally:
            runner.run(db.close())


def hoarding(user, *turns):
    thread = user.thread("hoard")
    for steps in turns:
        thread.wait({"steps": steps})
    return thread


def hang(thread, steps="", **body):
    """Starts a run, and returns when it has stored all that it will."""
    run_id = thread.start({"steps": f"{steps} hang"}, **body)

    def is_hanging():
        state = thread.state(subgraphs=True)
        inner = next((task["state"] for task in state["tasks"] if task["state"]), state)
        return (state["metadata"] or {}).get("run_id") == run_id and inner["next"] == ["pause"]

    eventually(is_hanging)
    return run_id
