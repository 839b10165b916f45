"""A graph that keeps the store of its first run, as LangMem's managers do."""

from tests.helpers import User

KEEPER = """
import asyncio, functools
from effects import line, record, wait_while_held
from jobs import Job
from langgraph.config import get_store

kept = functools.cache(lambda name: get_store())

async def remember(state):
    store, tag = kept(state["note"]), state["tag"]
    record(tag, "kept")
    await wait_while_held(tag)
    await store.aput(("notes",), tag, {})
    if tag.startswith("in-thread"):
        found = await asyncio.get_running_loop().run_in_executor(None, store.search, ("notes",))
    else:
        found = await store.asearch(("notes",))
    return {"note": sorted(item.key for item in found)}

graph = line(Job, remember)
"""


def test_a_kept_store_serves_the_run_that_calls_it_and_refuses_if_that_is_in_doubt(launch, project, effects, tag):
    gateway = launch(config=project(graphs={"keeper": "./keeper.py:graph"}, files={"keeper.py": KEEPER}))
    alice, bob = User(gateway).thread("keeper"), User(gateway, tenant="other").thread("keeper")
    assert alice.wait({"note": "store", "tag": "in-thread"})["note"] == ["in-thread"]
    assert bob.wait({"note": "store", "tag": "b"})["note"] == ["b"]
    assert alice.wait({"note": "store", "tag": "a"})["note"] == ["a", "in-thread"]
    assert bob.wait({"note": "store", "tag": "in-thread-too"})["__error__"]["error"] == "PermissionError"

    with effects.holding(tag):
        run_id = alice.start({"note": "another store", "tag": tag})
        effects.reach(tag, "kept")
        assert bob.wait({"note": "another store", "tag": "c"})["__error__"]["error"] == "PermissionError"
    assert alice.join(run_id)["note"] == ["a", "in-thread", tag]
