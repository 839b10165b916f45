"""The gate holds, and LangGraph behaves as it does by itself, in the less common ways to build a graph."""

import pytest

from tests.approvals.support import Office, before, kinds
from tests.helpers import ok, refused, said
from threadgate.testing import GatewayProcess

HIDDEN = {"tags": ["langsmith:hidden"]}


def test_a_subgraph_that_keeps_its_checkpoints_does_not_bring_rejected_work_back(office, effects, tag):
    thread = office.request("remembering_subgraph", {"tag": tag, "amount": 900})
    with effects.holding(f"{tag}-fails"):
        office.decide(thread)
    office.decide(thread, "reject")
    thread.wait({"amount": 5}, interrupt_before=["inner"])
    office.decide(thread)
    assert (effects.of(tag), thread.pending()[0]["value"]) == (["pay"], {"pay": 5})
    office.decide(thread)
    assert thread.state()["values"]["log"][-1] == "paid:5"


@pytest.mark.parametrize("node", ["book", "book_blocking"])
@pytest.mark.parametrize("config", [{}, {"max_concurrency": 1}], ids=["at_once", "in_turn"])
def test_parallel_calls_of_a_subgraph_that_keeps_its_checkpoints_each_need_a_decision(
    office, effects, tag, node, config
):
    thread = office.request("remembering_in_parallel", {"tag": tag, "request": [node, 7]})
    office.decide(thread)
    thread.wait({"request": [node, 1, 2, 3]}, config=config)

    def paid():
        return [one.split(",")[-2] for one in effects.of(tag)]

    office.decide(thread, about=1)
    assert (paid(), sorted(one["value"] for one in thread.pending())) == (["7", "1"], [2, 3])
    pruned = ok(office.clerk.post("/threads/prune", json={"thread_ids": [thread.id], "strategy": "keep_latest"}))
    assert pruned == {"pruned_count": 1}
    office.decide(thread, about=2)
    office.decide(thread, "reject", about=3)
    assert (paid(), thread.get()["status"]) == (["7", "1", "2"], "idle")
    for ledger in effects.of(tag)[1:]:
        assert ledger.startswith("7,ok,"), "the first turn is remembered"
        assert ledger.count("ok") == 2, "no call gets what another wrote after their pause"


@pytest.mark.parametrize(
    ("graph", "breakpoints", "stops"),
    [("gated_transfer", "interrupt_before", ["prepare", "pay"]), ("gated_after", "interrupt_after", ["pay"])],
)
def test_a_tag_hides_no_node_from_a_breakpoint_at_every_node(office, effects, tag, graph, breakpoints, stops):
    thread = office.request(graph, {"tag": tag}, config=HIDDEN, **{breakpoints: "*"})
    for node in stops:
        assert (effects.of(tag), [one["node"] for one in thread.pending()]) == ([], [node])
        office.decide(thread, by=office.steerer_of(thread).user)
    assert effects.of(tag) == ["pay"]


def test_a_tag_hides_no_interrupt(office, effects, tag):
    thread = office.clerk.thread("transfer")
    assert thread.wait({"tag": tag}, config=HIDDEN)["__interrupt__"][0]["value"] == {"pay": 100}
    office.decide(thread)
    assert effects.of(tag) == ["pay"]


def test_a_subgraph_that_keeps_no_checkpoints_runs(alice, tag):
    assert alice.thread("stateless_subgraph").wait({"tag": tag})["log"] == ["prepared"]


def test_a_breakpoint_holds_in_a_thread_that_a_node_starts(office, effects, tag):
    thread = office.request("subgraph_in_thread", {"tag": tag})
    (question,) = thread.pending(kind="question")
    ok(thread.resume({question["interrupt_id"]: "this one"}))
    assert (effects.of(tag), kinds(thread)) == ([], ["breakpoint"])
    approval = office.decide(thread)
    assert effects.of(tag) == [f"pay:{approval['decided_by']}"]


def test_a_message_after_the_tool_call_does_not_end_its_approval(office, effects, tag):
    thread = office.request("noting_agent", said(f"send {tag}"))
    office.decide(thread)
    refused(thread.send(checkpoint=before(thread, "tools")), 403)
    assert effects.of(tag) == ["send"]


def test_an_answer_does_not_change_the_metadata_of_approved_work(office, effects, tag):
    thread = office.request("pays_from_metadata", {"tag": tag}, metadata={"account": "SHOWN"})
    office.decide(thread)
    ok(thread.resume("this one", metadata={"account": "OTHER"}))
    assert effects.of(tag) == ["SHOWN"]


def test_a_tool_node_can_be_called_again_with_the_same_call_ids(alice):
    assert alice.thread("tools_twice").wait({"tag": ""})["seen"] == [2, 4, 6, 8, 6, 8]


