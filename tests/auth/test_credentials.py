"""A user's fields, claims, headers and credentials reach their own graphs, and nobody else."""

import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from tests.auth.support import ANYTHING, AUTH_PROJECT, Member, digest
from tests.helpers import Thread, User, eventually, ok, tables_holding, unique

EVERY_MODE = ["values", "updates", "messages", "messages-tuple", "tasks", "checkpoints", "debug", "events"]


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("graph", ["use", "delegating"])
def test_fields_and_headers_reach_the_graph_and_are_kept_nowhere(guarded, graph, queued):
    email, key, org, header = secrets = [unique("private") for _ in range(4)]
    ann = Member(guarded, email=email, api_key=key, org={"name": org}, display_name="Ann")
    ann.http.headers.update({"X-Org": header, "X-Org-Secret": "excluded", "X-Other": "not included"})
    thread = ann.thread(graph)
    events = thread.stream({}, stream_mode=EVERY_MODE, after_seconds=0.01 * queued, context={"x-org": "forged"})
    expected = {"email": email, "api_key": key, "org": org, "x-org": header, "display_name": "Ann"}
    (used,) = thread.state()["values"]["used"]
    assert used == {name: digest(one) for name, one in expected.items()} | {
        "user": ann.name,
        "tier": "from the handler",
    }
    shown = repr([events, thread.get(), thread.history(), thread.runs(), ann.get("/export").text])
    for secret in secrets:
        assert secret not in shown and tables_holding(guarded.database_url, secret) == set()


def test_pydantics_secrets_reach_the_graph_as_secrets_also_after_a_pause(guarded):
    key = unique("private")
    ann = Member(guarded, vault=key)
    thread, failing = ann.thread("unlocking"), ann.thread("unlocking")
    events = thread.stream({}, stream_mode=EVERY_MODE)
    (used,) = thread.wait(command={"resume": True})["used"]
    assert used["secrets"] == [digest(one) for one in (key, key[::-1], key[::-1], key)]
    failing.wait({"fail": True})
    failing.wait(command={"resume": True})
    (line,) = eventually(lambda: guarded.logs(event="run_finished", thread_id=failing.id, status="error"))
    assert "refused: ['[redacted]'" in line["exception"]
    shown = repr([events, thread.get(), thread.history(), thread.runs(), ann.get("/export").text, line])
    ok(ann.delete(failing.path), 204)  # it waits for a retry, and so keeps its config
    for secret in (key, key[::-1]):
        assert secret not in shown and tables_holding(guarded.database_url, secret) == set()


def test_authenticate_has_a_cache_that_no_users_code_sees(guarded, tag):
    for email in ("first@example.com", "second@example.com"):
        member = Member(guarded, email=email, cache_key=tag)
        (used,) = ok(member.post("/run/use", json={"fail": False}))["used"]
        assert (used["user"], used["email"]) == (member.name, digest("first@example.com"))
        assert ok(member.get(f"/cached/{tag}")) is None


def test_a_routes_client_outlasts_the_rechecks_of_its_callers_sign_in(guarded, effects, tag):
    member = Member(guarded)
    with ThreadPoolExecutor() as pool, effects.holding(tag):
        waiting = pool.submit(member.post, "/run/steps", json={"tag": tag})
        effects.reach(tag, "second")
        time.sleep(0.3)  # longer than THREADGATE_AUTH_RECHECK_SECONDS
    assert ok(waiting.result())["tag"] == tag
    assert not guarded.logs(code="invalid_token", user_id=member.name)  # the SDK would hide it by joining again


def test_a_run_that_a_graph_starts_has_the_users_fields(guarded):
    key = unique("private")
    (used,) = Member(guarded, api_key=key).thread("calling").wait({})["used"]
    assert used["api_key"] == digest(key)


@pytest.mark.parametrize("queued", [False, True])
def test_the_properties_of_a_user_object_reach_the_graph(guarded, queued):
    ann = Member(guarded, as_object=True, email="ann@example.com")
    (used,) = ann.thread("use").wait({}, after_seconds=0.01 * queued)["used"]
    assert (used["api_key"], used["email"]) == (digest(f"key of {ann.name}"), digest("ann@example.com"))


def test_a_failure_that_quotes_them_is_logged_without_them(guarded):
    email, key, header = secrets = [unique("private") for _ in range(3)]
    thread = Member(guarded, email=email, api_key=key).thread("use")
    result = thread.wait({"fail": True}, headers={"X-Org": header})
    log = guarded.log_file.read_text()
    assert "__error__" in result and "ValueError" in log
    assert [secret for secret in secrets if secret in log + repr([result, thread.state(), thread.runs()])] == []


