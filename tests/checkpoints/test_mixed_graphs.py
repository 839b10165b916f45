"""A thread that several graphs run on keeps the state of each."""

from tests.helpers import said


def test_a_thread_keeps_one_graphs_scalars_while_another_runs(alice, tag):
    thread = alice.thread("steps")
    thread.wait({"tag": tag, "count": 5, "note": ["kept"]})
    thread.wait(said("hello"), assistant_id="chat")
    values = thread.wait({"tag": tag})
    assert (values.get("note"), values.get("count")) == (["kept"], 5)
