import json
import socket
import uuid

import pytest

from tests.helpers import ok, refused, said, texts


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def post_raw(user, path, text):
    return user.post(path, content=text, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (r'"input": {"tag": "half \ud83d"}', "input.tag"),
        (r'"input": {"\ud83d": 1}', "input"),
        (f'"input": {{"amount": {2**70}}}', "input.amount"),
        ('"input": {"amount": NaN}', "input.amount"),
        ('"input": {"amount": 1e999}', "input.amount"),
        ('"input": "text"', "input"),
        ('"input": {"log": "not a list"}', "input.log"),
        (r'"command": {"resume": "half \ud83d"}', "command.resume"),
        (f'"command": {{"resume": {2**70}}}', "command.resume"),
        ('"command": {"resume": 1, "update": {"log": 5}}', "command.update.log"),
        ('"command": {"goto": "nowhere"}', "nowhere"),
        ('"input": {}, "interrupt_before": ["nowhere"]', "nowhere"),
        ('"input": {}, "stream_mode": "loud"', "stream_mode"),
        ('"input": {}, "after_seconds": -1', "after_seconds"),
        ('"input": {}, "config": {"recursion_limit": 0}', "recursion_limit"),
        (r'"input": {}, "metadata": {"a": "\u0000"}', "metadata"),
        (f'"input": {{}}, "metadata": {{"a": "{"x" * 70_000}"}}', "metadata"),
        ('"input": {', "JSON"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_value_is_named_and_changes_nothing(alice, tag, fields, named):
    thread = alice.thread("payment")
    thread.wait({"tag": tag})
    before = thread.get(), thread.history(), thread.runs(), thread.pending()
    assert named in refused(
        post_raw(alice, f"{thread.path}/runs/wait", f'{{"assistant_id": "payment", {fields}}}'), 422
    )
    assert (thread.get(), thread.history(), thread.runs(), thread.pending()) == before


def test_a_refused_run_creates_no_thread(alice):
    body = {"assistant_id": "chat", "input": {"messages": 5}, "if_not_exists": "create"}
    assert "input.messages" in refused(alice.post(f"/threads/{uuid.uuid4()}/runs", json=body), 422)
    assert "chat" in refused(alice.post("/runs", json={"assistant_id": "chta", "input": {}}), 422)
    refused(alice.post("/runs", json={"assistant_id": str(uuid.uuid4()), "input": {}}), 404)
    assert "input" in refused(alice.post("/runs", json={"assistant_id": "chat"}), 422)
    assert ok(alice.post("/threads/count", json={})) == 0


def test_input_that_only_fits_the_threads_own_state_is_accepted(alice):
    thread = alice.thread()
    first = thread.wait(said("one"))["messages"][0]
    removal = {"messages": [{"type": "remove", "id": first["id"], "content": ""}]}
    assert texts(thread.wait(removal)) == ["one", ""]
    refused(thread.send(removal), 422)


@pytest.mark.parametrize("ttl", [5e-324, 1e-7, 10**7])
def test_the_store_takes_any_ttl_in_its_range(alice, ttl):
    ok(alice.put("/store/items", json={"namespace": ["notes"], "key": "k", "value": {}, "ttl": ttl}), 204)


def test_pydantic_state_refuses_the_wrong_type(alice):
    assert "input.visits" in refused(alice.thread("typed").send({"visits": "many"}), 422)


def test_nul_is_stored_and_returned(alice, tag):
    thread = alice.thread("agent")
    assert texts(thread.wait(said("a\x00b"))) == ["a\x00b", "I heard a\x00b"]
    assert texts(thread.wait(said(f"send {tag}")))[-2] == f"sent\x00{tag}"
    assert thread.state()["values"] == thread.get()["values"]
    assert thread.runs()[1]["kwargs"]["input"] == said("a\x00b")


@pytest.mark.parametrize(
    ("how", "shown"), [("nan", None), ("nul", "a\x00b"), ("large-float", 1e300), ("surrogate", "a\ufffdb")]
)
def test_odd_values_come_out_as_strict_json(alice, how, shown):
    thread = alice.thread("odd")
    assert json.loads(thread.send({"how": how}).text, parse_constant=pytest.fail)["note"] == shown
    stored = json.loads(alice.get(f"{thread.path}/state").text, parse_constant=pytest.fail)["values"]["note"]
    assert stored == shown or (how == "surrogate" and stored[0] + stored[-1] == "ab")
    assert type(stored) is type(shown)


@pytest.mark.parametrize("how", ["object", "huge", "raise", "exit", "interrupt", "bad-update"])
def test_a_failing_graph_leaves_a_true_status_and_a_usable_thread(alice, how):
    thread = alice.thread("odd")
    error = thread.wait({"how": how})["__error__"]
    assert ("'note'" in error["message"]) == (how in ("object", "huge"))
    assert (thread.get()["status"], thread.get()["error"], thread.runs()[0]["status"]) == ("error", error, "error")
    assert (thread.state()["values"]["how"], len(thread.history())) == (how, 2)
    assert thread.wait({"how": "fine"})["note"] == "fine"
    assert (thread.get()["status"], thread.get()["error"]) == ("idle", None)
    ok(alice.delete(thread.path), 204)


@pytest.mark.parametrize(("graph", "run_input"), [("odd", {"how": "raise"}), ("agent", said("send broken"))])
def test_an_errors_text_goes_to_the_log_and_nowhere_else(gateway, alice, graph, run_input):
    thread = alice.thread(graph)
    events = thread.stream(
        run_input, stream_mode=["values", "updates", "tasks", "debug", "checkpoints", "tools", "events"]
    )
    run_id = events[0].data["run_id"]
    assert (events[-1].name, events[-1].data["code"]) == ("error", "graph_failed")
    assert thread.state()["tasks"][0]["error"] == events[-1].data["error"]
    assert "hunter2" not in repr([events, thread.get(), thread.history(), thread.runs(), thread.join(run_id)])
    (line,) = gateway.logs(event="run_finished", request_id=events[-1].data["request_id"])
    assert "hunter2" in line["exception"]


def test_depth_and_size_limits(alice):
    assert "200 levels" in refused(alice.post("/threads", json={"metadata": nested(300)}), 422)
    assert "levels" in refused(post_raw(alice, "/threads", "[" * 100_000), 422)
    thread = alice.thread("odd", metadata=nested(199))
    assert (
        thread.wait({"how": "fine", "tag": nested(198)})["tag"] == thread.history()[0]["values"]["tag"] == nested(198)
    )
    ok(alice.patch(thread.path, json={"metadata": {"one": "x" * 40_000}}))
    assert "limit" in refused(alice.patch(thread.path, json={"metadata": {"two": "x" * 40_000}}), 422)
    assert "1000" in refused(alice.post("/threads/search", json={"limit": 1001}), 422)
    assert len(ok(alice.post("/threads/search", json={}))) == 1


def test_a_huge_body_is_refused_before_it_is_sent(gateway, alice):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=10) as conn:
        head = f"POST /threads HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {gateway.token()}\r\n"
        conn.sendall(f"{head}Content-Length: 50000000\r\n\r\n".encode())
        assert conn.recv(4096).startswith(b"HTTP/1.1 413")
    refused(alice.post("/threads", content=(b" " * 2**20 for _ in range(30))), 413)


def test_unknown_paths_and_ids(alice):
    refused(alice.get("/nowhere"), 404, "not_found")
    refused(alice.put("/threads"), 405, "method_not_allowed")
    for path in ("/threads/%00", f"{alice.thread().path}/runs/1", f"{alice.thread().path}/state/%00", "/approvals/1"):
        refused(alice.get(path), 422)
    refused(alice.put("/tasks/a/%00"), 422)
    refused(alice.post("/threads", json=[]), 422)
    ok(alice.post("/threads"))
