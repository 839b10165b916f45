"""A sync node cannot be stopped, so what it writes to the store after its run's end must be refused."""

import tempfile
from pathlib import Path

import pytest

from tests.helpers import ADMIN, User, eventually, ok, sql, unique
from threadgate.db.local import LocalPostgres

GRAPH = """
from typing import TypedDict
from effects import block_while_held, line, record

class State(TypedDict):
    tag: str

def remember(state, runtime):
    tag = state["tag"]
    runtime.store.put(("notes",), "early", {"text": "in time"})
    record(tag, "waiting")
    block_while_held(tag)
    for change in ({"text": tag}, None):
        try:
            runtime.store.put(("notes",), "late" if change else "early", change)
            record(tag, "written")
        except Exception:
            record(tag, "refused")

graph = line(State, remember)
"""
HELD_EMBEDDING = """
import json
from effects import block_while_held, record

def embed(texts):
    if (tag := json.loads(texts[0])["text"]) != "in time":
        record(tag, "embedding")
        block_while_held(f"{tag}-embedding")
    return [[1.0] for _ in texts]
"""


@pytest.mark.parametrize("ending", ["erasure", "deletion", "rollback", "interrupt", "unnoticed takeover"])
def test_a_node_that_outlives_its_run_changes_no_memory(launch, project, effects, tag, ending):
    gateway = launch(config=project(graphs={"late": "./late.py:graph"}, files={"late.py": GRAPH}))
    alice, admin = User(gateway, unique()), User(gateway, permissions=[ADMIN])
    thread = alice.thread("late")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "waiting")
        if ending == "erasure":
            ok(admin.delete(f"/admin/users/{alice.name}"))
        elif ending == "deletion":
            ok(alice.delete(thread.path), 204)
        elif ending == "unnoticed takeover":
            sql(gateway.database_url, "UPDATE threads SET fence = nextval('fences')")
        else:
            thread.cancel(run_id, ending)
    eventually(lambda: len(effects.of(tag)) >= 3)
    _, put, deletion, *_ = effects.of(tag)
    assert put == "refused"
    assert deletion == "refused" or ending == "erasure"  # then there is nothing left to delete
    if ending != "unnoticed takeover":  # there the run is taken up again
        kept = [row["key"] for row in sql(gateway.database_url, "SELECT key FROM store")]
        assert kept == ([] if ending == "erasure" else ["early"])


def test_an_item_with_vectors_is_fenced_too(launch, project, effects, tag):
    files = {"late.py": GRAPH, "embed.py": HELD_EMBEDDING}
    config = project(
        graphs={"late": "./late.py:graph"}, files=files, store={"index": {"dims": 1, "embed": "./embed.py:embed"}}
    )
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home), vectors=True, durable=False) as postgres:
        gateway = launch(config=config, url=postgres.url())
        thread = User(gateway).thread("late")
        with effects.holding(f"{tag}-embedding"):
            run_id = thread.start({"tag": tag})
            effects.reach(tag, "embedding")
            thread.cancel(run_id, "rollback")
        effects.reach(tag, "refused", times=2)
        for table in ("store", "store_vectors"):
            assert sql(postgres.url(), f"SELECT key FROM {table}") == [{"key": "early"}]
        gateway.kill()
