"""`threadgate inspect` and `threadgate doctor`."""

import json
import re
import uuid

from tests.helpers import ok, said, unique


def inspect(site, thread):
    return json.loads(site.command("inspect", thread.id, "--json"))


def findings(output):
    """The verdicts and topics that are not ok, with their text."""
    return {
        (verdict, topic): text for verdict, topic, text in re.findall(r"^(problem|warning) +(\w+) +(.*)", output, re.M)
    }


def test_inspect_says_what_a_thread_waits_for(site, effects, tag):
    thread = site.alice.thread("payment")
    assert "no run has written" in inspect(site, thread)["summary"]
    run_id = thread.start({"tag": tag, "answer": "private words"}, after_seconds=600)
    assert inspect(site, thread)["summary"] == f"The run {run_id} waits for its start time."
    thread.cancel(run_id)
    thread.wait({"tag": tag, "answer": "private words"})
    text = site.command("inspect", thread.id.upper())
    assert "It waits for a decision at ask." in text
    assert f"tenant_id={site.tenant}  user_id={site.alice.name}" in text
    assert "private" not in text
    with effects.holding(tag):
        run_id = thread.start(command={"resume": True})
        effects.reach(tag, "pay")
        report = inspect(site, thread)
        effects.hold(f"{tag}-fails")
    assert report["summary"] == f"The run {run_id} is running."
    assert [lease["alive"] for lease in report["lease"]] == [True]
    assert [one["checkpoint_id"] for one in report["checkpoints"]] == [s["checkpoint_id"] for s in thread.history()]
    assert report["chains"] == [{"part": "graph", "checkpoints": 3, "forks": 0, "missing_parents": 0}]
    assert report["thread"][0]["stored_bytes"] > 1000
    thread.join(run_id)
    assert inspect(site, thread)["runs"][0]["error"] == "graph_failed"


def test_inspect_says_what_became_of_a_thread(site):
    assert "never written to this database" in site.command("inspect", str(uuid.uuid4()), status=1)
    thread = site.alice.thread()
    thread.wait(said("hello"))
    site.sql("DELETE FROM checkpoints WHERE thread_id = %s AND metadata -> 'step' = '0'", thread.id)
    assert inspect(site, thread)["chains"][0]["missing_parents"] == 1
    site.expire(thread)
    assert "is in the archive" in inspect(site, thread)["summary"]
    ok(site.admin.delete(thread.path), 204)
    report = inspect(site, thread)
    assert (report["summary"], report["removal"][0]["deleted_by"]) == ("It was deleted.", site.admin.name)


def test_doctor_finds_nothing_wrong_with_a_healthy_gateway(site, project):
    project("payment")
    site.alice.thread("payment").wait({"tag": unique()})
    output = site.command("doctor")
    assert findings(output).keys() <= {("warning", "database")}  # the tests' PostgreSQL runs without fsync
    assert len(re.findall("^ok ", output, re.M)) >= 7


def test_doctor_says_which_interrupts_need_approval(site, project):
    graphs = "chat", "payment", "clarifying", "gated", "nested", "reviewed_agent", "tool_node", "functional", "mail"
    project(*graphs, files={"threadgate.toml": '[graphs.clarifying]\nquestions = ["clarify"]'})
    output = site.command("doctor")
    project("payment", files={"threadgate.toml": ""})
    assert "payment needs thread:approve" in site.command("doctor", status=1, database_url=None)
    assert dict(re.findall(r"(\w+) needs thread:approve to go on from: (.*?)\. If", output)) == {
        "payment": "ask",
        "clarifying": "ask",
        "gated": "pay (a breakpoint)",
        "nested": "child > ask",
        "reviewed_agent": "HumanInTheLoopMiddleware.after_model",
        "tool_node": "tools",
        "functional": "functional",
        "mail": "review",
    }
    assert "clarifying needs only thread:resume to go on from: clarify, clarify_again > clarify." in output


def test_doctor_lists_the_threads_that_a_deploy_would_refuse(site, project):
    paused, unused = site.alice.thread("payment"), site.alice.thread("payment")
    paused.wait({"tag": unique()})
    renamed = "from payments import *\ngraph = line(Payment, ('confirm', ask), pay)"
    project(graphs={"payment": "./renamed.py:graph"}, files={"renamed.py": renamed})
    output = site.command("doctor", status=1)
    assert re.search(r"refused on 1 of them.*\bask\b", findings(output)["problem", "threads"])
    assert paused.id in output and unused.id not in output


def test_doctor_names_every_problem_in_one_go(site, project, new_database):
    project("payment", files={"threadgate.toml": '[graphs.payment]\nquestions = ["gone"]'})
    site.alice.thread().wait(said("hello"))
    site.sql("INSERT INTO checkpoints (thread_id, checkpoint_id, checkpoint) VALUES ('unowned', '1', '{}')")
    site.sql("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'audit_by_run'::regclass")
    try:
        assert "no owner" in site.command("inspect", "unowned")
        output = site.command("doctor", status=1, jwt_audience=None, archive_url="/no/such/volume")
    finally:
        site.sql("REINDEX INDEX audit_by_run; DELETE FROM checkpoints WHERE thread_id = 'unowned'")
    found = findings(output)
    for finding, advice in {
        ("problem", "keys"): "THREADGATE_JWT_AUDIENCE",
        ("problem", "database"): "REINDEX INDEX CONCURRENTLY audit_by_run",
        ("problem", "policy"): "no node named gone",
        ("problem", "retention"): "/no/such/volume does not exist",
        ("warning", "threads"): "threadgate adopt",
        ("problem", "threads"): "the graph chat",
    }.items():
        assert advice in found[finding]
    assert "Problems found: 5." in output

    project(graphs={"payment": "./missing.py:graph"})
    provider = {"jwt_secret": None, "jwks_url": f"{site.gateway.url}/ok"}
    found = findings(site.command("doctor", status=1, database_url=new_database(), migrate_on_start="0", **provider))
    assert "missing.py" in found["problem", "graphs"]
    assert "THREADGATE_JWKS_URL gave no signing keys" in found["problem", "keys"]
    assert "threadgate migrate" in found["problem", "migrations"]
    assert (
        "THREADGATE_DATABASE_URL"
        in findings(site.command("doctor", status=1, database_url=None))["problem", "database"]
    )
    assert (
        "THREADGATE_LEASE_SECONDS"
        in findings(site.command("doctor", status=1, lease_seconds="x"))["problem", "settings"]
    )
