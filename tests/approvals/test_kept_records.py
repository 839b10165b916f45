"""Where policy names reviewers, their record outlives the thread."""

import pytest

from tests.approvals.support import Office
from tests.helpers import ok, refused, tables_holding, unique


@pytest.fixture
def paid(office, tag):
    thread = office.request("asks_as_told", {"tag": tag, "request": {"payee": tag}})
    record = office.decide(thread, value={"amount": 90})
    ok(office.clerk.delete(thread.path), 204)
    return thread, record


def test_a_clerk_who_deletes_her_thread_leaves_the_record(office, paid):
    thread, record = paid
    assert office.reviewer.inbox() == office.reviewer.inbox(thread_id=thread.id) == [record]
    refused(office.reviewer.get(f"{thread.path}/runs/{record['run_id']}"), 404)

    newcomer = office.person("newcomer")
    newcomer.thread(thread_id=thread.id).share(office.second, "read")
    assert newcomer.inbox(thread_id=thread.id) == office.second.inbox(thread_id=thread.id) == []
    refused(office.reviewer.get(f"{thread.path}/runs/{record['run_id']}"), 404)


def test_an_undecided_request_and_an_own_decision_go_with_their_thread(office, alice, tag):
    words = unique()
    pending, own = office.request("asks_as_told", {"tag": tag, "request": words}), alice.thread("payment")
    own.wait({"tag": tag})
    ok(own.resume(words))
    for thread in (pending, own):
        ok(thread.user.delete(thread.path), 204)
    assert not tables_holding(office.gateway.database_url, words)


@pytest.mark.parametrize("what", ["thread", "user", "tenant"])
def test_an_administrators_erasure_takes_it(office, paid, what):
    paths = {
        "thread": paid[0].path,
        "user": f"/admin/users/{office.clerk.name}",
        "tenant": f"/admin/tenants/{office.tenant}",
    }
    assert office.admin.delete(paths[what]).is_success
    assert office.reviewer.inbox() == []


def test_erasing_a_later_user_of_the_thread_id_takes_only_their_own_record(office, paid, tag):
    thread, record = paid
    newcomer = office.person("newcomer")
    again = newcomer.thread("transfer", thread_id=thread.id)
    again.wait({"tag": tag})
    office.decide(again)
    assert len(office.reviewer.inbox()) == 2

    ok(office.admin.delete(f"/admin/users/{newcomer.name}"))
    assert office.reviewer.inbox() == [record]


def test_retention_takes_it_and_the_owners_ttl_does_not(site, tag):
    office = Office(site.gateway)
    thread = office.request("transfer", {"tag": tag})
    record = office.decide(thread)
    site.configure("[retention]\nidle_days = 30\n")
    site.expire(thread)
    assert (site.live(thread), office.reviewer.inbox()) == ([], [record])
    site.command("restore", thread.id)
    assert office.reviewer.inbox() == [record]

    ok(office.clerk.delete(thread.path), 204)
    site.sql("UPDATE approvals SET decided_at = decided_at - interval '31 days'")
    site.sweep()
    assert office.reviewer.inbox() == []
