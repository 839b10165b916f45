"""The kinds of graph that a langgraph.json can name."""

import ormsgpack
import pytest

from tests.helpers import User, ok, said, sql


def test_factories(alice, effects):
    assert alice.thread("from_nothing").wait({})["seen"] == "nothing"
    assert alice.thread("from_config").wait({}, context={"model": "large"})["seen"] == [alice.name, "large"]
    thread = alice.thread("from_runtime")
    assert thread.wait({}, context={"model": "large"})["seen"] == [alice.name, "threads.create_run", "large"]
    thread.state()
    ok(thread.edit({"tag": "t"}))
    assert effects.of(thread.id) == ["threads.create_run", "threads.read", "threads.update"]


def test_a_factory_that_fails_fails_its_run_only(alice):
    thread = alice.thread("from_config")
    error = thread.wait({}, context={"break": True})["__error__"]
    assert "secret" not in error["message"]
    assert thread.get()["status"] == "error"
    assert thread.wait({})["seen"] == [alice.name, None]


def test_the_graphs_own_classes_load_as_themselves_on_any_replica(alice, replica):
    thread = alice.thread("typed")
    thread.wait({})
    assert thread.by(alice.but(replica)).wait({})["kinds"] == ["Address", "Colour", "Unlisted"]


def test_a_stored_row_cannot_make_the_server_call_anything(gateway, alice, tmp_path):
    thread = alice.thread("typed")
    thread.wait({})
    planted = ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb(["os", "mkdir", str(tmp_path / "made")])))
    sql(
        gateway.database_url,
        "UPDATE checkpoint_blobs SET blob = %s WHERE thread_id = %s AND channel = 'anything'",
        planted,
        thread.id,
    )
    sql(gateway.database_url, "UPDATE threads SET fence = 0 WHERE thread_id = %s", thread.id)  # no longer hot

    assert thread.state()["values"]["visits"] == 1
    assert thread.wait({})["anything"] == str(tmp_path / "made")  # the argument, as plain data
    assert not (tmp_path / "made").exists()


def test_the_functional_api(alice, effects, tag):
    thread = alice.thread("functional")
    assert thread.wait({"tag": tag, "number": 4})["__interrupt__"][0]["value"] == "go on?"
    assert ok(thread.resume("yes")) == {"doubled": 8, "answer": "yes"}
    assert effects.of(tag) == ["double"]


def test_a_delta_channel(alice):
    thread, expected = alice.thread("delta"), []
    for turn in range(8):
        expected += [f"in:{turn}", f"count:{2 * turn + 1}"]
        assert thread.wait({"items": [f"in:{turn}"]})["items"] == expected
    assert thread.state()["values"]["items"] == expected


def test_the_state_of_a_paused_subgraph(alice, tag):
    thread = alice.thread("nested")
    thread.wait({"tag": tag})
    (task,) = thread.state(subgraphs=True)["tasks"]
    assert task["state"]["next"] == ["ask"]
    (task,) = thread.state()["tasks"]
    assert ok(alice.post(f"{thread.path}/state/checkpoint", json={"checkpoint": task["checkpoint"]}))["next"] == ["ask"]
    assert [state["next"] for state in thread.history(checkpoint=task["checkpoint"])] == [["ask"], ["__start__"]]


@pytest.mark.parametrize(("durability", "checkpoints"), [("sync", 5), ("async", 5), ("exit", 1)])
def test_durability_modes(alice, tag, durability, checkpoints):
    thread = alice.thread("steps")
    assert thread.wait({"tag": tag}, durability=durability) == thread.state()["values"]
    assert len(thread.history()) == checkpoints


def test_run_metadata_filters_history(alice):
    thread = alice.thread()
    thread.wait(said("one"), metadata={"batch": "a", "step": "mine"})
    thread.wait(said("two"))
    assert [state["metadata"]["step"] for state in thread.history(metadata={"batch": "a"})] == [1, 0, -1]


def test_a_packaged_project_with_an_env_file(launch, project):
    graph = """
import os
from langgraph.graph import START, StateGraph
from .state import State
graph = StateGraph(State).add_node("n", lambda s: {"seen": [os.environ["GREETING"], __name__]})
graph.add_edge(START, "n")
"""
    files = {
        "src/helper/__init__.py": "",
        "src/helper/state.py": "from typing import TypedDict\nclass State(TypedDict):\n    seen: list",
        "src/helper/graph.py": graph,
        "settings.env": "\ufeffGREETING='hej hej'\r\n",
    }
    graphs = {"by_path": "./src/helper/graph.py:graph", "by_name": "helper.graph:graph"}
    user = User(launch(config=project(files=files, graphs=graphs, env="settings.env")))
    for graph_id in graphs:
        assert user.thread(graph_id).wait({})["seen"] == ["hej hej", "helper.graph"]
