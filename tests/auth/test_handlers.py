"""`@auth.on` handlers. tests/clients/test_differential.py compares the usual cases with `langgraph dev`."""

import json
import re
import uuid

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from tests.auth.support import ANYTHING, Member, bearer
from tests.helpers import eventually, ok, refused, sql, unique
from threadgate.app import _include_routes
from threadgate.http.operations import LEFT_TO_SUBMITTER, OPERATIONS, READ_THREAD, asks
from threadgate.http.routing import GuardedRoute
from threadgate.project.manifest import HttpSection
from threadgate.settings import Settings

RUN = {"assistant_id": "use", "input": {}}
ITEM = {"namespace": ["a"], "key": "k"}
# What a route needs in order to be valid. The rest take {} or no body.
BODIES = {
    "create_runs": [RUN],
    "send_command": {"id": 1, "method": "run.start", "params": RUN},
    "stream_events": {"channels": ["values"]},
    "cancel_runs": {"status": "all"},
    "decide_approval": {"decision": "approve"},
    "create_assistant": {"graph_id": "use"},
    "choose_version": {"version": 1},
    "share_thread": {"permissions": ["read"]},
    "delete_threads": {"status": "interrupted"},
    "prune_threads": {"thread_ids": [str(uuid.uuid4())]},
    "put_item": ITEM | {"value": {}},
    "delete_item": ITEM,
    **dict.fromkeys(("create_cron", "create_thread_cron"), RUN | {"schedule": "0 0 1 1 *"}),
    **dict.fromkeys(("create_run", "stream_run", "wait_for_run"), RUN),
    **dict.fromkeys(("create_stateless_run", "stream_stateless_run", "wait_for_stateless_run"), RUN),
}


def routes():
    app = FastAPI()
    _include_routes(app, Settings(), HttpSection())
    found = [one for one in iter_route_contexts(app.routes) if isinstance(one.original_route, GuardedRoute)]
    return [one for one in found if one.original_route.asks_handlers]


def test_every_route_has_an_operation():
    assert sorted(route.name for route in routes()) == sorted(OPERATIONS)


def test_a_route_cannot_replace_the_operation_of_another():
    async def get_thread(): ...

    with pytest.raises(TypeError, match="Another route is named get_thread"):
        asks(LEFT_TO_SUBMITTER)(get_thread)
    assert OPERATIONS["get_thread"] is READ_THREAD


def test_a_handler_that_refuses_everything_closes_every_route(guarded):
    ann = Member(guarded)
    thread = ann.thread("gated")
    thread.wait({})
    ids = {"thread_id": thread.id, "run_id": thread.runs()[0]["run_id"], "assistant_id": "use"}
    ids["approval_id"] = thread.pending()[0]["approval_id"]
    refusing, answers = ann.but({"*": "assert"}), {}
    for route in routes():
        path = re.sub(r"\{(\w+)[^}]*\}", lambda name: ids.get(name[1], str(uuid.uuid4())), route.path)
        response = refusing.http.request(min(route.methods), path, json=BODIES.get(route.name))
        answers[route.name] = response.status_code, response.json().get("detail")
    assert answers.pop("get_identity")[0] == 200
    assert {name: one for name, one in answers.items() if one != (403, "Not on your plan.")} == {}
    assert "Not on your plan." not in guarded.log_file.read_text()
    refused(refusing.get(f"/summary/{thread.id}"), 403, "not_allowed")
    assert ok(ann.get(f"/summary/{thread.id}")) == {"owner": ann.name, "asked_by": ann.name, "scopes": []}


def test_a_filter_hides_a_thread_from_its_own_owner_everywhere(guarded):
    ann = Member(guarded)
    thread, task = ann.thread("gated"), ok(ann.put("/tasks/order/1"))
    thread.wait({})
    (approval,) = thread.pending()
    assert task["metadata"] == {"business_type": "order", "task_id": "1", "owner": ann.name}
    elsewhere = ann.but({"*": {"owner": "someone else"}})
    for path in ("", "/state", "/history", "/runs", "/stream", "/export", "/grants"):
        refused(elsewhere.get(thread.path + path), 404)
    for response in (
        elsewhere.post(f"{thread.path}/copy"),
        elsewhere.patch(thread.path),
        elsewhere.delete(thread.path),
        elsewhere.get(f"/summary/{thread.id}"),
        elsewhere.get(f"/approvals/{approval['approval_id']}"),
        elsewhere.decide(approval, "reject"),
        thread.by(elsewhere).send({}, if_not_exists="create"),
    ):
        refused(response, 404)
    refused(elsewhere.put("/tasks/order/1"), 409)
    refused(elsewhere.post("/threads", json={"thread_id": thread.id, "if_exists": "do_nothing"}), 409)
    assert elsewhere.inbox() == [] and ok(elsewhere.post("/threads/count")) == 0
    assert ok(elsewhere.post("/threads/delete", json={"ids": [thread.id]})) == {"deleted_count": 0}
    assert ok(elsewhere.post("/threads/prune", json={"thread_ids": [thread.id]})) == {"pruned_count": 0}
    assert thread.pending() == [approval]


