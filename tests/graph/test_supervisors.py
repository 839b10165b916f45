"""The examples, and the rest of threadgate.graph's workers and guards, through a real gateway."""

import json
import secrets
import shutil
from pathlib import Path

import pytest

from tests.commands import ForkedGateway
from tests.helpers import PROJECT, Thread, User, eventually, ok, refused, sql, unique
from threadgate.graph import event

EXAMPLES = Path(__file__).parents[2] / "examples" / "supervisors"


@pytest.fixture(scope="module")
def server(new_database, tmp_path_factory):
    folder = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("examples") / "supervisors")
    shutil.copy(PROJECT / "teams.py", folder)
    config = folder / "langgraph.json"
    manifest = json.loads(config.read_text())
    manifest["graphs"] |= {name: f"./teams.py:{name}" for name in ("board", "stubborn", "uncounted")}
    config.write_text(json.dumps(manifest))
    with ForkedGateway(config, new_database()) as process:
        yield process


@pytest.fixture
def user(server):
    return User(server)


def test_shared_state_keeps_each_finding_once_and_every_event(user):
    thread = user.thread("shared_state")
    first = thread.wait({"question": "Refunds and shipping?"})
    assert first["answer"] == "Refunds take five days. Shipping is free over 50."
    assert [one["type"] for one in first["events"]] == ["searched", "searched", "snapshot:searches"]

    second = thread.wait({"question": "Invoices?", "events": event("searched", "wiki")})
    assert [one["topic"] for one in second["findings"]] == ["refunds", "shipping", "invoices"]
    assert second["searches"] == {"wiki": 3, "tickets": 2}
    assert second["events"][:3] == first["events"]
    assert thread.state()["values"].items() >= second.items()


def test_a_loop_ends_in_its_error_node_and_the_next_turn_starts_afresh(user):
    thread = user.thread("shared_state")
    for turn in (1, 2):
        assert thread.wait({"question": "Weather?"})["searches"] == {"wiki": 2 * turn, "tickets": 2 * turn}
        saved = thread.state()["values"]
        assert (saved["answer"], saved["loop_visits"]) == ("Nothing was found.", {"supervise": 3})
    assert thread.get()["status"] == "idle"
    drawn = ok(user.get("/assistants/shared_state/graph"))["edges"]
    assert {edge["target"] for edge in drawn if edge["source"] == "supervise"} == {"search", "answer", "give_up"}
    assert [edge["target"] for edge in drawn if edge["source"] == "__start__"] == ["supervise"]


def test_visits_are_counted_across_pauses_but_not_across_turns(user):
    thread = user.thread("stubborn")
    thread.wait({"tries": 0})
    ok(thread.resume(True))
    ok(thread.resume(True))
    thread.wait({"tries": 0, "loop_visits": "attempt"})
    results = [ok(thread.resume(True)) for _ in range(3)]
    assert [(one["tries"], "gave_up" in one) for one in results] == [(1, False), (2, False), (3, True)]


def test_a_scoped_worker_pauses_and_resumes_and_only_its_result_is_merged(user):
    thread = user.thread("scoped")
    order = {"items": {"kettle": 2}, "card": "4000123412349876"}
    thread.wait(order)
    [approval] = thread.pending()
    assert (approval["node"], approval["value"]) == ("discount", {"discount": 10, "on": 120})
    [task] = thread.state(subgraphs=True)["tasks"]
    assert task["state"]["values"] == {"items": {"kettle": 2}, "subtotal": 120}
    assert ok(thread.resume(True)) == order | {"total": 110, "receipt": "110 on the card that ends in 9876"}


def test_a_refused_result_fails_the_run_and_leaves_the_state_alone(user):
    thread = user.thread("scoped")
    order = {"items": {"tea": -1}, "card": "4000"}
    assert thread.wait(order)["__error__"]["error"] == "InvalidResult"
    assert thread.state()["values"] == order
    assert thread.wait({"items": {"tea": 1}})["total"] == 4