def test_goto_does_not_repeat_a_finished_branch(alice, effects, tag):
    thread = alice.thread("finished_beside")
    thread.wait({"tag": tag})
    thread.wait(command={"goto": "other"})
    assert effects.of(tag) == ["done:None", "other:None"]


def test_a_pattern_that_only_pydantic_understands_is_left_to_the_node(alice):
    thread = alice.thread("letters_only")
    thread.wait({"tag": ""})
    assert ok(thread.resume({"name": "Zoë"}))["seen"] == "Zoë"


def test_an_edited_action_that_is_no_action_takes_the_strictest_rule(office):
    thread = office.request("tools_by_amount", said("send 5"))
    value = {"decisions": [{"type": "approve"}], "edited_action": "x"}
    assert ok(office.reviewer.decide(thread.pending()[0], value=value))["status"] == "pending"


def test_an_edited_retry_also_passes_the_breakpoint_before_it(alice, effects, tag):
    thread = alice.thread("gated")
    thread.wait({"tag": tag})
    with effects.holding(f"{tag}-fails"):
        thread.wait()
    ok(thread.edit({"amount": 60}))
    assert kinds(thread) == ["retry"]
    assert thread.join(ok(alice.decide(thread.pending()[0]))["run_id"])["log"][-1] == "paid:60"


@pytest.mark.parametrize("decision", ["approve", "reject"])
@pytest.mark.parametrize("shape", ["beside", "later", "when_approved", "at_breakpoint"])
def test_a_hand_off_to_the_parent_waits_for_the_gates_of_its_subgraph(office, effects, tag, shape, decision):
    thread = office.request(f"hands_off_{shape}", {"tag": tag, "amount": 1})
    if shape == "when_approved":
        office.decide(thread, about="hand off?")
    assert set(effects.of(tag)) <= {"hand_off"}
    decided = office.decide(thread, decision)
    paid = [f"pay:{decided['decided_by']}"] if decision == "approve" else []
    assert (effects.of(tag), thread.get()["status"]) == (["hand_off", *paid], "idle")
    assert thread.get()["values"]["amount"] == (7 if paid else 1)


def decide(thread, decision, about=None):
    (approval,) = [one for one in thread.pending() if about in (None, one["value"])]
    thread.join(ok(thread.user.decide(approval, decision))["run_id"])


@pytest.mark.parametrize("graph", ["catches_errors", "gathers_errors"])
def test_a_node_cannot_catch_the_rejection_of_its_subgraph(alice, effects, tag, graph):
    thread = alice.thread(graph)
    thread.wait({"tag": tag})
    decide(thread, "reject")
    assert (effects.of(tag), thread.get()["status"]) == ([], "idle")


@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_decided_error_handler_does_not_run_again_for_a_sibling(alice, effects, tag, decision):
    thread = alice.thread("refunds_beside")
    thread.wait({"tag": tag})
    decide(thread, decision, "refund?")
    decide(thread, "approve", "b")
    assert (effects.of(tag), thread.get()["status"]) == (["refund"] * (decision == "approve"), "idle")


def test_one_tools_hand_off_does_not_skip_anothers_gate(alice, effects, tag):
    thread = alice.thread("transfers_beside")
    thread.wait(said(tag))
    assert effects.of(tag) == ["hand_off"]
    decide(thread, "approve", "y?")
    assert (effects.of(tag), thread.get()["status"]) == (["hand_off", "y"], "idle")


def test_subgraphs_that_a_node_gathers_each_pay_once(alice, effects, tag):
    thread = alice.thread("gathers_subgraphs")
    thread.wait({"tag": tag})
    for payments in (1, 2, 3):
        decide(thread, "approve", thread.pending()[0]["value"])
        assert effects.of(tag) == ["pay"] * payments
    assert thread.get()["status"] == "idle"


def test_a_tool_node_with_a_timeout_runs_each_call_once(alice, effects, tag):
    thread = alice.thread("timed_tools")
    thread.wait(said(tag))
    decide(thread, "approve")
    assert (effects.of(tag), thread.get()["status"]) == (["ungated", "x"], "idle")


@pytest.mark.slow
def test_gates_hold_under_langgraphs_strict_msgpack(
    new_database, threadgate_config, threadgate_environment, effects, tag
):
    variables = threadgate_environment | {"LANGGRAPH_STRICT_MSGPACK": "true"}  # read on import, so no forked gateway
    with GatewayProcess(threadgate_config, new_database(), variables) as gateway:
        office = Office(gateway)
        thread = office.request("gated_transfer", {"tag": tag})
        assert (effects.of(tag), kinds(thread)) == ([], ["breakpoint"])
        office.decide(thread)
        assert effects.of(tag) == ["pay"]
