"""A graph's `output_schema` decides what a run's results hold. The thread keeps the whole state."""

from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk import get_sync_client

from tests.helpers import ok

OUTPUT = {"answer": "42", "log": ["drafted"]}


def test_results_hold_only_the_output_on_any_replica_and_at_any_time(alice, replica):
    thread = alice.thread("discreet")
    assert thread.wait({"question": "q"}) == OUTPUT
    run_id, elsewhere = thread.runs()[0]["run_id"], thread.by(alice.but(replica))
    assert elsewhere.join(run_id) == OUTPUT
    assert thread.get()["values"] == thread.state()["values"] == OUTPUT | {"question": "q", "scratch": "hidden draft"}
    never_began = thread.start({"question": "q"}, after_seconds=3600)
    thread.cancel(never_began)
    assert thread.join(never_began) == OUTPUT
    thread.wait({"question": "again"})
    assert elsewhere.join(run_id) == OUTPUT


def test_streams_and_pauses_hold_only_the_output(alice):
    thread = alice.thread("discreet")
    _, *events = thread.stream({"question": "ask"}, stream_mode=["values", "updates"])
    asked = {"__interrupt__": thread.state()["interrupts"]}
    assert [(event.name, event.data) for event in events] == [
        ("updates", {"think": None}),
        ("updates", {"draft": {"log": ["drafted"]}}),
        ("values", {"log": ["drafted"]}),
        ("updates", asked),
        ("values", {"log": ["drafted"]} | asked),
    ]
    assert thread.join(thread.runs()[0]["run_id"]) == {"log": ["drafted"]} | asked
    assert ok(thread.resume(True)) == OUTPUT


def test_a_remote_graph_returns_only_the_output(gateway, alice):
    client = get_sync_client(url=gateway.url, headers={"Authorization": alice.http.headers["authorization"]})
    assert RemoteGraph("discreet", sync_client=client).invoke({"question": "q"}) == OUTPUT
