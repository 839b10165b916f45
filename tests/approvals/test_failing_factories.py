"""A paused thread can be read, decided and left, although its factory fails outside a run or with its old config."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import User, eventually, ok, refused, unique


@pytest.fixture
def expired(office, effects, tag):
    """A request whose token has expired since."""
    token = unique("token")
    thread = office.request("with_token", {"tag": tag}, context={"token": token})
    with effects.holding(token):
        yield thread, token


def test_the_thread_can_be_read(office, gateway, expired):
    thread, token = expired
    for reader in (thread, thread.by(office.reviewer)):
        assert reader.state()["next"] == reader.history()[0]["next"] == ["ask"]
    lines = eventually(lambda: gateway.logs(event="graph_factory_failed", thread_id=thread.id))
    assert "the tool server refuses [redacted]" in lines[0]["exception"]
    assert token not in refused(office.steerer_of(thread).edit({"tag": "other"}), 409, "graph_unavailable")


@pytest.mark.parametrize(("decision", "status"), [("approve", "superseded"), ("reject", "rejected")])
def test_a_decision_pays_nothing_and_the_requester_can_ask_again(office, effects, tag, expired, decision, status):
    thread, _ = expired
    decided = office.decide(thread, decision)
    assert thread.join(decided["run_id"])["__error__"]["code"] == "graph_failed"
    thread.wait({"tag": tag}, context={"token": "fresh"})
    assert ([one["status"] for one in office.clerk.inbox()], effects.of(tag)) == (["pending", status], [])
    office.decide(thread)
    assert effects.of(tag) == ["fresh"]


def test_a_factory_reads_the_api_as_whoever_reads_or_edits_the_thread(gateway, tag):
    owner = User(gateway, unique())
    thread = owner.thread("with_lookup")
    thread.wait({"tag": tag})
    with ThreadPoolExecutor(24) as pool:  # more than the user has places for
        assert list(pool.map(lambda _: thread.state()["next"], range(24))) == [["ask"]] * 24
    assert thread.history()[0]["next"] == ["ask"]
    ok(owner.get("/assistants/with_lookup/graph"))
    ok(thread.edit({"tag": "other"}))
    ok(owner.patch(thread.path, json={"metadata": {"reads_itself": True}}))
    refused(owner.get(f"{thread.path}/state"), 409, "graph_unavailable")


def test_a_factory_that_writes_through_the_api_can_be_approved_rejected_and_asked_again(office, effects, tag):
    thread = office.request("with_client", {"tag": tag})
    refused(office.clerk.get(f"{thread.path}/state"), 409, "graph_unavailable")
    thread.wait({"tag": tag})
    office.decide(thread, "reject")
    assert (thread.get()["status"], effects.of(tag)) == ("idle", [])
    thread.wait({"tag": tag})
    office.decide(thread)
    assert (thread.get()["status"], len(effects.of(tag))) == ("idle", 1)


def test_the_rules_still_hold_when_they_cannot_be_asked_early(office, effects, tag):
    thread = office.request("with_client", {"tag": tag})
    refused(thread.resume(True), 403)
    assert thread.wait(command={"goto": "pay"})["__error__"]["code"] == "missing_permission"
    reader = office.person("reader")
    thread.share(reader, "read")
    refused(thread.by(reader).send(command={"goto": "pay"}), 403)
    assert (len(ok(office.reviewer.get("/approvals"))), len(thread.pending()), effects.of(tag)) == (1, 1, [])