@pytest.mark.parametrize(("decision", "outcome"), [("approve", "120 spent so far"), ("reject", "rejected")])
def test_each_child_remembers_its_own_turns_and_has_its_own_reviewers(server, decision, outcome):
    owner = User(server, tenant=unique())
    finance = User(server, tenant=owner.tenant, roles=["finance"])
    thread = owner.thread("child_threads")
    first = thread.wait({"orders": {"north": 60, "south": 10}})
    assert first["report"] == {"north": "60 spent so far", "south": "10 spent so far"}

    run_id = thread.start({"orders": {"north": 60, "south": 10}})
    [approval] = eventually(lambda: finance.inbox(status="pending"))
    assert approval["value"] == {"amount": 60, "would_have_spent": 120}
    refused(owner.decide(approval), 403)
    ok(finance.decide(approval, decision))
    assert thread.join(run_id)["report"] == {"north": outcome, "south": "20 spent so far"}


BAD_WRITES = [
    {"notes": [{"id": 7}, {"id": "seven"}]},
    {"notes": {"__overwrite__": ["text"]}},
    {"events": {"__overwrite__": []}},
    {"events": {"type": "no id"}},
]


@pytest.mark.parametrize("bad", BAD_WRITES)
def test_a_bad_write_is_refused_whole_and_the_thread_goes_on(user, bad):
    thread = user.thread("board")
    before = thread.wait({"write": {"notes": {"id": 1}, "events": event("began")}})
    assert next(iter(bad)) in refused(thread.send(bad), 422)
    assert thread.wait({"write": bad})["__error__"]["error"] == "InvalidUpdateError"
    assert thread.state()["values"] == before | {"write": bad}
    assert thread.history()[0]["values"] == before | {"write": bad}

    thread.wait({"write": {"notes": {"id": 2}}})
    after = thread.wait({"write": {}})
    assert ([note["id"] for note in after["notes"]], after["classes"]) == ([1, 2], ["Note"])
    assert after["events"] == before["events"]


def test_after_a_bad_write_a_thread_can_be_edited_and_copied(user):
    thread = user.thread("board")
    thread.wait({"write": {"notes": {"id": 1}}})
    thread.wait({"write": BAD_WRITES[0]})
    ok(thread.edit({"notes": {"id": 2}}, as_node="write"))
    copy = Thread(user, ok(user.post(f"{thread.path}/copy"))["thread_id"], "board")
    assert [note["id"] for note in copy.wait()["notes"]] == [1, 2]


def test_a_replay_forks_the_lists_without_doubling_them(user):
    thread = user.thread("board")
    first = thread.wait({"write": {"notes": {"id": 1}, "events": event("one")}})
    thread.wait({"write": {"notes": {"id": 2}, "events": event("two")}})
    start = [state for state in thread.history() if state["next"] == ["write"]][-1]
    assert thread.wait(checkpoint_id=start["checkpoint_id"]) == first
    assert thread.state()["values"] == first


def test_a_step_stores_what_it_added_and_not_the_whole_list(user, server):
    thread = user.thread("board")
    sizes = []
    for number in range(20):
        text = secrets.token_hex(200)
        thread.wait({"write": {"notes": {"id": number, "text": text}, "events": event("noted", text)}})
        query = " UNION ALL ".join(
            f"SELECT octet_length(blob) AS size FROM {table} WHERE thread_id = %s"
            for table in ("checkpoint_blobs", "checkpoint_writes")
        )
        sizes.append(sum(row["size"] or 0 for row in sql(server.database_url, query, thread.id, thread.id)))
    assert sizes[19] < 2.1 * sizes[9]
    assert len(thread.state()["values"]["notes"]) == 20


def test_a_model_that_reports_no_tokens_is_estimated_and_warned_of_once(user, server):
    for _ in range(2):
        user.thread("uncounted").wait({"messages": ["Hello"]})
    calls = server.logs(event="model_call", model="ParrotFakeChatModel")
    assert [(call["input_tokens"] > 0, call["output_tokens"]) for call in calls] == [(True, 2)] * 2
    [warning] = server.logs(event="model_reports_no_usage")
    assert "stream_usage=True" in warning["advice"]
