"""Deleting a thread, a user or a tenant leaves their words in no table and in no archive."""

import uuid
from urllib.parse import quote

import psycopg
import pytest

from tests.helpers import ADMIN, APPROVE, DELETE, READ, RESUME, RUN, User, ok, refused, said, unique
from threadgate.db.pool import Database
from threadgate.db.thread_tables import THREAD_TABLES
from threadgate.retention.tables import USER_TABLES, archived_columns
from threadgate.settings import Settings

# They outlive erasure on purpose, and hold ids and counts only.
RECORDS = {"audit", "usage", "blocks"}


def say_everywhere(site, user, words):
    """Returns a live thread, a paused one and an archived one."""
    live, paused, archived = (
        user.thread("nested_chat", metadata={"title": words}),
        user.thread("payment"),
        user.thread(),
    )
    live.stream(said(words), metadata={"note": words})
    live.wait(said(words), headers={"Idempotency-Key": words})
    paused.wait({"tag": unique(), "amount": 1, "answer": words})
    ok(user.decide(paused.pending()[0], "reject", comment=words))
    paused.wait({"tag": unique(), "answer": words}, multitask_strategy="enqueue")
    archived.wait(said(words))
    site.expire(archived)
    return live, paused, archived


def keep_things(user, words):
    cron = {"assistant_id": "chat", "schedule": "0 0 1 1 *", "input": said(words)}
    ok(user.post("/runs/crons", json=cron))
    ok(user.post("/assistants", json={"graph_id": "chat", "name": words}, headers={"Idempotency-Key": words + "2"}))
    ok(user.put("/store/items", json={"namespace": ["notes"], "key": "k", "value": {"text": words}}), 204)
    ok(user.post("/runs", json={"assistant_id": "chat", "input": said(words), "after_seconds": 600}))


async def test_every_table_with_a_thread_or_a_user_is_accounted_for(site):
    def having(column):
        query = "SELECT table_name FROM information_schema.columns WHERE table_schema = 'public' AND column_name = %s"
        return {row["table_name"] for row in site.sql(query, column)}

    db = Database(Settings(database_url=site.url, _env_file=None))
    await db.open()
    archived = set(await archived_columns(db))
    await db.close()
    not_archived = {table.name for table in THREAD_TABLES if not table.archive}
    erased = {table.name for table in THREAD_TABLES if table.user_erasure and "user_id" in table.user_erasure.named_in}
    assert having("thread_id") | having("run_id") == archived | {*not_archived, "archives", "audit"}
    assert having("user_id") == {*erased, *USER_TABLES, *RECORDS, "threads", "archives"} - {"blocks"}
    assert having("tenant_id") - having("user_id") - archived == {"blocks", "denial_counts"}


def test_deleting_threads(site):
    words = unique("words")
    threads = say_everywhere(site, site.alice, words)
    assert {"the archive", "run_events", "approvals", "idempotency_keys", "runs"} <= site.places_holding(words)
    for thread in threads:
        refused(site.bob.delete(thread.path), 404, "thread_not_found")
        refused(User(site.gateway, site.alice.name, "other", permissions=[DELETE, ADMIN]).delete(thread.path), 404)
        ok(site.alice.delete(thread.path), 204)
        refused(site.alice.delete(thread.path), 404)
        assert site.places_holding(thread.id) == {"audit"}
    assert site.places_holding(words) == set()


def test_a_restored_thread_leaves_no_copy_behind(site, tag):
    thread = site.alice.thread()
    thread.wait(said(tag))
    site.expire(thread)
    site.command("restore", thread.id)
    ok(site.admin.delete(thread.path), 204)
    assert site.places_holding(tag) == set()


def test_erasure_is_finished_after_the_archive_was_out_of_reach(site, tag):
    thread = site.alice.thread()
    thread.wait(said(tag))
    site.expire(thread)
    away = site.archive.rename(site.archive.with_name("away"))
    try:
        assert "not erased yet" in refused(site.alice.delete(thread.path), 503, "archive_unavailable")
    finally:
        away.rename(site.archive)
    site.command("restore", thread.id, status=1)
    site.sweep()
    assert site.places_holding(tag) == set()


