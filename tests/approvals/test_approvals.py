"""Promise 4: nothing passes an approval without an entitled person's decision, and one decision is used once."""

import time

import pytest

from tests.helpers import APPROVE, CLERK, READ, RESUME, RUN, User, at_once, eventually, ok, refused, said, texts, unique

GATED_GRAPHS = ["payment", "gated", "gated_after", "nested", "nested_gated"]


@pytest.fixture
def reviewer(gateway):
    return User(gateway, unique("fran"), permissions=[READ, APPROVE], roles=["finance"])


def paused(user, graph, tag, **more):
    thread = user.thread(graph)
    thread.wait({"tag": tag}, **more)
    (approval,) = thread.pending()
    return thread, approval


def carry_out(thread, user, approval, decision="approve", **body):
    return thread.join(ok(user.decide(approval, decision, **body))["run_id"])


@pytest.mark.parametrize("graph", GATED_GRAPHS)
def test_simultaneous_decisions_through_two_replicas_pay_once(alice, replica, effects, tag, graph):
    thread, approval = paused(alice, graph, tag)
    elsewhere = alice.but(replica)
    ways = [lambda: thread.resume(True), lambda: thread.by(elsewhere).resume({approval["interrupt_id"]: True})]
    ways += [lambda: alice.decide(approval), lambda: elsewhere.decide(approval)]
    assert sorted(response.status_code for response in at_once(ways * 2)) == [200] + [409] * 7
    eventually(lambda: thread.get()["status"] == "idle")
    assert effects.of(tag) == ["pay"]
    (record,) = alice.inbox(thread_id=thread.id)
    assert (record["status"], record["requested_by"], record["decided_by"]) == ("approved", alice.name, alice.name)


@pytest.mark.parametrize("graph", GATED_GRAPHS)
def test_no_request_takes_a_clerk_past_the_gate(alice, effects, tag, graph):
    thread, approval = paused(alice.but(permissions=CLERK), graph, tag)
    node = "child" if graph.startswith("nested") else "pay"
    here = thread.state()["checkpoint"]
    for body in (
        {"command": {"resume": True}},
        {"command": {"resume": {approval["interrupt_id"]: True}}},
        {"command": {"goto": node}},
        {"command": {"goto": [{"node": node, "input": {"tag": tag}}]}},
        {"command": {"update": {"answer": True}}},
        {"command": {"goto": node}, "checkpoint": here},
        {"assistant_id": "repeatable", "command": {"goto": "pay"}},
    ):
        refused(thread.send(**body), 403)
    refused(thread.edit({"answer": True}, as_node=node), 403)
    refused(thread.user.decide(approval), 403)
    assert thread.pending() == [approval]

    for body in (
        {},
        {"checkpoint": here},
        {"command": {"goto": []}},
        {"after_seconds": 0.01},
        {"interrupt_before": []},
    ):
        thread.send(**body)
    for other_graph in ("steps", "repeatable", "gated_transfer"):
        thread.send(assistant_id=other_graph)
    thread.wait({"tag": tag})
    for state in thread.history():
        thread.send(checkpoint=state["checkpoint"])
        thread.send({"tag": tag}, checkpoint=state["checkpoint"])
        for task in state["tasks"]:
            for inner in thread.history(checkpoint=task["checkpoint"]) if task["checkpoint"] else ():
                thread.send(checkpoint=inner["checkpoint"])
                thread.send(config={"configurable": inner["checkpoint"]})
    thread.wait(command={"goto": "__end__"})
    thread.wait()
    assert effects.of(tag) == []
    assert (thread.get()["status"], thread.pending()) == ("idle", [])


@pytest.mark.parametrize("graph", GATED_GRAPHS)
def test_approved_work_cannot_be_replayed_by_a_clerk(alice, effects, tag, graph):
    thread, approval = paused(alice, graph, tag)
    carry_out(thread, alice, approval)
    clerk = thread.by(alice.but(permissions=CLERK))
    for state in thread.history():
        if clerk.send(checkpoint=state["checkpoint"]).status_code == 200:
            clerk.send()
    assert effects.of(tag) == ["pay"]


def test_a_stored_goto_cannot_be_replayed_by_a_clerk(alice, effects, tag):
    thread, _ = paused(alice, "payment", tag)
    thread.wait(command={"resume": True, "goto": "pay"})
    thread.wait(command={"goto": "pay"})
    ok(thread.edit({"answer": True}, as_node="ask"))
    thread.wait()
    paid = effects.of(tag)
    clerk = thread.by(alice.but(permissions=CLERK))
    for state in thread.history():
        clerk.send(checkpoint=state["checkpoint"])
        clerk.send({"tag": tag}, checkpoint=state["checkpoint"])
    assert effects.of(tag) == paid != []


