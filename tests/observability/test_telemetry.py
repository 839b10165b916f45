"""Metrics and traces say what happened, and never who said what."""

import os
import re
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from psycopg.conninfo import conninfo_to_dict

from tests.commands import ForkedGateway
from tests.faults.support import frozen
from tests.helpers import User, at_once, eventually, free_port, ok, said, sql, unique
from tests.observability.collector import collecting
from threadgate.errors import StartupError
from threadgate.observability.gauges import QUERY
from threadgate.observability.tracing import open_tracing
from threadgate.testing import GatewayProcess

ROOT = Path(__file__).parents[2]


class Scrape:
    def __init__(self, gateway):
        # A new connection each time, which any worker may take.
        response = httpx.get(f"{gateway.url}/metrics", verify=False, trust_env=False)
        assert response.status_code == 200
        self.text = response.text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        wanted = [one for one in self.samples if one.name == f"threadgate_{name}"]
        return sum(one.value for one in wanted if labels.items() <= one.labels.items())


@pytest.fixture(scope="module")
def collector():
    with collecting() as server:
        yield server


@pytest.fixture(scope="module")
def watched(new_database, threadgate_config, threadgate_environment, collector):
    """Traced, and on a database of its own, so that gauges are exact."""
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "THREADGATE_SWEEP_INTERVAL_SECONDS": "1",
        "THREADGATE_LEASE_SECONDS": "1",
    }
    with ForkedGateway(threadgate_config, new_database(), threadgate_environment | variables) as process:
        yield process


def new_trace(sampled="01"):
    trace_id, parent_id = secrets.token_hex(16), secrets.token_hex(8)
    return trace_id, parent_id, {"traceparent": f"00-{trace_id}-{parent_id}-{sampled}"}


def spans_of(collector, trace_id, count):
    eventually(lambda: sum(span.trace_id == trace_id for span in collector.spans) >= count)
    return sorted((span for span in collector.spans if span.trace_id == trace_id), key=lambda span: span.name)


