"""Promise 5: every log line says who, which session, which thread, which run and which request."""

import json

import httpx
import pytest

from tests.helpers import eventually, said, tables_holding, unique

IDS = ("tenant_id", "user_id", "session_id", "thread_id", "run_id", "request_id")


def lines_of(gateway, thread, run_input, **body):
    response = thread.send(run_input, **body)
    run_id = response.headers["content-location"].rpartition("/")[2]
    eventually(lambda: gateway.logs(event="request", run_id=run_id))
    return response, gateway.logs(run_id=run_id)


def test_a_run_logs_each_step_under_its_ids(gateway, alice, tag):
    thread = alice.but(session="s1").thread("agent")
    response, lines = lines_of(gateway, thread, said(f"send {tag}"), headers={"X-Request-ID": "req-1"})

    assert response.headers["x-request-id"] == "req-1"
    assert [(line["event"], line.get("node")) for line in lines] == [
        ("run_started", None),
        ("model_call", None),
        ("node_finished", "model"),
        ("tool_call", None),
        ("node_finished", "tools"),
        ("model_call", None),
        ("node_finished", "model"),
        ("run_finished", None),
        ("request", None),
    ]
    assert {tuple(line[key] for key in IDS[:4]) for line in lines} == {("acme", alice.name, "s1", thread.id)}
    calls = [line for line in lines if line["event"].endswith("_call")]
    assert len({call["request_id"] for call in calls} - {"req-1"}) == 3
    assert all((call["parent_request_id"], call["outcome"]) == ("req-1", "ok") for call in calls)
    assert all(call["duration_ms"] >= 0 for call in calls)
    assert {line["request_id"] for line in lines if line not in calls} == {"req-1"}
    assert tag not in json.dumps(lines)


def test_whatever_a_sync_node_writes_is_a_line_with_its_ids(gateway, alice, tag):
    thread = alice.thread("noisy")
    _, lines = lines_of(gateway, thread, {"tag": tag})
    for source in ("logging", "structlog", "warnings", "print"):
        (line,) = [line for line in lines if f"from {source}" in line["event"]]
        assert (line["user_id"], line["thread_id"]) == (alice.name, thread.id)


def test_a_queued_run_keeps_the_ids_of_its_request(gateway, replica, alice):
    thread = alice.thread()
    request_id = unique("req")
    thread.wait(said("hi"), after_seconds=0.1, headers={"X-Request-ID": request_id})
    (line,) = eventually(
        lambda: [one for g in (gateway, replica) for one in g.logs(event="run_finished", request_id=request_id)]
    )
    assert (line["user_id"], line["thread_id"]) == (alice.name, thread.id)


def test_denials_are_logged_without_the_token(gateway, alice, bob):
    thread = alice.thread()
    (line,) = gateway.logs(event="denied", request_id=bob.get(thread.path).json()["request_id"])
    assert (line["user_id"], line["thread_id"], line["code"]) == (bob.name, thread.id, "thread_not_found")

    token = gateway.token(lifetime=-100)
    response = httpx.get(
        f"{gateway.url}{thread.path}?token={token}", headers={"X-Api-Key": token, "X-Request-ID": "a b"}
    )
    (line,) = gateway.logs(event="denied", request_id=response.headers["x-request-id"])
    assert (line["user_id"], line["reason"]) == (None, "The token has expired.")
    assert token.rpartition(".")[2] not in gateway.log_file.read_text()


def test_the_session_is_the_claim_then_the_header_then_a_digest(gateway, alice):
    def session(user, **headers):
        return user.thread("whoami").wait({}, headers=headers)["seen"]["configurable"]["session_id"]

    assert session(alice.but(session="claim"), **{"X-Session-ID": "header"}) == "claim"
    assert session(alice, **{"X-Session-ID": "header"}) == "header"
    assert session(alice) == session(alice, **{"X-Session-ID": "a b"}) != session(alice.but(lifetime=99))


def test_secrets_in_config_reach_the_graph_and_nothing_else(gateway, alice):
    secret = unique("sk")
    modes = ["values", "messages-tuple", "tasks", "debug", "checkpoints", "events"]
    for body in ({"config": {"configurable": {"api_key": secret, "other": secret}}}, {"context": {"api_key": secret}}):
        assert alice.thread("whoami").wait({}, **body)["seen"]["context"]["api_key"] == len(secret)
        for graph, run_input in (("nested_chat", said("hi")), ("odd", {"how": "raise"})):
            thread = alice.thread(graph)
            events = thread.stream(run_input, stream_mode=modes, stream_subgraphs=True, **body)
            assert secret not in repr([events, thread.get(), thread.history(), thread.runs()])
    assert tables_holding(gateway.database_url, secret) == set()
    assert secret not in gateway.log_file.read_text()


@pytest.mark.slow
def test_serve_writes_nothing_but_json_lines_from_start_to_stop(launch, tag):
    gateway = launch(arguments=["--workers", "2"])
    client = gateway.client()
    assert client.post("/runs/wait", json={"assistant_id": "noisy", "input": {"tag": tag}}).json()["tag"] == tag
    assert gateway.stop() == 0
    lines = gateway.logs()
    assert all(line.keys() >= {*IDS, "event", "level", "timestamp"} for line in lines)
    assert "uvicorn.error" in {line.get("logger") for line in lines}
