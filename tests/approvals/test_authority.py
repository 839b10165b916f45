"""A decision is used once, for the request that was shown, whatever else happens to its thread."""

import pytest

from tests.approvals.support import before, copy_of, kinds
from tests.children.support import children_of, is_parked
from tests.helpers import APPROVE, CLERK, User, at_once, eventually, ok, refused, said, sql, texts


def test_copies_of_approved_work_compete_for_one_payment(office, effects, tag):
    thread = office.request("ask_question_pay", {"tag": tag}, context={"account": "A"})
    office.decide(thread)
    threads = [thread, *(copy_of(thread) for _ in range(3))]
    results = [ok(one) for one in at_once(lambda one=one: one.resume("savings") for one in threads)]
    (paid_as,) = [result["paid_as"] for result in results if "paid_as" in result]
    assert paid_as == {"user_id": office.clerk.name, "approved_by": office.reviewer.name, "account": "A"}
    assert sorted(map(kinds, threads)) == [[], ["retry"], ["retry"], ["retry"]]
    late = next(one for one in threads if kinds(one))
    refused(late.resume({late.pending(kind="question")[0]["interrupt_id"]: "again"}), 409)
    assert effects.of(tag) == ["pay"]

    office.decide(late, by=office.second)
    assert ok(late.resume("savings"))["paid_as"]["approved_by"] == office.second.name
    assert effects.of(tag) == ["pay", "pay"]


def test_someone_elses_copy_of_approved_work_needs_a_new_approval(office, effects, tag):
    thread = office.request("ask_question_pay", {"tag": tag})
    office.decide(thread)
    guest = office.person("guest", permissions=CLERK)
    thread.share(guest, "read")
    copy = copy_of(thread.by(guest))
    ok(copy.resume("savings"))
    assert (effects.of(tag), kinds(copy)) == ([], ["retry"])
    ok(thread.resume("savings"))
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("answer_first", [True, False])
def test_an_answer_beside_an_approval_changes_nothing_that_was_shown(office, effects, tag, answer_first):
    thread = office.request("question_beside", {"tag": tag}, context={"account": "A"})
    (question,) = thread.pending(kind="question")
    steps = [
        lambda: ok(thread.resume({question["interrupt_id"]: "x"}, context={"account": "OTHER"})),
        lambda: office.decide(thread),
    ]
    for step in steps[:: 1 if answer_first else -1]:
        step()
    paid_as = thread.state()["values"]["paid_as"]
    assert paid_as == {"user_id": office.clerk.name, "approved_by": office.reviewer.name, "account": "A"}
    refused(thread.send(checkpoint=before(thread, "pay")), 403)
    assert effects.of(tag) == ["pay"]


def test_a_requester_sends_new_config_with_their_own_answer_or_decision(alice, tag):
    for graph, answer in (("question_then_pay", "savings"), ("payment", True)):
        thread = alice.thread(graph)
        thread.wait({"tag": tag}, context={"account": "old"})
        assert ok(thread.resume(answer, context={"account": "new"}))["paid_as"]["account"] == "new"


def test_an_answer_from_someone_else_runs_as_the_requester(alice, bob, tag):
    thread = alice.thread("question_then_pay")
    thread.wait({"tag": tag}, context={"account": "hers"})
    thread.share(bob, "resume")
    answer = {thread.pending(kind="question")[0]["interrupt_id"]: "savings"}
    paid_as = ok(thread.by(bob).resume(answer, context={"account": "his"}))["paid_as"]
    assert paid_as == {"user_id": alice.name, "approved_by": None, "account": "hers"}


def test_what_a_parent_does_after_its_child_was_approved_is_approved_work(office, effects, tag):
    parent = office.clerk.thread("pays_after_child")
    run_id = parent.start({"tag": tag})
    ok(office.reviewer.decide(eventually(lambda: office.reviewer.inbox(status="pending"))[0]))
    assert parent.join(run_id)["paid_as"]["approved_by"] == office.reviewer.name
    refused(parent.send(checkpoint=before(parent, "pay")), 403)
    assert effects.of(tag) == ["pay"]


def test_a_childs_question_keeps_its_parents_approved_context(office, effects, tag):
    parent = office.request("approves_child", {"tag": tag}, context={"account": "A"})
    run_id = ok(office.reviewer.decide(parent.pending()[0]))["run_id"]
    eventually(lambda: is_parked(parent))
    child = children_of(parent)["worker"]
    copy = copy_of(child)
    ok(child.resume("savings", context={"account": "OTHER"}))
    assert parent.join(run_id)["seen"] == {
        "user_id": office.clerk.name,
        "approved_by": office.reviewer.name,
        "account": "A",
    }
    ok(copy.resume("savings"))
    assert (effects.of(tag), kinds(copy)) == (["pay"], ["retry"])