def test_only_the_chosen_claims_of_a_jwt_reach_the_graph(launch, project):
    config = project(graphs={"use": f"{AUTH_PROJECT}/callers.py:using"})
    gateway, email = launch(config=config, user_claims="email,org,identity,absent"), unique("private")
    claims = jwt.decode(gateway.token("ann"), options={"verify_signature": False})
    claims |= {"email": email, "org": {"name": "acme"}, "api_key": "not chosen", "identity": "bob", "iat": time.time()}
    ann = User(gateway)
    token = jwt.encode(claims, jwt.Key.from_secret(gateway.environment["THREADGATE_JWT_SECRET"], "HS256"))
    ann.http.headers.update({"Authorization": f"Bearer {token}", "X-Org": "not configured"})
    (used,) = ann.thread("use").wait({})["used"]
    assert used == {"user": "ann", "display_name": digest("ann"), "email": digest(email), "org": digest("acme")}
    assert tables_holding(gateway.database_url, email) == set()


def approved_by_a_reviewer(guarded, graph):
    """A request of Ann's, which Fran has approved through a client that sends credentials of her own."""
    ann, hers = Member(guarded, api_key="old key", email="ann@example.com"), unique("frans")
    thread = ann.thread(graph)
    thread.wait({}, context={"github_token": "old token", "account": "hers"}, headers={"X-Org": "acme"})
    fran = Member(guarded, rules=ANYTHING, roles=["finance"], api_key=hers, org={"name": hers})
    answer = {"resume": {thread.pending()[0]["interrupt_id"]: True}}
    sent = {"context": {"github_token": hers}, "headers": {"X-Org": hers}, "after_seconds": 0.2}
    run_id = Thread(fran, thread.id, graph).start(command=answer, **sent)
    assert tables_holding(guarded.database_url, hers) == set()
    thread.join(run_id)
    assert thread.run(run_id)["metadata"] == {"config_not_used": ["github_token", "tier", "x-org"]}
    return thread


def as_used(thread, **values):
    given = {"account": "hers", "email": "ann@example.com", "x-org": "acme", "display_name": thread.user.name} | values
    return [{name: digest(one) for name, one in given.items()} | {"user": thread.user.name, "tier": "from the handler"}]


def test_approved_work_has_the_requesters_credentials_and_none_of_the_reviewers(guarded):
    thread = approved_by_a_reviewer(guarded, "gated")
    assert thread.state()["values"]["used"] == as_used(thread, github_token="old token", api_key="old key")


def test_the_requester_renews_credentials_inside_approved_work_and_changes_nothing_else(guarded):
    thread = approved_by_a_reviewer(guarded, "renewing")
    later = thread.by(thread.user.but(api_key="new key", email="other@example.com"))
    context = {"github_token": "new token", "account": "another"}
    result = ok(later.resume("done", context=context, headers={"X-Org": "another"}))
    assert result["used"] == as_used(thread, github_token="new token", api_key="new key")
    assert thread.runs()[0]["metadata"]["config_not_used"] == ["account", "langgraph_auth_user.email", "x-org"]
    assert guarded.logs(event="config_not_used", level="warning", thread_id=thread.id)


def test_a_grantees_answer_renews_nothing(guarded):
    thread, bob = approved_by_a_reviewer(guarded, "renewing"), Member(guarded, rules=ANYTHING, api_key="bobs")
    thread.share(bob, "resume")
    answer = {thread.pending(kind="question")[0]["interrupt_id"]: "done"}
    result = ok(thread.by(bob).resume(answer, context={"github_token": "bobs"}))
    assert result["used"] == as_used(thread, github_token="old token", api_key="old key")


def test_a_requester_who_decides_their_own_request_sends_any_config(launch, project):
    ann = User(launch(config=project(graphs={"gated": f"{AUTH_PROJECT}/callers.py:gated"})))
    thread = ann.thread("gated")
    thread.wait({}, context={"github_token": "old token", "account": "hers"})
    (used,) = ok(thread.resume(True, config={"configurable": {"github_token": "new token"}}))["used"]
    assert (used["github_token"], used["account"]) == (digest("new token"), digest("hers"))
    assert thread.runs()[0]["metadata"] == {}