def test_counters_follow_requests_and_runs_and_hold_nothing_that_a_client_chose(watched, tag):
    alice, before = User(watched, unique("alice"), unique("tenant")), Scrape(watched)
    thread = alice.thread("agent")
    thread.wait(said(f"send {tag}"))
    alice.thread("tokens").stream(said("hi"), stream_mode="messages-tuple")
    alice.thread("odd").send({"how": "raise"})
    User(watched).get(thread.path)
    alice.http.request("PURGE", f"/{tag}")
    alice.http.request("SEARCH", f"/{tag}/more")
    expected = [
        ("requests_total", {"method": "POST", "route": "/threads", "status": "200"}, 3),
        ("requests_total", {"method": "GET", "route": "/threads/{thread_id}", "status": "404"}, 1),
        ("requests_total", {"method": "_OTHER", "route": "unmatched"}, 2),
        ("request_duration_seconds_count", {"route": "/threads/{thread_id}/runs/wait"}, 2),
        ("denials_total", {"code": "thread_not_found"}, 1),
        ("runs_total", {"graph": "agent", "status": "success"}, 1),
        ("runs_total", {"graph": "odd", "status": "error"}, 1),
        ("run_duration_seconds_count", {}, 3),
        ("queue_wait_seconds_count", {}, 3),
        ("first_token_seconds_count", {}, 1),
        ("node_duration_seconds_count", {"outcome": "error"}, 1),
        ("model_call_duration_seconds_count", {"outcome": "ok"}, 3),
        ("tool_call_duration_seconds_count", {"outcome": "ok"}, 1),
        ("model_tokens_total", {"direction": "input"}, 9),
        ("model_tokens_total", {"direction": "output"}, 21),
    ]
    after = Scrape(watched)
    assert [(name, labels, after(name, **labels) - before(name, **labels)) for name, labels, _ in expected] == expected
    (line,) = watched.logs(event="run_finished", thread_id=thread.id)
    spent = after("run_duration_seconds_sum", graph="agent") - before("run_duration_seconds_sum", graph="agent")
    assert spent == pytest.approx(line["duration_ms"] / 1000)
    assert not re.search("|".join([alice.name, alice.tenant, thread.id, tag]), after.text)
    assert watched.logs(event="report_failed") == []

    eventually(lambda: Scrape(watched)("sweep_last_success_timestamp_seconds"))
    served = {sample.name for sample in after.samples}
    for file in ("deploy/alerts.yml", "deploy/grafana-dashboard.json"):
        assert set() < set(re.findall(r"threadgate_\w+", (ROOT / file).read_text())) <= served
    documented = re.findall(r"^\| `(threadgate_\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert set(documented) == set(re.findall(r"^# TYPE (\w+)", after.text, re.MULTILINE))


def test_gauges_show_open_work(watched, effects, tag):
    alice = User(watched)
    busy, paused = alice.thread("steps"), alice.thread("payment")
    paused.wait({"tag": unique()})
    alice.thread("clarifying").wait({"tag": unique()})  # a question is not an approval
    alice.thread().start(said("not due yet"), after_seconds=3600)

    def gauges():
        scrape = Scrape(watched)
        names = "running_runs", "waiting_runs", "active_threads", "pending_approvals", "longest_wait_seconds"
        return [scrape(name) for name in names]

    with effects.holding(tag):
        runs = [busy.start({"tag": tag}, multitask_strategy="enqueue") for _ in range(3)]
        eventually(lambda: gauges() == [1, 2, 1, 1, 0])
    busy.join(runs[-1])
    ok(alice.decide(paused.pending()[0]))
    eventually(lambda: gauges() == [0, 0, 0, 0, 0])
    scrape = Scrape(watched)
    assert 0 < scrape("stored_bytes", table="checkpoints") < scrape("stored_bytes") < scrape("database_bytes")
    assert (scrape("workers"), scrape("database_up"), scrape("sweep_failing")) == (1, 1, 0)


def test_scrapes_share_their_readings_of_the_database(watched):
    thread = User(watched).thread("payment")
    thread.wait({"tag": unique()})
    eventually(lambda: Scrape(watched)("pending_approvals"))
    # This age differs in every reading.
    ages = [scrape("oldest_approval_seconds") for scrape in at_once([lambda: Scrape(watched)] * 10)]
    assert len(set(ages)) <= 3
    ok(thread.user.delete(thread.path), 204)


def test_one_trace_holds_a_request_its_run_and_each_step(watched, collector, tag):
    alice, (trace_id, parent_id, headers) = User(watched, session="s1"), new_trace()
    thread = alice.thread("agent")
    thread.wait(said(f"send {tag}"), headers=headers | {"X-Request-ID": "req-1"})

    request, *steps = spans = spans_of(collector, trace_id, 8)
    (run,) = [span for span in steps if span.name == "invoke_agent agent"]
    steps.remove(run)
    assert request.name == "POST /threads/{thread_id}/runs/wait"
    assert [span.name for span in steps] == [
        *["chat Model"] * 2,
        "execute_tool send",
        *["node model"] * 2,
        "node tools",
    ]
    assert (request.parent_id, run.parent_id, {step.parent_id for step in steps}) == (parent_id, request.id, {run.id})
    assert all(run.start <= step.start <= step.end <= run.end for step in steps)
    ids = {"tenant_id": "acme", "user_id": alice.name, "session_id": "s1", "thread_id": thread.id}
    ids |= {"run_id": thread.runs()[0]["run_id"], "service.name": "threadgate"}
    assert all(span.attributes.items() >= ids.items() and not span.failed for span in spans)
    assert {span.attributes.get("parent_request_id", span.attributes["request_id"]) for span in spans} == {"req-1"}
    assert steps[0].attributes["gen_ai.usage.output_tokens"] == 7
    for span, operation, names in (
        (run, "invoke_agent", {"agent.name": "agent"}),
        (steps[0], "chat", {"provider.name": "model", "request.model": "Model"}),
        (steps[2], "execute_tool", {"tool.name": "send"}),
    ):
        names |= {"operation.name": operation, "conversation.id": thread.id}
        assert {name: span.attributes[f"gen_ai.{name}"] for name in names} == names
    assert tag.encode() not in collector.received
    assert {line["trace_id"] for line in watched.logs(run_id=ids["run_id"])} == {trace_id}


def test_a_failure_is_marked_without_its_message(watched, collector):
    trace_id, _, headers = new_trace()
    User(watched).thread("odd").send({"how": "raise"}, headers=headers)
    _, run, node = spans_of(collector, trace_id, 3)
    assert [(span.failed, span.attributes["error.type"]) for span in (node, run)] == [
        (True, "ValueError"),
        (True, "graph_failed"),
    ]
    assert b"hunter2" not in collector.received


def test_a_bad_traceparent_starts_a_new_trace_and_probes_and_unsampled_requests_leave_none(watched, collector):
    alice, (unsampled, _, headers) = User(watched), new_trace(sampled="00")
    probed, _, probe_headers = new_trace()
    alice.thread().wait(said("hi"), headers=headers)
    ok(alice.get("/ready", headers=probe_headers))
    for bad in (b"nonsense", b"00-" + b"0" * 32 + b"-" + b"1" * 16 + b"-01", b"\xff"):
        request_id = alice.get("/info", headers={b"traceparent": bad}).headers["x-request-id"]
        (line,) = eventually(lambda request_id=request_id: watched.logs(event="request", request_id=request_id))
        assert spans_of(collector, line["trace_id"], 1)[0].parent_id == ""
    assert not {unsampled, probed} & {span.trace_id for span in collector.spans}


@pytest.mark.slow
def test_workers_add_up_and_a_trace_follows_a_takeover(watched, collector, project, effects, tag):
    """With no request lines in the log, and with spans that only the shutdown sends."""
    own_metric = "import prometheus_client\nfrom jobs import steps\nprometheus_client.Counter('private', 'x').inc()"
    config = project(graphs={"steps": "./own.py:steps"}, files={"own.py": own_metric})
    variables = watched.environment | {"THREADGATE_LOG_LEVEL": "warning", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    variables |= {"OTEL_SERVICE_NAME": "second", "TMPDIR": str(config.parent)}
    thread, (trace_id, _, headers) = User(watched).thread("steps"), new_trace()
    with ExitStack() as stack:
        pair = GatewayProcess(config, watched.database_url, variables, ["--workers", "2"])
        pair.port = free_port()
        stack.callback(pair.start(wait=False).close)
        eventually(lambda: len(sql(watched.database_url, "SELECT 1 FROM workers")) == 3, 90)

        with effects.holding(tag):
            run_id = thread.start({"tag": tag}, headers=headers)
            effects.reach(tag, "second")
            with frozen(watched):
                effects.reach(tag, "second", times=2)
        thread.join(run_id)
        eventually(lambda: Scrape(watched)("fenced_writes_total") == 1)

        at_once([lambda: httpx.get(f"{pair.url}/info", verify=False, trust_env=False)] * 20)
        eventually(lambda: Scrape(pair)("requests_total", route="/info") == 20)
        for scrape in at_once([lambda: Scrape(pair)] * 6):
            assert scrape("requests_total", route="/info") == 20
            assert (scrape("takeovers_total"), scrape("runs_total"), scrape("workers") <= 3) == (1, 1, True)
            assert "private" not in scrape.text
        assert len(list(config.parent.glob("threadgate-metrics-*/counter_*"))) == 2
        assert pair.stop() == 0
    assert not list(config.parent.glob("threadgate-metrics-*"))
    request, *others = spans_of(collector, trace_id, 6)
    runs = {
        (s.attributes["service.name"], s.attributes["outcome"], s.parent_id)
        for s in others
        if s.name == "invoke_agent steps"
    }
    assert runs == {("threadgate", "lease_lost", request.id), ("second", "success", request.id)}


def test_a_scrape_outlives_the_database(watched, threadgate_postgres):
    name = conninfo_to_dict(watched.database_url)["dbname"]
    sql(threadgate_postgres, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    try:
        sql(threadgate_postgres, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", name)
        eventually(lambda: Scrape(watched)("database_up") == 0)
        scrape = Scrape(watched)
        assert scrape("requests_total") and "threadgate_pending_approvals" not in scrape.text
    finally:
        sql(threadgate_postgres, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    eventually(lambda: Scrape(watched)("database_up") == 1)


def test_gauges_read_no_history(watched):
    url = watched.database_url
    sql(
        url,
        """
        INSERT INTO threads (thread_id, tenant_id, user_id)
        SELECT 'old-' || n, 'old', 'u' FROM generate_series(1, 5000) n;
        INSERT INTO runs (run_id, thread_id, tenant_id, user_id, graph_id, assistant_id, status, strategy, metadata,
            kwargs, start_at, created_at, updated_at)
        SELECT gen_random_uuid(), thread_id, 'old', 'u', 'chat', gen_random_uuid(), 'success', 'reject', '{}', '',
            now(), now(), now() FROM threads WHERE tenant_id = 'old';
        INSERT INTO approvals (thread_id, tenant_id, owner_id, graph_id, assistant_id, kind, node, checkpoint_id,
            interrupt_id, value, status, open, requested_by)
        SELECT thread_id, 'old', 'u', 'chat', gen_random_uuid(), 'interrupt', 'n', 'c', 'i', '', 'approved', false, 'u'
        FROM threads WHERE tenant_id = 'old';
        ANALYZE threads, runs, approvals
        """,
    )
    plan = "\n".join(row["QUERY PLAN"] for row in sql(url, f"EXPLAIN {QUERY}"))
    assert not re.search(r"Seq Scan on (threads|runs|approvals)", plan), plan
    indexes = re.findall(r"Scan (?:using|on) (\w+)", plan)
    used = sql(url, "SELECT indexdef FROM pg_indexes WHERE indexname = ANY (%s) AND tablename <> 'sweeps'", indexes)
    assert used and all("WHERE (status = " in index["indexdef"] for index in used), plan


@pytest.fixture
def tracing_with(monkeypatch):
    def decide(**variables):
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name.upper()}", value)
        monkeypatch.setitem(sys.modules, "threadgate.observability.spans", None)  # as if the extra were missing
        return open_tracing.__wrapped__()

    return decide


def test_tracing_is_off_unless_asked_for_and_a_mistake_is_named(tracing_with, collector):
    assert tracing_with() is tracing_with(exporter_otlp_endpoint="") is None
    assert tracing_with(exporter_otlp_endpoint=collector.url, traces_exporter="none") is None
    assert tracing_with(exporter_otlp_endpoint=collector.url, sdk_disabled="TRUE") is None
    for variables, cause in (
        ({"exporter_otlp_traces_endpoint": collector.url}, r"TRACES_ENDPOINT asks .* `otel` extra"),
        ({"exporter_otlp_endpoint": "127.0.0.1:4318"}, "OTLP_ENDPOINT must be an http"),
        ({"exporter_otlp_endpoint": collector.url, "exporter_otlp_protocol": "grpc"}, "PROTOCOL is grpc"),
    ):
        with pytest.raises(StartupError, match=cause):
            tracing_with(**variables)