@pytest.mark.parametrize("way", ["input", "another graph", "edit as input", "abandon", "reject"])
def test_a_deferred_node_does_not_outlive_its_approval(office, effects, tag, way):
    thread = office.request("deferred", {"tag": tag})
    if way == "another graph":
        thread.wait(said("hello"), assistant_id="chat")
    elif way == "edit as input":
        ok(thread.edit({"request": "chat"}, as_node="__start__"))
        thread.wait()
    elif way == "abandon":
        thread.wait(command={"goto": "__end__"})
    elif way == "reject":
        office.decide(thread, "reject")
    assert thread.wait({"request": "chat"})["log"][-1] == "chatted"
    for state in thread.history():
        thread.send(checkpoint=state["checkpoint"])
    assert effects.of(tag) == []


def test_a_cached_gate_asks_every_time(office, effects, tag):
    office.decide(office.request("cached_gate", {"tag": tag}))
    for user in (office.clerk, office.person("other", permissions=CLERK)):
        assert "__interrupt__" in user.thread("cached_gate").wait({"tag": tag})
    assert effects.of(tag) == ["pay"]


def test_a_cached_node_serves_each_user_their_own(gateway, alice, effects, tag):
    namesake = User(gateway, alice.name, "globex")
    for user in (alice, namesake):
        ok(user.put("/store/items", json={"namespace": ["notes"], "key": "note", "value": {"text": user.tenant}}), 204)
    seen = [user.thread("cached_memory").wait({"tag": tag})["seen"][0] for user in (alice, namesake, alice)]
    assert (seen, effects.of(tag)) == (["acme", "globex", "acme"], ["recall"] * 2)


@pytest.mark.parametrize("way", ["update", "edit"])
def test_whoever_changes_paused_work_runs_it_as_themselves(alice, bob, tag, way):
    thread = alice.thread("ask_then_recall")
    thread.share(bob, "run")
    for user in (alice, bob):
        ok(user.put("/store/items", json={"namespace": ["notes"], "key": "note", "value": {"text": user.name}}), 204)
    (asked,) = thread.by(bob).wait({"tag": tag}, context={"api_key": "bob's key"})["__interrupt__"]
    if way == "edit":
        ok(thread.edit({"amount": 1}))
    command = {"resume": {asked["id"]: True}} | ({"update": {"amount": 1}} if way == "update" else {})
    assert thread.wait(command=command)["seen"] == [alice.name, None]


@pytest.mark.parametrize("when", ["pending", "queued"])
@pytest.mark.parametrize("how", ["blocked", "erased", "revoked"])
def test_the_work_of_a_requester_who_is_shut_out_does_not_run(office, effects, tag, when, how):
    thread, guest = office.clerk.thread("transfer"), office.person("guest", permissions=CLERK)
    thread.share(guest, "run")
    (asked,) = thread.by(guest).wait({"tag": tag})["__interrupt__"]
    (approval,) = thread.pending()
    if when == "queued":
        thread.by(office.reviewer).start(command={"resume": {asked["id"]: True}}, after_seconds=600)
    if how == "blocked":
        ok(office.admin.put(f"/admin/blocks/users/{guest.name}"), 204)
    elif how == "erased":
        ok(office.admin.delete(f"/admin/users/{guest.name}"))
    else:
        ok(office.clerk.delete(f"{thread.path}/grants/{guest.name}"), 204)
    sql(office.gateway.database_url, "UPDATE runs SET start_at = now() WHERE thread_id = %s", thread.id)
    eventually(lambda: thread.get()["status"] != "busy")
    refused(office.reviewer.decide(approval), 409 if how == "erased" else 403)
    if how != "erased":
        assert office.decide(thread, "reject")["status"] == "rejected"
    assert (effects.of(tag), thread.pending()) == ([], [])


def test_leaving_a_retry_through_another_graph_ends_it(office, effects, tag):
    thread = office.request("transfer", {"tag": tag})
    with effects.holding(f"{tag}-fails"):
        office.decide(thread)
    assert kinds(thread) == ["retry"]
    thread.wait(command={"goto": "__end__"}, assistant_id="chat", context={"account": "OTHER"})
    thread.wait()
    assert (thread.pending(), thread.state()["next"], effects.of(tag)) == ([], [], ["pay"])


def test_a_reviewer_whose_decision_came_too_late_reads_nothing_more(office, tag):
    thread = office.request("transfer", {"tag": tag})
    reviewing = thread.by(office.reviewer)
    run_id = reviewing.start(command={"resume": {thread.pending()[0]["interrupt_id"]: True}}, after_seconds=600)
    thread.wait(said("private"), assistant_id="chat")
    thread.cancel(run_id)
    for path in ("", "/join", "/stream"):
        refused(office.reviewer.get(f"{thread.path}/runs/{run_id}{path}"), 404)


def test_each_call_of_a_tool_node_runs_once_with_its_own_answer(office, effects, tag):
    thread = office.request("tool_node", said(tag))
    office.decide(thread, about="x?", value="first")
    office.decide(thread, about="y?", value="second")
    assert texts(thread.state()["values"])[2:] == ["x got first", "y got second", "done"]
    assert effects.of(tag) == ["ungated", "x", "y"]


