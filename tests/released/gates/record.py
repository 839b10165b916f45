"""Records tests/released/0.1.0-gates. Only release 0.1.0 may run it, with that release's test helpers:

cd CHECKOUT_OF_0.1.0 && PYTHONPATH=src:. python -P PATH_TO_THIS_FILE
"""

import gzip
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests import commands
from tests.helpers import CLERK, Thread, User, eventually, ok, said, sql
from tests.lifecycle import settings_of
from tests.released.support import postgres_program
from threadgate.db.local import LocalPostgres
from threadgate.db.migrate import migration_files
from threadgate.testing import GatewayProcess

CONFIG = Path(__file__).with_name("langgraph.json")
FOLDER = Path(__file__).parents[1] / "0.1.0-gates"
PINNED = {"context": {"account": "PINNED"}}
NEVER = 10**9


class Recording:
    def __init__(self, gateway, effects, places):
        self.clerk, self.reviewer = User(gateway, "clerk", permissions=CLERK), User(gateway, "rita", roles=["finance"])
        self.effects, self.places = effects, places

    def new(self, name, graph):
        thread = self.clerk.thread(graph)
        self.places[name] = [thread.id, graph]
        return thread

    def ask(self, name, graph):
        thread = self.new(name, graph)
        chats = graph in ("batch", "per_call", "tool_node")
        thread.wait(said(name) if chats else {"tag": name, "amount": 100}, **PINNED)
        return thread

    def delegate(self, name):
        """The parent, its run and its child, which waits for an approval."""
        parent = self.new(name, "child_asks")
        run_id = parent.start({"tag": name, "amount": 100}, **PINNED)
        (approval,) = eventually(lambda: self.reviewer.inbox(status="pending", graph_id="asking"))
        eventually(lambda: parent.run(run_id)["status"] == "pending")
        return parent, run_id, Thread(self.clerk, approval["thread_id"], "asking")

    def copy(self, name, thread):
        copy = Thread(self.clerk, ok(self.clerk.post(f"{thread.path}/copy"))["thread_id"], thread.graph)
        self.places[f"{name}:copy"] = [copy.id, copy.graph]
        return copy

    def decide(self, thread, decision="approve"):
        thread.join(ok(self.reviewer.decide(thread.pending()[-1], decision))["run_id"])
        return thread

    def decide_later(self, thread, answer):
        command = {"resume": {thread.pending()[0]["interrupt_id"]: answer}}
        thread.by(self.reviewer).start(command=command, after_seconds=NEVER)

    def hold_inside(self, name, graph):
        thread = self.ask(name, graph)
        (self.effects / f"{name}.hold").touch()
        ok(self.reviewer.decide(thread.pending()[0]))
        eventually((self.effects / name).exists)

    def pending(self):
        for graph in ("payment", "nested", "before", "after", "nested_before", "two_gates", "question", "parallel"):
            self.ask(graph, graph)
        for graph in ("batch", "per_call", "tool_node"):
            self.ask(graph, graph)
        for name, graph in {"retry": "payment", "retry_at_breakpoint": "before", "retry_of_tools": "batch"}.items():
            (self.effects / f"{name}.fail").touch()
            self.decide(self.ask(name, graph))
        self.copy("question_inside", self.decide(self.ask("question_inside", "question_inside")))
        for name, graph in {"copy_went_on": "question_inside", "parallel_copy_went_on": "parallel"}.items():
            ok(self.copy(name, self.decide(self.ask(name, graph))).resume("ref"))
        self.decide(self.ask("parallel_approved", "parallel"))
        self.decide(self.ask("per_call_half", "per_call"))
        self.decide(self.ask("tool_node_half", "tool_node"))

    def used(self):
        for graph in ("payment", "nested_then_pay", "before", "after", "nested_before", "batch"):
            self.decide(self.ask(f"paid_{graph}", graph))
        self.copy("paid_copied", self.decide(self.ask("paid_copied", "payment")))
        self.decide(self.ask("rejected", "payment"), "reject")
        ok(self.decide(self.ask("paid_parallel", "parallel")).resume("ref"))
        ok(self.decide(self.ask("paid_question_inside", "question_inside")).resume("ref"))
        self.decide(self.ask("paid_in_child", "child_pays"))
        for name, decision in {"paid_after_child": "approve", "rejected_child": "reject"}.items():
            parent, run_id, child = self.delegate(name)
            self.decide(child, decision)
            parent.join(run_id)

    def waiting(self):
        self.delegate("child_asks")
        for name, graph, node in (("edited_at_gate", "before", None), ("edited", "payment", "ask")):
            edited = self.ask(name, graph)
            edited.share(self.reviewer, "read", "run", "resume", "approve")
            ok(edited.by(self.reviewer).edit({"amount": 5}, as_node=node))
        self.copy("edited", edited)
        self.new("queued", "paying").start({"tag": "queued", "amount": 100}, after_seconds=NEVER, **PINNED)
        self.decide_later(self.ask("delayed", "payment"), True)
        self.decide_later(self.ask("delayed_no", "payment"), False)
        self.decide_later(self.ask("delayed_breakpoint", "before"), True)

    def archived(self):
        return [self.decide(self.ask("archived_paid", "payment")), self.ask("archived_question", "question")]


def record(url, effects):
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "archive").mkdir(parents=True)
    places = {}
    variables = {"THREADGATE_ARCHIVE_URL": str(FOLDER / "archive"), "THREADGATE_LEASE_SECONDS": "600"}
    variables["EFFECTS"] = str(effects)
    with GatewayProcess(CONFIG, url, variables) as gateway:
        recording = Recording(gateway, effects, places)
        recording.pending()
        recording.used()
        recording.waiting()
        archived = [thread.id for thread in recording.archived()]
        sql(url, "UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete' WHERE thread_id = ANY (%s)", archived)
        _, output = commands.run(CONFIG.parent, "sweep", **settings_of(gateway), sweep_grace_seconds="0")
        assert "deleted 2 threads" in output, output

        recording.hold_inside("killed", "payment")
        recording.hold_inside("killed_in_child", "child_pays")
        gateway.kill()
        recording = Recording(gateway.start(), effects, places)
        recording.hold_inside("handed_over", "two_steps")
        gateway.process.send_signal(signal.SIGTERM)
        eventually(lambda: gateway.logs(event="draining"))
        (effects / "handed_over.hold").unlink()
        assert gateway.process.wait(60) == 0
    children = sql(url, "SELECT parent_id, thread_id, graph_id FROM threads WHERE parent_id IS NOT NULL")
    names = {thread_id: name for name, (thread_id, _) in places.items()}
    places |= {f"{names[one['parent_id']]}:child": [one["thread_id"], one["graph_id"]] for one in children}
    sql(url, "UPDATE workers SET seen_at = '2000-01-01'")  # the killed one, whatever a later clock says
    sql(url, "DELETE FROM run_events")  # they are half of the size
    dump = postgres_program("pg_dump", url, "--no-owner", "--no-privileges")
    (FOLDER / "database.sql.gz").write_bytes(gzip.compress(dump))
    (FOLDER / "places.json").write_text(json.dumps(places) + "\n")


if __name__ == "__main__":
    if migration_files()[-1].name != "0009_graph_kit.sql":
        sys.exit(__doc__)
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryDirectory() as effects,
        LocalPostgres(Path(home)) as postgres,
    ):
        record(postgres.url(), Path(effects))
