"""A shared assistant's values stay in its own rows, and colleagues have them only while it is shared."""

import json

import pytest

from tests.approvals.support import copy_of
from tests.crons.test_crons import fire
from tests.helpers import (
    ADMIN,
    APPROVE,
    DELETE,
    READ,
    RESUME,
    RUN,
    Thread,
    eventually,
    ok,
    refused,
    sql,
    tables_holding,
    unique,
)


class Shared:
    def __init__(self, office, graph):
        self.admin, self.url, self.secret = office.admin, office.gateway.database_url, unique("secret")
        self.creator = office.person("creator", permissions=[READ, RUN, RESUME, APPROVE, DELETE, ADMIN])
        context = {"account": self.secret, "api_key": self.secret}
        self.body = {"graph_id": graph, "context": context, "config": {"tags": [self.secret]}}
        self.id = ok(self.creator.post("/assistants", json=self.body))["assistant_id"]
        self.path = f"/assistants/{self.id}"
        self.share()

    def share(self):
        ok(self.admin.put(f"{self.path}/share"), 204)

    def withdraw(self, how):
        path = {"unshare": f"{self.path}/share", "delete": self.path, "erase": f"/admin/users/{self.creator.name}"}[how]
        assert (self.creator if how == "delete" else self.admin).delete(path).is_success


def start_now(office, thread, run_id):
    sql(office.gateway.database_url, "UPDATE runs SET start_at = now() WHERE run_id = %s", run_id)
    return thread.join(run_id)


@pytest.mark.parametrize("how", ["unshare", "delete", "erase"])
def test_work_that_waits_is_refused_and_can_be_given_up(office, effects, tag, how):
    shared, clerk = Shared(office, "transfer"), office.clerk
    rejected, abandoned = (office.request(shared.id, {"tag": tag}) for _ in range(2))
    copy, delayed = copy_of(rejected), clerk.thread(shared.id)
    run_id = delayed.start({"tag": tag}, after_seconds=3600)
    cron = ok(clerk.post("/runs/crons", json={"assistant_id": shared.id, "schedule": "0 0 1 1 *"}))
    assert tables_holding(shared.url, shared.secret) == {"assistant_versions"}

    shared.withdraw(how)

    assert start_now(office, delayed, run_id)["__error__"]["code"] == "assistant_withdrawn"
    fire(clerk, cron)
    assert ok(clerk.post("/runs/crons/search", json={}))[0]["last_error"] == "There is no such assistant."
    for thread in (rejected, copy):
        refused(office.reviewer.decide(thread.pending()[0]), 403, "assistant_withdrawn")
    assert office.decide(rejected, "reject")["status"] == "rejected"
    abandoned.wait(command={"goto": "__end__"})
    assert [(one.get()["status"], one.pending()) for one in (rejected, abandoned)] == [("idle", [])] * 2
    assert effects.of(tag) == []
    assert tables_holding(shared.url, shared.secret) == ({"assistant_versions"} if how == "unshare" else set())


def test_a_pause_keeps_its_version_and_goes_on_once_it_is_shared_again(office, tag):
    shared = Shared(office, "transfer")
    thread = office.request(shared.id, {"tag": tag})
    shared.withdraw("unshare")
    ok(shared.creator.patch(shared.path, json={"context": {"account": "another"}}))
    shared.share()
    office.decide(thread)
    assert thread.get()["values"]["paid_as"]["account"] == shared.secret


def test_another_assistant_with_the_same_id_does_not_fill_in(office, tag):
    shared = Shared(office, "transfer")
    thread = office.request(shared.id, {"tag": tag})
    shared.withdraw("delete")
    ok(shared.creator.post("/assistants", json=shared.body | {"assistant_id": shared.id}))
    shared.share()
    refused(office.reviewer.decide(thread.pending()[0]), 403, "assistant_withdrawn")


def test_the_requester_cannot_steer_or_answer_past_it(office, tag):
    shared, user = Shared(office, "payment"), office.person("user")
    thread = user.thread(shared.id)
    thread.wait({"tag": tag})
    shared.withdraw("unshare")
    for command in ({"resume": True}, {"resume": True, "update": {"amount": 1}}):
        refused(thread.send(command=command), 403, "assistant_withdrawn")
    ok(thread.edit({"amount": 2}))
    refused(Thread(user, thread.id, "payment").resume(True), 403, "assistant_withdrawn")


