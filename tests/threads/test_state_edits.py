"""A state edit and the thread's summary are stored together, or not at all."""

import pytest

from tests.helpers import User, ok, refused, sql

FAIL_SUMMARY = """
CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'the disk is full'; END $$;
CREATE TRIGGER fail BEFORE UPDATE OF state_values ON threads FOR EACH ROW EXECUTE FUNCTION fail();
"""


def test_an_edit_whose_summary_is_not_stored_changes_nothing(launch, project, tag):
    alice = User(launch(config=project("payment", "nested")))
    url, threads = alice.gateway.database_url, [alice.thread(graph) for graph in ("payment", "nested")]
    for thread in threads:
        thread.wait({"tag": tag, "amount": 1})
    addresses = [{}, {"checkpoint": threads[1].state()["tasks"][0]["checkpoint"]}]

    def everything():
        return [(one.get()["values"], one.state(subgraphs=True), one.history(), one.pending()) for one in threads]

    before = everything()
    sql(url, FAIL_SUMMARY)
    for thread, address in zip(threads, addresses, strict=True):
        refused(thread.edit({"amount": 2}, **address), 500)
    assert everything() == before
    sql(url, "DROP TRIGGER fail ON threads")
    for thread, address in zip(threads, addresses, strict=True):
        ok(thread.edit({"amount": 2}, **address))
        assert thread.get()["values"] == thread.state()["values"]
        assert ok(thread.resume(True))["log"] == ["paid:2"]


@pytest.mark.parametrize("steps", [1, 4, 7])
def test_the_summary_of_an_edit_has_the_whole_of_each_delta_channel(alice, steps):
    updates = [{"updates": [{"values": {"debits": [n], "credits": [n]}, "as_node": "book"}]} for n in range(steps)]
    thread = alice.thread("ledger", metadata={"graph_id": "ledger"}, supersteps=updates)
    expected = {"debits": list(range(steps)), "credits": list(range(steps))}
    assert thread.get()["values"] == thread.state()["values"] == expected
    first = thread.state()["checkpoint"]
    for number in range(6):
        ok(thread.edit({"debits": [number]}, as_node="book"))
        expected["debits"].append(number)
        assert thread.get()["values"] == thread.state()["values"] == expected
    ok(thread.edit({"credits": [-1]}, as_node="book", checkpoint=first))
    expected = {"debits": list(range(steps)), "credits": [*range(steps), -1]}
    assert thread.get()["values"] == thread.state()["values"] == expected
