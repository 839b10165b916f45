"""Which votes count, and what the record keeps of them."""

import pytest

from tests.approvals.support import copy_of
from tests.helpers import eventually, ok, said, sql

YES, NO = {"type": "approve"}, {"type": "reject"}


@pytest.mark.parametrize("later", [{}, {"value": {"decisions": [YES, YES]}}])
def test_a_refused_call_stays_refused(office, effects, tag, later):
    thread = office.request("tools_by_amount", said(f"send {tag} {tag}-fraud"))
    (approval,) = thread.pending()
    ok(office.reviewer.decide(approval, value={"decisions": [YES, NO]}, comment="fraud"))
    eventually(lambda: thread.get()["status"] != "busy")
    copy = copy_of(thread)
    decided = office.decide(thread, by=office.second, **later)
    assert (decided["status"], effects.of(tag), effects.of(f"{tag}-fraud")) == ("approved", ["send"], [])
    assert [(one["user_id"], one["refused_calls"], one["comment"]) for one in decided["votes"]] == [
        (office.reviewer.name, [1], "fraud"),
        (office.second.name, [], None),
    ]
    audited = {one["user_id"]: one["detail"] for one in ok(office.admin.get("/audit")) if one["action"] == "approved"}
    assert audited[office.reviewer.name]["refused_calls"] == [1]
    for person in (office.second, office.person("third", roles=["finance"])):
        assert office.decide(copy, by=person)["refused_calls"] == [1]
    assert effects.of(f"{tag}-fraud") == []


def test_refusals_add_up_to_a_rejection(office, effects, tag):
    thread = office.request("tools_by_amount", said(f"send {tag} {tag}-other"))
    office.decide(thread, value={"decisions": [YES, NO]})
    assert office.decide(thread, value={"decisions": [NO, YES]}, by=office.second)["status"] == "rejected"
    assert effects.of(tag) == effects.of(f"{tag}-other") == []


def test_a_vote_that_no_longer_counts_stays_on_the_record_until_its_voter_is_erased(office, tag):
    thread = office.request("two_people", {"tag": tag})
    ok(office.reviewer.decide(*thread.pending(), value="less", comment="too much"))
    path = "/approvals/" + office.decide(thread, by=office.second)["approval_id"]
    office.decide(thread, by=office.person("third", roles=["finance"]))
    votes = ok(office.reviewer.get(path))["votes"]
    assert [(one["value"], one["comment"]) for one in votes] == [("less", "too much"), (True, None), (True, None)]
    ok(office.admin.delete(f"/admin/users/{office.reviewer.name}"))
    assert "too much" not in office.clerk.get(path).text


def test_an_erased_persons_vote_goes_at_once(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    office.decide(thread)
    ok(office.admin.delete(f"/admin/users/{office.reviewer.name}"))
    assert [one["approved_by"] for one in thread.pending()] == [[]]
    assert (office.decide(thread, by=office.second)["approved_by"], effects.of(tag)) == ([office.second.name], [])


def test_an_erasure_leaves_the_votes_of_others(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    office.decide(thread, value="less")
    office.decide(thread, by=office.second)
    ok(office.admin.delete(f"/admin/users/{office.reviewer.name}"))
    office.decide(thread, by=office.person("third", roles=["finance"]))
    assert effects.of(tag) == ["pay"]


def test_an_erased_persons_vote_does_not_count_for_a_queued_run(office, effects, tag, gateway):
    thread = office.request("two_people", {"tag": tag})
    answer = {office.decide(thread)["interrupt_id"]: True}
    run_id = office.steerer_of(thread).start(command={"resume": answer}, after_seconds=600)
    ok(office.admin.delete(f"/admin/users/{office.reviewer.name}"))
    sql(gateway.database_url, "UPDATE runs SET start_at = now() WHERE run_id = %s", run_id)
    eventually(lambda: thread.run(run_id)["status"] in ("success", "error"))
    assert ([one["approved_by"] for one in thread.pending()], effects.of(tag)) == ([[]], [])


def test_a_blocked_persons_vote_does_not_count(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    office.decide(thread)
    ok(office.admin.put(f"/admin/blocks/users/{office.reviewer.name}"), 204)
    decided = office.decide(thread, by=office.second)
    assert (decided["status"], decided["approved_by"], effects.of(tag)) == ("pending", [office.second.name], [])
    office.decide(thread, by=office.person("third", roles=["finance"]))
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("while_queued", [False, True])
def test_a_vote_goes_with_its_grant(office, effects, tag, gateway, while_queued):
    thread, first, second = office.request("two_peers", {"tag": tag}), office.person("a"), office.person("b")
    for person in (first, second):
        thread.share(person, "approve")
    answer = {office.decide(thread, by=first)["interrupt_id"]: True}
    if not while_queued:
        thread.share(first, "read")
    run_id = thread.by(second).start(command={"resume": answer}, after_seconds=600)
    ok(office.clerk.delete(f"{thread.path}/grants/{first.name}"), 204)
    sql(gateway.database_url, "UPDATE runs SET start_at = now() WHERE run_id = %s", run_id)
    eventually(lambda: thread.run(run_id)["status"] in ("success", "error"))
    assert (len(thread.pending()), effects.of(tag)) == (1, [])
