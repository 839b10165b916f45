"""A look at what a gateway has stored, and a way to prune it from outside."""

import asyncio
from contextlib import contextmanager

from langgraph.checkpoint.postgres import PostgresSaver

from tests.helpers import eventually, sql
from tests.project.hoards import hoard
from threadgate.checkpoints.pruning import keep_latest
from threadgate.checkpoints.rewriting import take_thread
from threadgate.db.pool import Database
from threadgate.settings import Settings

TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")


class Storage:
    def __init__(self, url, run, db, stock):
        self.url, self.run, self.db, self.stock = url, run, db, stock

    def prune(self, thread):
        return self.run(keep_latest(self.db, thread.id))

    def rows(self, thread):
        return [sql(self.url, f"SELECT * FROM {t} AS t WHERE thread_id = %s ORDER BY t", thread.id) for t in TABLES]

    def assert_stock_saver_agrees(self, thread):
        """For a thread of `hoard`."""
        self.run(expand(self.db, thread.id))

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


async def expand(db, thread_id):
    thread = await take_thread(db, thread_id)
    await thread.rewrite(await thread.find("starts_with(type, 'ref:')"), as_pieces=False)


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


def hang(thread, given, **body):
    """Starts a run, and returns when it has stored all that it will."""
    run_id = thread.start(given | {"steps": f"{given['steps']} hang"}, **body)

    def is_hanging():
        state = thread.state(subgraphs=True)
        inner = next((task["state"] for task in state["tasks"] if task["state"]), state)
        return (state["metadata"] or {}).get("run_id") == run_id and inner["next"] == ["pause"]

    eventually(is_hanging)
    return run_id
