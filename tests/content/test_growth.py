"""A turn stores what it adds, however much its thread holds."""

import base64
import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.approvals.support import copy_of
from tests.checkpoints.support import hang
from tests.helpers import ADMIN, DELETE, eventually, ok, said, sql, tables_holding, unique
from tests.project.hoards import noise

TABLES = ("pieces", "checkpoints", "checkpoint_blobs", "checkpoint_writes", "threads", "runs")
MODES = ["values", "updates"]


def size_of(thread):
    """With no help from PostgreSQL's own compression."""
    sources = [*(f"{one} AS t" for one in TABLES), "run_events AS t JOIN runs USING (run_id)"]
    rows = " UNION ALL ".join(f"SELECT octet_length(record_send(t)) FROM {one} WHERE thread_id = %s" for one in sources)
    query = f"SELECT sum(size) FROM ({rows}) AS rows (size)"
    return sql(thread.user.gateway.database_url, query, *[thread.id] * len(sources))[0]["sum"]


def cost_of_a_turn(threads, given):
    """Each of `threads` is the same one, through one of the replicas."""
    for thread in threads:
        thread.stream(given, stream_mode=MODES)
    before = size_of(threads[0])
    for thread in threads * 2:
        assert thread.stream(given, stream_mode=MODES)[-1].name != "error"
    return (size_of(threads[0]) - before) / (2 * len(threads))


@pytest.mark.parametrize(
    "steps", ["say", "trim", "reword", "say mutate", "say inner", "say send", "file", "slide", "insert", "shelve"]
)
@pytest.mark.slow
def test_a_turn_costs_the_same_on_a_thread_thirty_times_as_large(alice, replica, steps):
    costs = []
    for items in (30, 900):
        thread = alice.thread("attic")
        thread.wait({"steps": f"{items} say {steps}".replace("trim", "").replace("reword", "")})
        costs.append(cost_of_a_turn([thread, thread, thread.by(alice.but(replica))], {"steps": steps}))
    assert costs[1] < 2 * costs[0] < 150_000


def test_a_picture_is_stored_once_beside_the_request_that_brought_it(alice):
    picture = {
        "type": "image",
        "mime_type": "image/png",
        "base64": base64.b64encode(random.randbytes(750_000)).decode(),
    }
    thread = alice.thread("chat")
    thread.stream({"messages": [{"type": "human", "content": [picture]}]}, stream_mode=MODES)
    assert cost_of_a_turn([thread], said("and now?")) < 30_000
    assert size_of(thread) < 2_300_000
    assert thread.get()["values"]["messages"][0]["content"] == [picture]


def test_the_events_mode_does_not_store_the_state_again(alice):
    thread = alice.thread("revisions")
    thread.stream({"text": noise(0, 500_000), "steps": 1, "edits": False}, stream_mode=["events"])
    before = size_of(thread)
    sent = thread.stream({"steps": 1, "edits": True}, stream_mode=["events"])
    assert sum(len(str(one.data)) for one in sent) > 1_000_000
    assert size_of(thread) - before < 150_000


def test_stored_events_are_those_that_were_sent(alice, replica):
    thread = alice.thread("attic")
    modes = [*MODES, "checkpoints", "tasks", "debug", "events", "messages-tuple"]
    sent = thread.stream({"steps": "40 say file inner"}, stream_mode=modes, stream_subgraphs=True)
    run_id, elsewhere = sent[0].data["run_id"], thread.by(alice.but(replica))
    assert elsewhere.replay(run_id) == sent
    for skipped in (3, 7):
        assert elsewhere.replay(run_id, sent[skipped - 1].id) == sent[skipped:]
    assert elsewhere.join(run_id) == thread.get()["values"] == thread.state()["values"]


def test_a_search_looks_into_large_values(alice):
    large, small = alice.thread("attic"), alice.thread("attic")
    values, _ = large.wait({"steps": "20 say"}), small.wait({"steps": ""})
    search = {"values": {"messages": [{"id": "0.19"}]}, "extract": {"last": "values.messages[-1].id"}}
    (found,) = ok(alice.post("/threads/search", json=search))
    assert (found["values"], found["extracted"]) == (values, {"last": "0.19"})


@pytest.mark.parametrize("how", ["delete", "rollback", "prune", "stateless"])
def test_what_is_removed_leaves_no_piece(gateway, alice, how):
    secret, thread = unique("secret"), alice.thread("attic")
    given = {"steps": "20 say", "window": [secret] * 500}
    if how == "stateless":
        ok(alice.post("/runs/wait", json={"assistant_id": "attic", "input": given}))
    elif how == "rollback":
        before = thread.wait({"steps": "20 say"})
        thread.cancel(hang(thread, given, stream_mode=MODES), "rollback")
        assert thread.get()["values"] == before
    else:
        thread.wait(given)
        thread.wait({"steps": "", "window": []})
        assert "pieces" in tables_holding(gateway.database_url, secret)
        strategy = "delete" if how == "delete" else "keep_latest"
        ok(alice.post("/threads/prune", json={"thread_ids": [thread.id], "strategy": strategy}))
    eventually(lambda: "pieces" not in tables_holding(gateway.database_url, secret))