def test_an_export_leaves_out_what_the_handlers_hide(guarded):
    ann = Member(guarded)
    for user in (ann, ann.but(ANYTHING)):
        user.thread()
        ok(user.post("/assistants", json={"graph_id": "use"}))
        ok(user.post("/runs/crons", json=BODIES["create_cron"]))
        ok(user.put("/store/items", json=BODIES["put_item"]), 204)

    def exported(user):
        return sorted(json.loads(line)["type"] for line in user.get("/export").iter_lines())

    once = ["assistant", "cron", "memory", "thread"]
    assert [kind for kind in exported(ann) if kind in once] == once
    assert [kind for kind in exported(ann.but(ANYTHING)) if kind in once] == sorted(once * 2)
    assert not {"thread", "state"} & set(exported(ann.but({"threads.read": False})))


@pytest.mark.parametrize("answer", [{"a": {"$ne": 1}}, {"$not": {"a": 1}}, {"$or": []}, {"a": {}}, "yes", 0])
def test_an_answer_that_is_not_understood_lets_nothing_through(guarded, answer):
    refused(Member(guarded, rules={"*": answer}).post("/threads/search"), 500)


def test_a_handler_gets_a_valid_body_and_the_projects_own_user_object(guarded):
    refused(Member(guarded).post("/threads", json={"metadata": "text"}), 422)
    for email, status in (("a@example.com", 200), ("a@example.org", 403)):
        headers = bearer({"identity": "ann", "as_object": True, "email": email})
        assert guarded.client().post("/threads", headers=headers).status_code == status


def test_a_retry_is_known_although_the_handler_labels_it_differently(guarded):
    ann, headers = Member(guarded, rules={"*": "stamp"}), {"Idempotency-Key": unique()}
    first, second = (ok(ann.post("/threads", headers=headers)) for _ in range(2))
    assert first == second and "stamp" in first["metadata"]


def test_grants_and_reviewers_need_the_handlers_consent_too(guarded):
    ann, bob, fran = Member(guarded), Member(guarded), Member(guarded, roles=["finance"])
    thread = ann.thread("gated")
    thread.wait({})
    thread.share(bob, "read")
    (approval,) = thread.pending()
    refused(bob.get(thread.path), 404)
    assert thread.by(bob.but(ANYTHING)).get()["status"] == "interrupted"
    assert fran.inbox() == []
    refused(fran.decide(approval), 404)
    assert thread.join(ok(fran.but(ANYTHING).decide(approval))["run_id"])["used"][0]["user"] == ann.name


def test_a_handler_that_sets_input_does_not_make_a_new_turn_of_a_decision(guarded):
    ann, fran = Member(guarded), Member(guarded, rules=ANYTHING, roles=["finance"], stamps_input=True)
    thread = ann.thread("gated")
    thread.wait({})
    assert thread.join(ok(fran.decide(*thread.pending()))["run_id"])["used"][0]["user"] == ann.name


def test_a_child_thread_is_judged_as_its_root(guarded):
    ann = Member(guarded)
    thread = ann.thread("delegating")
    assert thread.wait({})["used"][0]["user"] == ann.name
    search = {"metadata": {"parent_thread_id": thread.id}}
    (child,) = ok(ann.but({"*": {"owner": ann.name}}).post("/threads/search", json=search))
    assert ok(ann.get(f"/threads/{child['thread_id']}"))["status"] == "idle"
    refused(ann.but({"*": {"owner": "other"}}).get(f"/threads/{child['thread_id']}"), 404)


def test_each_firing_of_a_cron_passes_the_handler(guarded):
    ann = Member(guarded)
    thread = ann.thread("use")
    cron = ok(ann.post(f"{thread.path}/runs/crons", json=BODIES["create_cron"]))

    def fire():
        sql(guarded.database_url, "UPDATE crons SET next_run_date = now() WHERE cron_id = %s", cron["cron_id"])

    fire()
    (run,) = eventually(thread.runs)
    assert thread.join(run["run_id"])["used"][0]["tier"] == "from the handler"
    ok(ann.but(ANYTHING).patch(thread.path, json={"metadata": {"owner": "someone else"}}))
    fire()
    assert "no such thread" in eventually(lambda: ok(ann.get(f"/runs/crons/{cron['cron_id']}"))["last_error"])
    assert ok(ann.patch(f"/runs/crons/{cron['cron_id']}", json={"enabled": False}))["enabled"] is False