def test_erasing_a_user(site, effects, tag):
    alice, bob, words, others = site.alice, site.bob, unique("words"), unique("others")
    namesake = User(site.gateway, alice.name, "other")
    for user, text in ((alice, words), (bob, others), (namesake, others)):
        say_everywhere(site, user, text)
        keep_things(user, text)
    # What she left in Bob's threads, one of which has expired since.
    shared = [bob.thread("payment"), bob.thread("payment")]
    for thread in shared:
        thread.share(alice, "run", "approve")
        thread.wait({"tag": unique()})
        ok(alice.decide(thread.pending()[0], comment=words))
        thread.join(thread.runs()[0]["run_id"])
    shared[0].by(alice).start({"tag": words}, after_seconds=600)
    site.expire(shared[1])
    site.sql("DELETE FROM archives WHERE tenant_id = %s AND user_id = %s", site.tenant, alice.name)  # an old backup
    untouched = namesake.get("/export").text

    with effects.holding(tag):
        alice.thread("steps").start({"tag": tag, "note": words})
        effects.reach(tag, "second")
        assert ok(site.admin.delete(f"/admin/users/{alice.name}")) == {"deleted_count": 4}
    assert site.places_holding(words) == set()
    assert namesake.get("/export").text == untouched
    assert bob.get("/export").text.count(f'"text":"{others}"') == 1
    site.command("restore", shared[1].id)
    for thread in shared:
        assert thread.state()["values"]["log"] == ["paid:100"]
        assert ok(bob.get(f"{thread.path}/grants")) == []
    (entry,) = ok(site.admin.get("/audit", params={"action": "user_erased"}))
    assert (entry["user_id"], entry["detail"]) == (site.admin.name, {"erased": alice.name})
    assert effects.of(tag) == ["first", "second"]


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize("name", ["ann", 'Ann "A, B" {li}'])
def test_a_guest_is_erased_alike_from_live_and_archived_threads(site, tag, archived, name):
    guest, words = User(site.gateway, name, site.tenant), unique("words")
    approved, asked, owners = site.bob.thread("payment"), site.bob.thread("clarifying"), site.bob.thread("clarifying")
    approved.wait({"tag": tag})
    approved.join(ok(site.bob.decide(approved.pending()[0], comment=words))["run_id"])
    # As if she had been the first of two to approve, which is all that names her in this thread.
    site.sql("UPDATE approvals SET approved_by = %s::text || approved_by WHERE thread_id = %s", name, approved.id)
    for thread in (asked, owners):
        thread.share(guest, "run")
    asked.by(guest).stream({"tag": tag}, context={"account": words})
    owners.wait({"tag": tag})
    threads = approved, asked, owners
    if archived:
        site.expire(*threads)
        assert site.live(*threads) == []

    ok(site.admin.delete(f"/admin/users/{quote(name)}"))
    assert site.places_holding(words) == set()
    for thread in threads if archived else ():
        site.command("restore", thread.id)
    assert [one["status"] for one in site.bob.inbox(thread_id=asked.id, kind="question")] == ["superseded"]
    assert (asked.runs(), ok(site.bob.get(f"{asked.path}/grants"))) == ([], [])
    assert len(owners.pending(kind="question")) == 1


def test_erasing_a_tenant(site):
    words, others, outsider = unique("words"), unique("others"), User(site.gateway, tenant=site.tenant + "2")
    for user, text in ((site.alice, words), (outsider, others)):
        say_everywhere(site, user, text)
        keep_things(user, text)
    ok(site.bob.put("/store/items", json={"namespace": ["handbook"], "key": "k", "value": {"text": words}}), 204)
    untouched = site.places_holding(others)
    refused(
        site.alice.but(permissions=[READ, RUN, RESUME, APPROVE, DELETE]).delete(f"/admin/tenants/{site.tenant}"), 403
    )
    refused(site.admin.delete(f"/admin/tenants/{outsider.tenant}"), 403, "not_allowed")
    assert ok(site.admin.delete(f"/admin/tenants/{site.tenant}")) == {"deleted_count": 4}
    assert site.places_holding(words) == set()
    assert site.places_holding(site.alice.name) <= RECORDS
    assert site.places_holding(others) == untouched


