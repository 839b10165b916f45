"""A listing gives large rows whole and in order, and reads them one at a time. Saved configs have a size limit."""

import json

import pytest

from tests.faults.test_memory_bounds import MEGABYTE, growing_less_than
from tests.helpers import User, ok, refused, said, sql

CRON = {"assistant_id": "chat", "schedule": "0 0 1 1 *"}
SIZES = [10, 30_000, 20, 40_000]


def test_pages_of_small_and_large_rows_are_whole_and_in_order(alice):
    alice.http.headers["accept-encoding"] = "identity"  # a compressed response has no length either
    thread = alice.thread()
    versioned = ok(alice.post("/assistants", json={"graph_id": "chat", "name": "versioned"}))["assistant_id"]
    for size in reversed(SIZES):
        text = "x" * size
        thread.start(said(text), after_seconds=600)
        ok(alice.post("/runs/crons", json=CRON | {"input": {"messages": [text]}, "on_run_completed": "keep"}))
        ok(alice.post("/assistants", json={"graph_id": "chat", "name": "listed", "context": {"text": text}}))
        ok(alice.patch(f"/assistants/{versioned}", json={"context": {"text": text}}))
        ok(alice.put("/store/items", json={"namespace": ["a", "b"], "key": str(size), "value": {"text": text}}), 204)

    # With a limit of 4 every row comes in the first statement. With 1000 the large ones come later.
    def both(read):
        small, large = read(4), read(1000)
        assert ("content-length" in small.headers, "content-length" in large.headers) == (True, False)
        rows = [one["items"] if isinstance(one, dict) else one for one in (ok(small), ok(large))]
        assert rows[0] == rows[1][:4]
        return rows[0]

    def search(path, **body):
        return both(lambda limit: alice.post(path, json={"limit": limit, **body}))

    runs = both(lambda limit: alice.get(f"{thread.path}/runs", params={"limit": limit}))
    assert [len(run["kwargs"]["input"]["messages"][0]["content"]) for run in runs] == SIZES
    assert [len(cron["payload"]["input"]["messages"][0]) for cron in search("/runs/crons/search")] == SIZES
    assert search("/runs/crons/search", select=["on_run_completed"]) == [{"on_run_completed": "keep"}] * 4
    assert [len(one["context"]["text"]) for one in search("/assistants/search", name="listed")] == SIZES
    assert [len(one["context"]["text"]) for one in search(f"/assistants/{versioned}/versions")] == SIZES
    items = search("/store/items/search")
    assert [(item["namespace"], len(item["value"]["text"])) for item in items] == [(["a", "b"], size) for size in SIZES]

    response = alice.post("/runs/crons/search", json={"limit": 1000, "select": ["schedule"]})
    assert "content-length" in response.headers and len(ok(response)) == 4
    exported = [line for line in alice.get("/export").iter_lines() if "x" * 40_000 in line]
    assert sorted(json.loads(line)["type"] for line in exported) == ["assistant", "assistant", "cron", "memory", "run"]


@pytest.mark.parametrize("listing", ["runs", "crons", "versions", "store", "approvals", "threads"])
def test_a_page_of_large_rows_is_never_in_memory_whole(gateway, listing):
    user = User(gateway)
    thread, large = user.thread(), f"""('{{"text": "' || repeat('x', {3 * MEGABYTE}) || '"}}')"""
    assistant = ok(user.post("/assistants", json={"graph_id": "chat"}))["assistant_id"]
    make, change, request = {
        "runs": (
            lambda number: thread.start(said("hi"), after_seconds=600),
            f"UPDATE runs SET kwargs = {large}::bytea WHERE user_id = '{user.name}'",
            ("GET", f"{thread.path}/runs?limit=20"),
        ),
        "crons": (
            lambda number: user.post("/runs/crons", json=CRON),
            f"UPDATE crons SET payload = {large}::bytea WHERE user_id = '{user.name}'",
            ("POST", "/runs/crons/search"),
        ),
        "versions": (
            lambda number: user.patch(f"/assistants/{assistant}", json={"name": "new"}),
            f"UPDATE assistant_versions SET context = {large}::jsonb WHERE assistant_id = '{assistant}'",
            ("POST", f"/assistants/{assistant}/versions"),
        ),
        "store": (
            lambda number: user.put("/store/items", json={"namespace": [str(number)], "key": user.name, "value": {}}),
            f"UPDATE store SET value = {large}::jsonb WHERE key = '{user.name}'",
            ("POST", "/store/items/search"),
        ),
        "approvals": (
            lambda number: user.thread("payment").wait({"amount": 1, "tag": user.name}),
            f"UPDATE approvals SET value = {large}::bytea WHERE owner_id = '{user.name}'",
            ("GET", "/approvals?limit=20"),
        ),
        "threads": (
            lambda number: user.thread(),
            f"UPDATE threads SET state_values = {large}::bytea WHERE user_id = '{user.name}'",
            ("POST", "/threads/search"),
        ),
    }[listing]
    for number in range(20):
        make(number)
    sql(gateway.database_url, change)
    body = {"limit": 20} if request[0] == "POST" else None
    with growing_less_than(60, gateway), user.http.stream(*request, json=body) as response:
        assert sum(map(len, response.iter_bytes())) > 60 * MEGABYTE
    sql(gateway.database_url, change.replace(large, "'{}'"))


def test_a_page_of_threads_gives_large_states_whole(alice):
    alice.http.headers["accept-encoding"] = "identity"
    for size in reversed(SIZES):
        alice.thread().wait(said("x" * size))
    extract = {"extract": {"first": "values.messages[0].content"}}
    small, large = (alice.post("/threads/search", json={"limit": limit} | extract) for limit in (4, 1000))
    assert "content-length" not in large.headers and ok(small) == ok(large)
    assert [len(one["values"]["messages"][0]["content"]) for one in ok(large)] == SIZES
    assert [len(one["extracted"]["first"]) for one in ok(large)] == SIZES


def test_an_assistants_config_and_a_crons_payload_have_a_limit(alice):
    half, limit = {"text": "x" * 140_000}, "is over the limit of 262144 bytes."
    both = {"graph_id": "chat", "context": half, "config": {"metadata": half}}
    assert refused(alice.post("/assistants", json=both), 422) == f"config, together with context, {limit}"
    path = "/assistants/" + ok(alice.post("/assistants", json=both | {"config": None}))["assistant_id"]
    refused(alice.patch(path, json={"config": {"metadata": half}}), 422)

    assert refused(alice.post("/runs/crons", json=CRON | {"context": half, "input": half}), 422).endswith(limit)
    cron = ok(alice.post("/runs/crons", json=CRON | {"context": half}))
    refused(alice.patch(f"/runs/crons/{cron['cron_id']}", json={"input": half}), 422)


def test_a_batch_counts_its_assistants_context_for_each_run(gateway, alice):
    assistant = ok(alice.post("/assistants", json={"graph_id": "chat", "context": {"text": "x" * 250_000}}))
    run = {"assistant_id": assistant["assistant_id"], "input": said("hi"), "after_seconds": 600}
    assert "at most 104 of these" in refused(alice.post("/runs/batch", json=[run] * 400), 413, "body_too_large")
    assert sql(gateway.database_url, "SELECT 1 FROM runs WHERE user_id = %s", alice.name) == []