def test_turning_a_breakpoint_off_is_steering(alice, effects, tag):
    clerk = alice.but(permissions=CLERK).thread("gated")
    refused(clerk.send({"tag": tag}, interrupt_before=["prepare"]), 403)
    clerk.wait({"tag": tag}, interrupt_before=["prepare", "pay"])
    clerk.by(alice).wait()
    assert (clerk.state()["next"], effects.of(tag)) == (["pay"], [])
    clerk.by(alice).wait()
    assert effects.of(tag) == ["pay"]


def test_a_breakpoint_that_the_request_set_is_an_approval_too(alice, effects, tag):
    clerk = alice.but(permissions=CLERK).thread("steps")
    clerk.wait({"tag": tag}, interrupt_before=["third"])
    pause = clerk.state()["checkpoint"]
    refused(clerk.send(), 403)
    clerk.wait({"tag": "other"})
    refused(clerk.send(checkpoint=pause), 403)
    assert "third" not in effects.of(tag)


def test_a_queued_continuation_does_not_pass_a_gate_that_appeared_meanwhile(alice, effects, tag):
    thread = alice.thread("steps")
    with effects.holding(tag):
        thread.start({"tag": tag}, interrupt_before=["third"])
        queued = thread.start()
    thread.join(queued)
    assert (effects.of(tag), len(thread.pending())) == (["first", "second"], 1)


@pytest.mark.parametrize("graph", ["payment", "gated", "nested"])
@pytest.mark.parametrize("how", ["interrupt", "rollback", "error"])
def test_unfinished_approved_work_needs_a_new_approval(alice, effects, tag, graph, how):
    thread, approval = paused(alice, graph, tag)
    clerk = thread.by(alice.but(permissions=CLERK))
    for times in (1, 2):
        with effects.holding(f"{tag}-fails" if how == "error" else tag):
            run_id = ok(alice.decide(approval))["run_id"]
            effects.reach(tag, "pay", times)
            thread.join(run_id) if how == "error" else thread.cancel(run_id, how)
        clerk.send()
        if (graph, how) != ("gated", "rollback"):  # there, the empty input of someone entitled is the new decision
            thread.send()
        refused(alice.decide(approval), 409)
        assert effects.of(tag) == ["pay"] * times
        (approval,) = thread.pending()
    assert carry_out(thread, alice, approval)["log"][-1] == "paid:100"


def test_an_answer_is_not_kept_when_its_node_fails(alice, effects, tag):
    thread, _ = paused(alice, "payment", tag)
    with effects.holding(f"{tag}-ask-fails"):
        assert "__error__" in ok(thread.resume("first answer"))
    assert "__interrupt__" in thread.wait()
    assert ok(thread.resume("second answer"))["answer"] == "second answer"


@pytest.mark.parametrize("answer", [False, {}, 0, "", {"0" * 32: "literal"}, None], ids=repr)
def test_the_node_gets_exactly_the_answer(alice, tag, answer):
    thread, approval = paused(alice, "payment", tag)
    assert carry_out(thread, alice, approval, value=answer)["answer"] == answer
    if answer is not None and not answer:
        thread, _ = paused(alice, "payment", tag)
        assert ok(thread.resume(answer))["answer"] == answer


def test_an_unknown_or_used_id_is_a_conflict(alice, tag):
    refused(alice.thread("payment").resume(True), 409)
    thread, approval = paused(alice, "payment", tag)
    refused(thread.resume({"0" * 32: True}), 409)
    refused(thread.resume({approval["interrupt_id"]: True, "other": 1}), 409)
    refused(thread.resume(True, assistant_id="repeatable"), 409)
    ok(thread.resume({approval["interrupt_id"]: True}, checkpoint=thread.state()["checkpoint"]))
    refused(thread.resume({approval["interrupt_id"]: True}), 409)
    refused(thread.resume(True), 409)


def test_two_gated_tools_in_one_node(alice, effects, tag):
    thread, first = paused(alice, "twice", tag)
    ok(thread.resume({first["interrupt_id"]: True}))
    (second,) = thread.pending()
    assert second["value"] == {"tool": "two"}
    refused(thread.resume({first["interrupt_id"]: True}), 409)
    thread.wait()
    carry_out(thread, alice, second, "reject")
    refused(alice.decide(first), 409)
    thread.wait()
    assert (effects.of(tag), thread.get()["status"]) == (["one"], "idle")