def test_ones_own_deleted_assistant_ends_a_delayed_run_and_not_a_pause(office, tag):
    own = ok(office.clerk.post("/assistants", json={"graph_id": "transfer", "context": {"account": "mine"}}))
    paused, delayed = office.request(own["assistant_id"], {"tag": tag}), office.clerk.thread(own["assistant_id"])
    run_id = delayed.start({"tag": tag}, after_seconds=3600)
    ok(office.clerk.delete(f"/assistants/{own['assistant_id']}"), 204)
    office.decide(paused)
    assert paused.get()["values"]["paid_as"]["account"] == "mine"
    assert start_now(office, delayed, run_id)["__error__"]["code"] == "assistant_withdrawn"


def test_a_child_borrows_what_its_parent_does(office, tag):
    shared, clerk = Shared(office, "approves_child"), office.clerk
    parent = office.request(shared.id, {"tag": tag})
    ok(office.reviewer.decide(parent.pending()[0]))
    (question,) = eventually(lambda: clerk.inbox(kind="question", status="pending"))
    assert tables_holding(shared.url, shared.secret) == {"assistant_versions"}
    child = Thread(clerk, question["thread_id"], "question_then_pay")
    shared.withdraw("unshare")
    refused(child.resume("this"), 403, "assistant_withdrawn")
    shared.share()
    assert ok(child.resume("this"))["paid_as"]["account"] == shared.secret


def test_a_delayed_run_gets_the_values_and_its_error_keeps_none(office, replica):
    shared = Shared(office, "odd")
    thread = office.clerk.thread(shared.id)
    run_id = thread.start({"how": "raise"}, after_seconds=3600)
    start_now(office, thread, run_id)
    finished = {"event": "run_finished", "run_id": run_id}
    (line,) = eventually(lambda: office.gateway.logs(**finished) or replica.logs(**finished))
    assert "hunter2 [redacted]" in line["exception"]
    assert tables_holding(shared.url, shared.secret) == {"assistant_versions"}


@pytest.mark.parametrize("how", ["unshare", "delete", "erase"])
def test_the_copies_that_an_earlier_release_made_go_too(office, tag, how):
    shared = Shared(office, "transfer")
    paused, delayed = office.request(shared.id, {"tag": tag}), office.clerk.thread(shared.id)
    run_id = delayed.start({"tag": tag}, after_seconds=3600)
    (pause,) = sql(shared.url, "SELECT request FROM pauses WHERE thread_id = %s", paused.id)
    copied = {"actor": json.loads(pause["request"])["actor"], "values": {"key": f"{shared.secret}\0"}, "config": {}}
    sql(shared.url, "UPDATE pauses SET request = %s WHERE thread_id = %s", json.dumps(copied).encode(), paused.id)
    sql(shared.url, "UPDATE runs SET format = 1, private = %s WHERE run_id = %s", json.dumps(copied).encode(), run_id)
    shared.withdraw(how)
    assert tables_holding(shared.url, shared.secret) <= {"assistant_versions"}
    assert delayed.run(run_id)["status"] == "interrupted"
    refused(office.reviewer.decide(paused.pending()[0]), 403, "assistant_withdrawn")


def test_values_that_release_0_1_copied_into_a_pause_do_not_come_back_from_the_archive(site):
    def paused(creator, *, shared):
        secret = unique("secret")
        body = {"graph_id": "clarifying", "context": {"account": secret}}
        assistant_id = ok(creator.post("/assistants", json=body))["assistant_id"]
        if shared:
            ok(site.admin.put(f"/assistants/{assistant_id}/share"), 204)
        thread = site.alice.thread(assistant_id)
        thread.wait({"tag": unique()})
        site.sql(
            """
            UPDATE pauses SET request = convert_to(
                (stored_request(request) - 'loan' || jsonb_build_object('values', %s::jsonb))::text, 'UTF8'
            ) WHERE thread_id = %s
            """,
            json.dumps(body["context"]),
            thread.id,
        )
        return thread, f"/assistants/{assistant_id}", secret

    unshared, deleted, still_shared = (paused(site.bob, shared=True) for _ in range(3))
    own = paused(site.alice, shared=False)
    cases = [(unshared, False), (deleted, False), (still_shared, True), (own, True)]
    site.expire(*(thread for (thread, _, _), _ in cases))
    for _, path, _ in (unshared, deleted):
        ok(site.admin.delete(f"{path}/share"), 204)
    ok(site.bob.delete(deleted[1]), 204)
    ok(site.alice.delete(own[1]), 204)
    for (thread, _, secret), is_kept in cases:
        site.command("restore", thread.id)
        assert ("pauses" in tables_holding(site.url, secret)) == is_kept
        if not is_kept:
            refused(thread.resume("an answer", assistant_id="clarifying"), 403, "assistant_withdrawn")
