"""Erasure reaches archived children and what was in the database before the gateway, and the log says what went."""

import json

import pytest
from langgraph.store.postgres import PostgresStore

from tests.helpers import ADMIN, DELETE, User, at_once, eventually, ok, refused, said, texts, unique


@pytest.mark.parametrize("listed", [True, False], ids=["archived now", "archived by 0.1"])
def test_an_archived_child_is_erased_by_its_own_id(site, tag, listed):
    parent, child, grandchild, sibling = (site.alice.thread() for _ in range(4))
    for thread, words in ((parent, "stays"), (child, tag), (grandchild, tag), (sibling, "stays")):
        thread.stream(said(words))
    for below, above in ((child, parent), (grandchild, child), (sibling, parent)):
        site.make_child(below, above)
    site.expire(parent)
    if not listed:
        site.sql("UPDATE archives SET children = NULL")
    refused(site.bob.delete(child.path), 404)
    refused(User(site.gateway, site.alice.name, "other", permissions=[DELETE, ADMIN]).delete(child.path), 404)
    assert site.places_holding(tag) == {"the archive"}
    ok(site.alice.delete(child.path), 204)
    assert site.places_holding(tag) == set()
    refused(site.alice.delete(grandchild.path), 404)
    site.command("restore", parent.id)
    assert site.live(parent, child, grandchild, sibling) == [parent, sibling]
    assert texts(sibling.state()["values"])[0] == "stays"


def test_archived_siblings_are_erased_at_once(site, tag):
    parent, *children = (site.alice.thread() for _ in range(5))
    for child in children:
        child.wait(said(tag))
        site.make_child(child, parent)
    site.expire(parent)
    assert ok(site.admin.post("/threads/prune", json={"thread_ids": [children[0].id]})) == {"pruned_count": 1}
    at_once(lambda child=child: ok(site.alice.delete(child.path), 204) for child in children[1:])
    assert site.places_holding(tag) == set()
    site.command("restore", parent.id)


def test_items_of_the_stock_store_go_with_the_adopted_user_that_they_name(site):
    alice, bob, other = site.alice.name, site.bob.name, unique("tenant")
    for tenant, owner in ((site.tenant, alice), (site.tenant, bob), (other, alice)):
        entry = {"tenant_id": tenant, "action": "thread_adopted", "detail": {"owner_id": owner}}
        site.sql("SELECT record_audit(%s::jsonb)", json.dumps([entry]))
    namespaces = {
        "hers": ("memories", alice),
        "hers too": (site.tenant, alice, "notes"),
        "namesake's": (other, alice),
        "his": ("memories", bob),
        "tenant's": (site.tenant, "rules"),
        "nobody's": ("memories", "general"),
    }
    with PostgresStore.from_conn_string(site.url) as stock:
        for key, namespace in namespaces.items():
            stock.put(namespace, key, {})
    ok(site.bob.put("/store/items", json={"namespace": [alice], "key": "about her", "value": {}}), 204)

    def left():
        return {row["key"] for row in site.sql("SELECT key FROM store")} & {*namespaces, "about her"}

    ok(User(site.gateway, tenant=unique(), permissions=[ADMIN]).delete(f"/admin/users/{alice}"))
    ok(site.admin.delete("/admin/users/memories"))
    assert len(left()) == 7
    ok(site.admin.delete(f"/admin/users/{alice}"))
    assert left() == {"namesake's", "his", "tenant's", "nobody's", "about her"}
    ok(site.admin.delete(f"/admin/tenants/{site.tenant}"))
    assert left() == {"namesake's", "nobody's"}
    site.sql("DELETE FROM store")


def test_the_log_has_what_it_takes_to_erase_again(site):
    def logged(event):
        lines = [json.loads(line) for line in site.gateway.log_file.read_text().splitlines() if site.tenant in line]
        return [line for line in lines if line["event"] == event and line["tenant_id"] == site.tenant]

    threads = sorted(site.bob.thread().id for _ in range(2))
    ok(site.bob.post("/threads/delete", json={"all": True}))
    ok(site.admin.delete(f"/admin/users/{site.alice.name}"))
    ok(site.admin.delete(f"/admin/tenants/{site.tenant}"))
    eventually(lambda: logged("tenant_erased"), 5)
    assert [line["erased_user_id"] for line in logged("user_erased")] == [site.alice.name]
    assert [sorted(line["thread_ids"]) for line in logged("threads_erased")] == [threads]