def test_rejecting_a_tool_nodes_call_keeps_the_results_of_the_others(office, effects, tag):
    thread = office.request("tool_node", said(tag))
    office.decide(thread, about="x?")
    office.decide(thread, "reject")
    x, y, ungated = texts(thread.state()["values"])[2:]
    assert (x, "not approved" in y, ungated, effects.of(tag)) == ("x got True", True, "done", ["ungated", "x"])


def test_an_error_handler_can_ask(office, effects, tag):
    thread = office.request("handled", {"tag": tag})
    assert [approval["value"] for approval in thread.pending()] == ["use the second bank?"]
    office.decide(thread)
    assert (effects.of(tag), thread.get()["status"]) == (["pay"], "idle")


@pytest.mark.parametrize("graph", ["payment", "nested", "gated"])
def test_a_resume_goes_on_with_an_edit(alice, effects, tag, graph):
    thread = alice.thread(graph)
    thread.wait({"tag": tag})
    inner = thread.state()["tasks"][0]["checkpoint"]
    ok(thread.edit({"amount": 90}, checkpoint=inner))
    refused(thread.by(alice.but(permissions=CLERK)).resume(True), 403)
    result = thread.wait() if graph == "gated" else ok(thread.resume("yes"))
    assert (result["log"][-1], result["paid_as"]["approved_by"]) == ("paid:90", alice.name)
    decided, replaced = alice.inbox(thread_id=thread.id)
    assert (decided["status"], replaced["status"]) == ("approved", "superseded")
    assert graph == "gated" or (decided["value"], result["answer"]) == ({"pay": 90}, "yes")
    refused(thread.resume(True), 409)
    assert effects.of(tag) == ["pay"]


def test_a_reviewer_who_may_steer_edits_and_resumes(office, effects, tag):
    thread = office.request("transfer", {"tag": tag, "amount": 900})
    steering, (approval,) = office.steerer_of(thread), thread.pending()
    ok(steering.edit({"amount": 90}))
    refused(office.reviewer.decide(approval), 409)
    assert ok(steering.resume({approval["interrupt_id"]: True}))["log"] == ["paid:90"]


def test_an_edit_at_a_breakpoint_asks_again_as_the_editors_request(office, tag):
    thread = office.request("gated_transfer", {"tag": tag, "amount": 900}, context={"account": "hers"})
    steering = office.steerer_of(thread)
    for amount in (91, 90):
        ok(steering.edit({"amount": amount}))
    assert [one["requested_by"] for one in thread.pending()] == [steering.user.name]
    refused(thread.send(), 403)
    office.decide(thread, by=steering.user)
    values = thread.state()["values"]
    assert (values["log"][-1], values["paid_as"]["user_id"], values["paid_as"]["account"]) == (
        "paid:90",
        steering.user.name,
        None,
    )


@pytest.mark.parametrize("as_node", ["__start__", None])
def test_a_member_regenerates_by_an_edit_at_a_turns_start(gateway, as_node):
    thread = User(gateway, permissions=[], roles=["member"]).thread()
    for text in ("one", "two"):
        thread.wait(said(text))
    start = next(state for state in thread.history() if state["next"] == ["__start__"])
    fork = ok(thread.edit(start["values"], checkpoint_id=start["checkpoint_id"], as_node=as_node))
    assert texts(thread.wait(said("three"), checkpoint_id=fork["checkpoint_id"]))[-1] == "one | three"
    refused(thread.edit(said("forged"), as_node="reply"), 403)


@pytest.mark.parametrize("graph", ["payment", "nested"])
def test_the_history_lists_no_interrupt_that_was_answered(alice, tag, graph):
    def listed():
        return [
            one["value"]
            for state in thread.history()
            for part in (state, *state["tasks"])
            for one in part["interrupts"]
        ]

    thread = alice.thread(graph)
    thread.wait({"tag": tag})
    assert listed() == [{"pay": 100}] * 2
    ok(thread.by(alice.but(permissions=[APPROVE])).resume(True))
    assert listed() == []


def test_a_retry_and_the_breakpoint_of_an_edit_do_not_wait_for_each_other(office, effects, tag):
    thread = office.request("gated_transfer", {"tag": tag})
    ok(office.steerer_of(thread).edit({"amount": 7}))
    copy = copy_of(thread)
    office.decide(thread)
    office.decide(copy)
    pending = {one["kind"]: one for one in copy.pending()}
    assert (sorted(pending), effects.of(tag)) == (["breakpoint", "retry"], ["pay"])
    refused(office.reviewer.decide(pending["breakpoint"], "approve"), 409)
    office.decide(copy, about=pending["retry"]["value"])
    assert (kinds(copy), effects.of(tag)) == (["breakpoint"], ["pay"])
    office.decide(copy)
    assert (kinds(copy), effects.of(tag)) == ([], ["pay", "pay"])
