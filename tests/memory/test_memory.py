import tempfile
from pathlib import Path

import pytest
from pydantic import SecretStr

from tests.helpers import User, ok, refused, sql, unique
from threadgate.db.local import LocalPostgres
from threadgate.encoding import dumps_whole

EMBED = """
def embed(texts):
    return [[float(text.count(word)) + 0.01 for word in ("cat", "dog", "fish")] for text in texts]
"""


def put(user, namespace, key, **value):
    ok(user.put("/store/items", json={"namespace": namespace, "key": key, "value": value}), 204)


def keys(user, **body):
    return [item["key"] for item in ok(user.post("/store/items/search", json=body))["items"]]


def namespaces(user, **body):
    return ok(user.post("/store/namespaces", json=body))["namespaces"]


def test_a_careless_node_sees_only_its_users_items(gateway):
    tenant = unique()
    people = [User(gateway, name, tenant) for name in ("a", "a%", "_", "a.b", "*", "shared", "auth0|1")]
    people += [User(gateway, "a", f"{tenant}.a"), User(gateway, "b", f"{tenant}.a")]
    for turn in range(2):
        for number, user in enumerate(people):
            result = user.thread("memory").wait({"tag": f"{number}-{turn}"})
            assert (result["note"], result["log"]) == ([f"{number}-0"][:turn], [f"{number}-{turn}"])
    for number, user in enumerate(people):
        assert (keys(user), namespaces(user)) == ([f"{number}-1", f"{number}-0"], [["notes"]])


def test_a_grantees_run_uses_the_grantees_memory(alice, bob):
    thread = alice.thread("memory")
    thread.wait({"tag": "hers"})
    thread.share(bob, "run")
    assert thread.by(bob).wait({"tag": "his"})["note"] == []


def test_a_graph_can_store_a_value_that_is_not_an_object(alice):
    things = ["Be brief.", '{"a": 1}', "", ["a", "b"], 0, {"a": 1}]
    assert alice.thread("rememberer").wait({"things": things})["kinds"] == things
    assert [item["value"] for item in ok(alice.post("/store/items/search", json={}))["items"]] == things[::-1]
    assert keys(alice, filter={"a": 1}) == ["5"]


def test_objects_are_stored_as_json_and_found_items_and_urls_outlast_a_pause(alice):
    thread = alice.thread("stores_objects")
    source = {"url": "https://example.com/a", "read_on": "2025-01-02"}
    (asked,) = thread.wait({})["__interrupt__"]
    assert asked["value"]["value"] == {"source": source, "on": "2025-01-02", "tags": ["x"]}
    assert thread.state()["values"]["note"] == [source, source["url"], asked["value"]]
    assert thread.wait(command={"resume": True})["seen"] == ["example.com", "/a", "a"]


@pytest.mark.parametrize("value", [object(), ValueError("why"), SecretStr("key")], ids=lambda one: type(one).__name__)
def test_no_stand_in_is_stored_in_place_of_a_value(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        dumps_whole({"value": [value]})


def test_the_store_routes(alice, bob):
    put(alice, ["a", "b"], "one", kind="x")
    put(alice, ["a", "c", "b"], "two", kind="y")
    item = ok(alice.get("/store/items?namespace=a.b&key=one"))
    assert (item["namespace"], item["value"]) == (["a", "b"], {"kind": "x"})
    assert ok(bob.get("/store/items?namespace=a.b&key=one")) is None
    assert keys(alice, namespace_prefix=["a"], filter={"kind": "y"}) == ["two"]
    assert namespaces(alice, suffix=["b"]) == namespaces(alice, prefix=["*"]) == [["a", "b"], ["a", "c", "b"]]
    assert namespaces(alice, suffix=["*", "*", "b"]) == [["a", "c", "b"]]
    assert namespaces(alice, max_depth=1) == [["a"]]
    ok(bob.http.request("DELETE", "/store/items", json={"namespace": ["a", "b"], "key": "one"}), 204)
    ok(alice.http.request("DELETE", "/store/items", json={"namespace": ["a", "c", "b"], "key": "two"}), 204)
    assert keys(alice) == ["one"]
    refused(alice.put("/store/items", json={"namespace": ["a.b"], "key": "k", "value": {}}), 422)
    refused(alice.post("/store/items/search", json={"filter": {"kind": {"$near": 1}}}), 422)


def test_a_shared_namespace_stays_within_its_tenant(gateway):
    tenant = unique()
    writer, colleague = User(gateway, tenant=tenant), User(gateway, tenant=tenant)
    put(writer, ["handbook", "leave"], "policy")
    put(writer, ["private"], "diary")
    put(colleague, ["private"], "own")
    assert (keys(colleague), keys(colleague, limit=1, offset=1)) == (["own", "policy"], ["policy"])
    assert namespaces(colleague) == [["handbook", "leave"], ["private"]]
    assert keys(User(gateway, writer.name, unique())) == []


@pytest.mark.parametrize("schemas", [False, True], ids=["public", "schemas of their own"])
def test_semantic_search_finds_a_users_own_nearest_items(launch, project, schemas):
    config = project("chat", files={"embed.py": EMBED}, store={"index": {"dims": 3, "embed": "./embed.py:embed"}})
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home), vectors=True, durable=False) as postgres:
        if schemas:
            sql(postgres.url(), "CREATE SCHEMA extensions")
            sql(postgres.url(), "CREATE EXTENSION IF NOT EXISTS vector")
            sql(postgres.url(), "ALTER EXTENSION vector SET SCHEMA extensions")
        gateway = launch(config=config, url=postgres.url(), **({"database_schema": "agents"} if schemas else {}))
        alice, bob = User(gateway), User(gateway)
        for number in range(60):
            put(bob, ["pets"], f"bob-{number}", text="dog")
        put(alice, ["pets"], "walks", text="dog dog cat")
        put(alice, ["pets"], "tank", text="fish")
        assert keys(alice, query="dog") == ["walks", "tank"]
        assert keys(alice, query="fish", namespace_prefix=["pets"], limit=1) == ["tank"]
        gateway.kill()
