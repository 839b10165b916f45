"""Sharing, blocks, policy, audit, quotas and usage."""

import json

import psycopg
import pytest

from tests.helpers import ADMIN, READ, User, at_once, eventually, ok, refused, said, sql, tables_holding, texts, unique
from threadgate.db.pool import Database
from threadgate.observability.audit import DENIALS_PER_USER_MINUTE, trim_denials_once
from threadgate.settings import Settings


@pytest.fixture
def tenant():
    return unique("tenant")


@pytest.fixture
def admin(gateway, tenant):
    return User(gateway, unique("admin"), tenant, permissions=[ADMIN])


def test_a_grant_shows_up_in_search_within_the_tenant_only(gateway, alice, bob):
    thread, own = alice.thread(), bob.thread()
    assert thread.share(bob, "run")["permissions"] == ["read", "run"]
    assert [found["thread_id"] for found in ok(bob.post("/threads/search", json={}))] == [own.id, thread.id]
    assert ok(bob.post("/threads/count", json={})) == 2
    assert texts(thread.by(bob).wait(said("from bob"))) == ["from bob"] * 2
    refused(bob.put(f"{thread.path}/grants/carol", json={"permissions": ["read"]}), 403)
    refused(User(gateway, bob.name, "globex").get(thread.path), 404)
    ok(alice.delete(f"{thread.path}/grants/{bob.name}"), 204)
    refused(bob.get(thread.path), 404)


def test_a_run_cannot_be_followed_through_another_thread(alice, bob):
    run_id, own = alice.thread().start(said("private")), bob.thread()
    path = f"{own.path}/runs/{run_id}"
    for response in (bob.get(f"{path}/join"), bob.get(f"{path}/stream"), bob.post(f"{path}/cancel?wait=true")):
        refused(response, 404, "run_not_found")


def test_revoking_ends_an_open_stream_and_a_queued_run(alice, bob, replica, effects, tag):
    thread = alice.thread("steps")
    thread.share(bob, "run")
    theirs = thread.by(bob.but(replica))
    with effects.holding(tag):
        run_id = thread.start({"tag": tag}, stream_mode="updates")
        queued = theirs.start({"tag": f"{tag}-queued"})
        with theirs.rejoining(run_id) as events:
            assert [next(events).name for _ in range(2)] == ["metadata", "updates"]
            ok(alice.delete(f"{thread.path}/grants/{bob.name}"), 204)
            effects.release(tag)
            assert [(event.name, event.data["code"]) for event in events] == [("error", "thread_not_found")]
    assert "__error__" in thread.join(queued)
    assert (effects.of(f"{tag}-queued"), thread.get()["status"]) == ([], "idle")


@pytest.mark.parametrize("kind", ["users", "sessions"])
def test_a_block_holds_at_once_on_every_replica(gateway, replica, admin, tenant, effects, tag, kind):
    user = User(replica, unique(), tenant, session="phone")
    thread = user.thread("steps")
    block = f"/admin/blocks/{kind}/{user.name if kind == 'users' else 'phone'}"
    with effects.holding(tag), thread.streaming({"tag": tag}) as events:
        queued = thread.start({"tag": f"{tag}-queued"})
        ok(admin.put(block), 204)
        for door in (gateway, replica):
            refused(user.but(door).get(thread.path), 403, "blocked")
        assert list(events)[-1].data["code"] == "blocked"
    assert user.but(session="laptop").get(thread.path).status_code == (403 if kind == "users" else 200)
    ok(User(replica, user.name, "globex", session="phone").post("/threads"))
    assert len(ok(admin.get("/admin/blocks"))) == 1
    eventually(lambda: sql(gateway.database_url, "SELECT 1 FROM runs WHERE run_id = %s AND status = 'error'", queued))
    ok(admin.delete(block), 204)
    assert thread.run(queued)["error"]["code"] == "blocked"


def test_policy_keeps_a_graph_from_other_roles_and_tenants(gateway, alice, effects, tag):
    staff = alice.but(roles=["staff"])
    assistant_id = ok(staff.post("/assistants", json={"graph_id": "restricted"}))["assistant_id"]
    default_id = ok(staff.get("/assistants/restricted"))["assistant_id"]
    for user in (alice, User(gateway, tenant="globex", roles=["staff"])):
        for name in ("restricted", default_id, *([assistant_id] if user is alice else [])):
            refused(user.thread(name).send({"tag": tag}), 403, "graph_not_allowed")
            refused(user.post("/runs", json={"assistant_id": name, "input": {"tag": tag}}), 403)
            refused(user.get(f"/assistants/{name}/graph"), 403)
        refused(user.thread(metadata={"graph_id": "restricted"}).edit({"tag": tag}), 403)
        refused(user.post("/assistants", json={"graph_id": "restricted"}), 403)
        assert ok(user.post("/assistants/search", json={"graph_id": "restricted"})) == []
    assert effects.of(tag) == []
    assert len(staff.thread("restricted").wait({"tag": tag})["log"]) == 3