def test_parallel_interrupts_are_answered_one_by_one(alice, effects, tag):
    thread = alice.thread("parallel")
    left, right = sorted(thread.wait({"tag": tag})["__interrupt__"], key=lambda one: one["value"])
    refused(thread.resume(True), 409, "decision_unclear")
    assert ok(thread.resume({left["id"]: "L"}))["__interrupt__"] == [right] == thread.state()["interrupts"]
    assert (thread.get()["status"], list(thread.get()["interrupts"].values())) == ("interrupted", [[right]])
    assert [approval["interrupt_id"] for approval in thread.pending()] == [right["id"]]
    assert ok(thread.resume("R"))["log"] == [["left", "L"], ["right", "R"], "paid:100"]


def test_parallel_approvals_can_be_decided_at_the_same_instant(alice, effects, tag):
    thread = alice.thread("parallel")
    thread.wait({"tag": tag})
    for response in at_once(lambda one=one: alice.decide(one) for one in thread.pending()):
        assert "__error__" not in thread.join(ok(response)["run_id"])
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("order", [("approve", "reject"), ("reject", "approve")])
def test_rejecting_one_of_two_drops_the_work(alice, effects, tag, order):
    thread = alice.thread("parallel")
    thread.wait({"tag": tag})
    for approval, decision in zip(thread.pending(), order, strict=True):
        if (response := alice.decide(approval, decision)).status_code == 200:
            thread.join(response.json()["run_id"])
    clerk = thread.by(alice.but(permissions=CLERK))
    clerk.wait()
    assert (thread.get()["status"], thread.state()["next"]) == ("idle", [])
    for state in thread.history():
        clerk.send(checkpoint=state["checkpoint"])
    assert effects.of(tag) == []


@pytest.mark.parametrize("graph", GATED_GRAPHS)
def test_reject_never_runs_the_work(alice, effects, tag, graph):
    thread, approval = paused(alice, graph, tag)
    carry_out(thread, alice, approval, "reject", comment="too much")
    thread.wait()
    (record,) = alice.inbox(thread_id=thread.id)
    assert (record["status"], record["comment"], thread.get()["status"]) == ("rejected", "too much", "idle")
    assert effects.of(tag) == []


def test_a_value_that_cannot_fit_uses_nothing_up(alice, tag):
    thread, approval = paused(alice, "typed_answer", tag)
    assert "limit" in refused(thread.resume({"limit": "high"}), 422)
    refused(alice.decide(approval), 422)
    assert carry_out(thread, alice, approval, value={"limit": 5})["answer"] == 5
    refused(paused(alice, "gated", tag)[0].resume(False), 422)


@pytest.mark.parametrize("graph", ["reviewed_agent", "per_call_agent"])
@pytest.mark.parametrize(("decision", "sent"), [("approve", ["send"]), ("reject", [])])
def test_the_human_in_the_loop_middleware(alice, effects, tag, graph, decision, sent):
    thread = alice.thread(graph)
    thread.wait(said(f"send {tag}"))
    (approval,) = thread.pending()
    for misfit in (True, {"decisions": []}, {"decisions": [{"type": "edit"}]}, {"type": "maybe"}):
        refused(thread.resume(misfit), 422)
    assert texts(carry_out(thread, alice, approval, decision, comment="no thanks"))[-1].startswith("I heard")
    assert effects.of(tag) == sent

    clerk = thread.by(alice.but(permissions=CLERK))
    assert "__error__" not in clerk.wait(checkpoint=thread.history()[1]["checkpoint"])  # regenerate the last reply
    for state in thread.history():
        clerk.send(checkpoint=state["checkpoint"])
    assert effects.of(tag) == sent
    assert texts(clerk.wait(said("next")))[-1] == "I heard next"


def test_questions_need_no_approval_and_do_not_launder_one(alice, effects, tag):
    thread = alice.thread("clarifying")
    clerk = thread.by(alice.but(permissions=CLERK))
    clerk.wait({"tag": tag})
    assert (thread.pending(), len(thread.pending(kind="question"))) == ([], 1)
    refused(thread.by(alice.but(permissions=[RUN])).resume("savings"), 403)
    ok(thread.by(alice.but(permissions=[RESUME])).resume("savings"))
    refused(clerk.resume(True), 403)
    ok(thread.resume(True))
    ok(clerk.resume("savings again"))
    refused(clerk.send(checkpoint=thread.history()[1]["checkpoint"]), 403)
    assert effects.of(tag) == ["pay"]