def test_a_hold_stops_every_kind_of_deletion(site, tag):
    alice, admin = site.alice, site.admin
    parent, held, child, free = (alice.thread() for _ in range(4))
    for thread in (parent, held):
        thread.wait(said("evidence"))
    site.make_child(held, parent)
    site.make_child(child, held)
    keep_things(alice, tag)
    ok(admin.put(f"{held.path}/hold"), 204)
    assert [hold["thread_id"] for hold in ok(admin.get("/admin/holds"))] == [held.id]
    before = held.history(), site.places_holding(tag)
    for response in (
        *(user.delete(thread.path) for user in (alice, admin) for thread in (parent, held, child)),
        alice.delete(f"{parent.path}/runs/{parent.runs()[0]['run_id']}"),
        alice.post("/threads/prune", json={"thread_ids": [free.id, held.id]}),
        alice.post("/threads/prune", json={"thread_ids": [held.id], "strategy": "keep_latest"}),
        alice.post("/threads/delete", json={"all": True}),
        admin.delete(f"/admin/users/{alice.name}"),
        admin.delete(f"/admin/tenants/{site.tenant}"),
    ):
        assert "legal hold" in refused(response, 409, "thread_on_hold")
    with pytest.raises(psycopg.errors.RestrictViolation):
        site.sql("DELETE FROM threads")
    assert (held.history(), site.places_holding(tag)) == before
    assert len(site.live(parent, held, child, free)) == 4
    ok(admin.delete(f"{held.path}/hold"), 204)
    assert ok(alice.post("/threads/prune", json={"thread_ids": [parent.id, child.id]})) == {"pruned_count": 2}
    assert site.live(parent, held, child, free) == [free]


def test_prune_passes_over_what_is_not_the_callers(site):
    mine, chat, theirs, shared = site.alice.thread(), site.alice.thread(), site.bob.thread(), site.bob.thread()
    for thread in (chat, theirs):
        thread.wait(said("hello"))
    shared.share(site.alice, "read")
    refused(site.alice.post("/threads/prune", json={"thread_ids": [mine.id, shared.id]}), 403)
    wanted = {"thread_ids": [chat.id, theirs.id], "strategy": "keep_latest"}
    assert ok(site.alice.post("/threads/prune", json=wanted)) == {"pruned_count": 1}
    assert (len(chat.history()), len(theirs.history())) == (1, 3)
    wanted = {"thread_ids": [mine.id, mine.id.upper(), theirs.id, str(uuid.uuid4())]}
    assert ok(site.alice.post("/threads/prune", json=wanted)) == {"pruned_count": 1}
    assert site.live(mine, chat, theirs, shared) == [chat, theirs, shared]


def test_bulk_delete_takes_only_what_its_filter_names(site):
    alice = site.alice
    drafts = [alice.thread(metadata={"kind": "draft"}) for _ in range(105)]  # more than one batch
    final, theirs = alice.thread(metadata={"kind": "final"}), site.bob.thread(metadata={"kind": "draft"})
    theirs.share(alice, "delete")
    for body in ({}, {"metadata": {}}, {"metdata": {"kind": "draft"}}, {"status": "idle", "older": 1}):
        refused(alice.post("/threads/delete", json=body), 422)
    wanted = {"metadata": {"kind": "draft"}}
    refused(alice.but(permissions=[DELETE]).post("/threads/delete", json=wanted), 403)
    last = max(drafts, key=lambda thread: thread.id)
    ok(site.admin.put(f"{last.path}/hold"), 204)
    refused(alice.post("/threads/delete", json=wanted), 409, "thread_on_hold")
    ok(site.admin.delete(f"{last.path}/hold"), 204)
    assert ok(alice.post("/threads/delete", json={"updated_before": "2020-01-01T00:00:00Z"})) == {"deleted_count": 0}
    assert ok(alice.post("/threads/delete", json=wanted)) == {"deleted_count": 105}
    assert site.live(*drafts, final, theirs) == [final, theirs]