def test_roles_and_defaults_give_permissions(alice, launch, project):
    thread = alice.but(permissions=[], roles=["member"]).thread()
    thread.wait(said("hi"))
    refused(thread.user.delete(thread.path), 403)
    refused(alice.but(permissions=["openid"]).get(thread.path), 403)

    gateway = launch(config=project("chat", files={"threadgate.toml": 'default_permissions = ["thread:run"]'}))
    ok(User(gateway, permissions=["openid"]).post("/threads"))
    refused(User(gateway, permissions=[READ]).post("/threads"), 403)


def test_the_audit_has_who_did_what_and_no_words(gateway, admin, tenant, tag):
    alice, bob = User(gateway, tenant=tenant, session="s1"), User(gateway, tenant=tenant)
    thread = alice.thread("payment")
    thread.wait({"tag": tag, "amount": tag})
    bob.get(thread.path)
    thread.share(bob, "read")
    run_id = ok(alice.decide(thread.pending()[0], value=tag, comment=tag))["run_id"]
    thread.join(run_id)
    ok(thread.edit({"answer": tag}))
    thread.wait(command={"goto": "pay"})
    ok(alice.delete(f"{thread.path}/grants/{bob.name}"), 204)
    assert ok(admin.get("/admin/threads"))[0].keys().isdisjoint({"values", "metadata"})
    ok(admin.delete(thread.path), 204)

    entries = ok(admin.get("/audit", params={"thread_id": thread.id}))[::-1]
    assert [(entry["action"], entry["user_id"]) for entry in entries] == [
        ("denied", bob.name),
        *((action, alice.name) for action in ("granted", "approved", "steered", "steered", "revoked")),
        ("thread_deleted", admin.name),
    ]
    assert (entries[2]["run_id"], entries[2]["session_id"]) == (run_id, "s1")
    assert ok(admin.get("/audit", params={"request_id": entries[2]["request_id"]})) == [entries[2]]
    assert tag not in json.dumps(entries)
    assert ok(User(gateway, permissions=[ADMIN]).get("/audit", params={"thread_id": thread.id})) == []
    assert tables_holding(gateway.database_url, thread.id) == {"audit"}
    for change in ("UPDATE audit SET user_id = 'x'", "DELETE FROM audit", "TRUNCATE audit"):
        with pytest.raises(psycopg.errors.RaiseException):
            sql(gateway.database_url, change)


async def test_a_flood_of_denials_takes_bounded_space(gateway, admin, tenant):
    user = User(gateway, tenant=tenant)
    user.thread().share(admin, "read")
    for _ in range(5 * DENIALS_PER_USER_MINUTE):
        user.get("/audit")
    assert len(ok(admin.get("/audit?action=denied&limit=1000"))) <= 2 * DENIALS_PER_USER_MINUTE
    assert len(gateway.logs(event="denied", user_id=user.name)) == 5 * DENIALS_PER_USER_MINUTE

    db = Database(Settings(database_url=gateway.database_url))
    await db.open()
    await trim_denials_once(db, 10)
    await db.close()
    assert [entry["action"] for entry in ok(admin.get("/audit"))] == ["denied"] * 10 + ["granted"]


def statuses(users, **body):
    responses = at_once(lambda user=user: user.post("/runs", json=body) for user in users)
    assert all(1 <= int(one.headers["retry-after"]) <= 86400 for one in responses if one.status_code == 429)
    return sorted(response.status_code for response in responses)


@pytest.mark.parametrize(("tenant", "per_user", "per_tenant"), [("per-minute", 3, 5), ("concurrent", 2, 3)])
def test_quotas_hold_across_replicas(gateway, replica, effects, tag, tenant, per_user, per_tenant):
    first, second = ([User(door, name, tenant) for door in (gateway, replica)] * 4 for name in ("one", "two"))
    run = {"assistant_id": "steps", "input": {"tag": tag}}
    with effects.holding(tag):
        assert statuses(first, **run) == [200] * per_user + [429] * (8 - per_user)
        assert statuses(second, **run).count(200) == per_tenant - per_user
    if tenant == "concurrent":
        eventually(lambda: first[0].post("/runs", json=run).status_code == 200)


def test_a_token_budget_and_usage(gateway, replica):
    user = User(gateway, tenant="budget")
    user.thread("tokens").stream(said("one"), stream_mode="messages-tuple")
    user.but(replica).thread("agent").wait(said("two"))
    assert "tokens_per_day" in refused(user.thread("agent").send(said("three")), 429, "quota_exceeded")
    User(gateway, tenant="budget").thread().wait(said("someone else"))

    usage = ok(user.but(permissions=[ADMIN]).get("/usage", params={"user_id": user.name}))
    assert [(row["graph_id"], row["runs"], row["input_tokens"], row["output_tokens"]) for row in usage] == [
        ("tokens", 1, 3, 7),
        ("agent", 1, 3, 7),
    ]
    assert ok(User(gateway, permissions=[ADMIN]).get("/usage", params={"user_id": user.name})) == []