@pytest.mark.parametrize("graph", ["transfer", "gated_transfer"])
def test_only_a_reviewer_decides_and_never_their_own_request(gateway, alice, bob, reviewer, effects, tag, graph):
    alice = alice.but(roles=["finance"])
    thread, approval = paused(alice, graph, tag, context={"account": "A"})
    for response in (
        alice.decide(approval),
        thread.resume(True),
        thread.edit({}),
        thread.send(command={"goto": "pay"}),
    ):
        refused(response, 403)
    refused(thread.send(assistant_id="payment", command={"goto": "pay"}), 403)
    ok(alice.patch(thread.path, json={"metadata": {"graph_id": "payment"}}))
    refused(thread.edit({}), 403)
    refused(bob.decide(approval), 404)
    refused(User(gateway, reviewer.name, "globex", roles=["finance"]).decide(approval), 404)
    thread.share(bob, "approve")
    refused(bob.decide(approval), 403)

    seen = thread.by(reviewer.but(permissions=[*CLERK, APPROVE]))
    assert reviewer.inbox(status="pending", thread_id=thread.id) == [approval]
    assert seen.state()["values"]["tag"] == tag
    for response in (seen.send({"tag": tag}), seen.edit({}), seen.send(command={"goto": "pay"})):
        refused(response, 403)
    refused(seen.resume(True), 409, "decision_unclear")
    result = ok(seen.resume({approval["interrupt_id"]: True}, context={"account": "B"}))
    assert result["paid_as"] == {"user_id": alice.name, "approved_by": reviewer.name, "account": "A"}

    refused(reviewer.get(thread.path), 404)
    refused(reviewer.decide(approval), 409)
    refused(seen.resume({approval["interrupt_id"]: True}), 409)
    own_run, earlier_run = (run["run_id"] for run in thread.runs())
    assert seen.join(own_run) == result
    refused(reviewer.get(f"{thread.path}/runs/{earlier_run}"), 404)
    memory = {"namespace": "payments", "key": tag}
    assert [bool(ok(user.get("/store/items", params=memory))) for user in (alice, reviewer)] == [True, False]


def test_a_decision_applies_only_to_the_request_that_was_shown(alice, reviewer, effects, tag):
    thread, shown = paused(alice, "transfer", tag)
    thread.wait({"amount": 9999})
    refused(reviewer.decide(shown), 409)
    refused(thread.by(reviewer).resume({shown["interrupt_id"]: True}), 409)
    assert [(one["status"], one["value"]) for one in alice.inbox(thread_id=thread.id)] == [
        ("pending", {"pay": 9999}),
        ("superseded", {"pay": 100}),
    ]
    assert effects.of(tag) == []


def test_a_delayed_decision_is_checked_again_when_it_starts(alice, effects, tag):
    thread, _ = paused(alice, "payment", tag)
    delayed = thread.start(command={"resume": True}, after_seconds=1)
    thread.wait({"amount": 9999})
    assert thread.join(delayed)["__error__"]["code"] == "approval_closed"
    assert (effects.of(tag), thread.get()["status"], len(thread.pending())) == ([], "interrupted", 1)


def test_cancelling_a_decision_that_never_started_reopens_it(alice, tag):
    thread, approval = paused(alice, "payment", tag)
    thread.cancel(thread.start(command={"resume": True}, after_seconds=600))
    (reopened,) = thread.pending()
    assert (reopened | {"votes": []}, len(reopened["votes"])) == (approval, 1)


@pytest.mark.parametrize("graph", ["payment", "gated"])
def test_a_state_edit_supersedes_the_approval(alice, effects, tag, graph):
    thread, approval = paused(alice, graph, tag)
    ok(thread.edit({"amount": 5}))
    refused(alice.decide(approval), 409)
    thread.by(alice.but(permissions=CLERK)).send()
    assert effects.of(tag) == []
    assert carry_out(thread, alice, thread.pending()[0])["log"][-1] == "paid:5"


def test_an_expired_approval_can_only_be_asked_again(alice, effects, tag):
    thread, approval = paused(alice, "expiring", tag)
    time.sleep(1)
    assert (thread.pending(), alice.inbox(thread_id=thread.id)[0]["status"]) == ([], "expired")
    refused(alice.decide(approval), 409)
    refused(thread.resume(True), 409)
    thread.wait()
    ok(thread.resume(True))
    assert effects.of(tag) == ["pay"]


def test_the_inbox_filters_and_pages(alice, bob, tag):
    approvals = [paused(alice, graph, tag)[1] for graph in ("payment", "gated", "payment")]
    assert alice.inbox() == approvals[::-1]
    assert (
        alice.inbox(graph_id="gated")
        == alice.inbox(kind="breakpoint")
        == alice.inbox(limit=1, offset=1)
        == [approvals[1]]
    )
    assert alice.get("/approvals", params={"limit": 2}).headers["x-pagination-next"] == "2"
    assert alice.inbox(status="approved") == bob.inbox() == []