def test_what_only_events_hold_is_not_copied_and_expires_with_them(launch, project, alice):
    gateway = launch(config=project("attic"), event_retention_seconds=1)
    secret, thread = unique("secret"), alice.but(gateway).thread("attic")
    thread.stream({"steps": "slide", "window": [secret * 200]}, durability="exit")
    holders = "SELECT DISTINCT thread_id FROM pieces WHERE position(%s IN data) > 0"
    copy = copy_of(thread)
    assert {"thread_id": copy.id} not in sql(gateway.database_url, holders, secret.encode())
    eventually(lambda: not sql(gateway.database_url, holders, secret.encode()))
    # The replica must not take those pieces for stored any longer.
    thread.wait({"steps": "", "window": [secret * 200]})
    assert thread.state()["values"]["window"] == thread.get()["values"]["window"] == [secret * 200]


def streamed_only(thread, secret):
    """Starts a run whose events hold a value that no checkpoint does."""
    return thread.stream({"steps": "slide", "window": [secret * 200]}, durability="exit")[0].data["run_id"]


@pytest.mark.parametrize("how", ["run deleted", "user erased"])
def test_the_pieces_of_a_runs_events_go_with_it(gateway, alice, bob, how):
    secret, thread = unique("secret"), alice.thread("attic")
    thread.share(bob, "run")
    run_id = streamed_only(thread.by(bob), secret)
    assert "pieces" in tables_holding(gateway.database_url, secret)
    path = f"{thread.path}/runs/{run_id}" if how == "run deleted" else f"/admin/users/{bob.name}"
    assert alice.but(permissions=[DELETE, ADMIN]).delete(path).is_success
    assert tables_holding(gateway.database_url, secret) == set()
    thread.wait({"steps": "", "window": [secret * 200]})
    assert thread.state()["values"]["window"] == thread.get()["values"]["window"] == [secret * 200]


def test_events_that_expire_on_a_busy_thread_lose_their_pieces_later(launch, project, alice):
    gateway = launch(config=project("attic"), event_retention_seconds=1)
    secret, thread = unique("secret"), alice.but(gateway).thread("attic")
    streamed_only(thread, secret)
    delayed = thread.start({"steps": ""}, after_seconds=600)
    eventually(lambda: not sql(gateway.database_url, "SELECT 1 FROM run_events"))
    thread.cancel(delayed)
    eventually(lambda: "pieces" not in tables_holding(gateway.database_url, secret))


@pytest.mark.parametrize("request_kind", ["edit", "prune"])
def test_clean_up_waits_for_a_request_that_holds_the_thread(gateway, alice, request_kind):
    secret, thread, url = unique("secret"), alice.thread("attic"), gateway.database_url
    first, second = (f"{thread.path}/runs/{streamed_only(thread, secret)}" for _ in range(2))
    prune = {"thread_ids": [thread.id], "strategy": "keep_latest"}
    fence = "SELECT fence FROM threads WHERE thread_id = %s"
    before = sql(url, fence, thread.id)
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as conn:
        conn.execute("LOCK pauses" if request_kind == "edit" else "LOCK checkpoints")  # each is read under the fence
        if request_kind == "edit":
            answer = pool.submit(thread.edit, {"text": "edited"})
        else:
            answer = pool.submit(alice.post, "/threads/prune", json=prune)
        eventually(lambda: sql(url, fence, thread.id) != before)
        ok(alice.delete(first), 204)  # releases its pieces, as the expiry of its events would
    ok(answer.result())
    assert thread.state()["values"]["text"] == "edited" if request_kind == "edit" else len(thread.history()) == 1
    ok(alice.delete(second), 204)
    assert "pieces" not in tables_holding(url, secret)


def test_a_missing_piece_is_an_error_and_never_a_shorter_value(gateway, alice):
    thread = alice.thread("attic")
    thread.wait({"steps": "20 insert"})
    sql(
        gateway.database_url,
        "DELETE FROM pieces WHERE thread_id = %s AND parts IS NULL AND digest < %s",
        thread.id,
        "8" * 32,
    )
    assert [alice.get(path).status_code for path in (thread.path, f"{thread.path}/state")] == [500, 500]
    ok(alice.delete(thread.path), 204)


def test_a_replica_that_does_not_know_the_thread_sends_few_of_its_pieces_again(launch, project, alice):
    cold = launch(config=project("attic"), thread_cache_bytes=0)
    thread = alice.but(cold).thread("attic")
    before = thread.wait({"steps": "900 say"})["messages"]
    stored = sql(cold.database_url, "SELECT count(*) FROM pieces")[0]["count"]
    for statement in (
        "CREATE SEQUENCE offers",
        "CREATE FUNCTION offered() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM nextval(''offers''); RETURN NEW; END'",
        "CREATE TRIGGER offered BEFORE INSERT ON pieces FOR EACH ROW EXECUTE FUNCTION offered()",
    ):
        sql(cold.database_url, statement)
    after = thread.wait({"steps": "1 say"})["messages"]
    assert sql(cold.database_url, "SELECT last_value FROM offers")[0]["last_value"] < stored / 8
    assert after[:-1] == before and thread.state()["values"]["messages"] == thread.get()["values"]["messages"] == after
