"""`approvals_required` and `approval_rules`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.approvals.support import before, copy_of, kinds
from tests.helpers import at_once, eventually, refused, said
from threadgate.approvals.gates import retry_gate, unexplained_gate
from threadgate.approvals.quorum import (
    DECIDER_KEYS,
    QUORUM_KEYS,
    Proposal,
    most_people_required,
    needs_other_people,
    people_required,
)
from threadgate.project.invocation import User
from threadgate.project.policy import GraphPolicy

RULES = GraphPolicy(approval_rules=[{"field": "amount", "above": 1000, "approvals_required": 2}])
REQUESTER = User("alice", "acme", [], [], "alice")
# The keys of GraphPolicy that say neither who decides an approval nor how many do.
OTHER_KEYS = {
    *("retention", "questions", "roles", "tenants", "approval_expiry_seconds", "approval_webhook"),
    *("repeat_approved_work", "state_version", "migrations", "credentials"),
}
# For each of QUORUM_KEYS: a policy that sets only that key, and a proposal that then takes several people.
LARGE = Proposal(requester=REQUESTER, asked={"amount": 5000}, reviews_tools=False)
STRICT_CASES = {
    "approvals_required": (GraphPolicy(approvals_required=2), LARGE),
    "approval_rules": (RULES, LARGE),
}


def test_every_key_of_a_graphs_policy_is_classified():
    """A rule that approvals/quorum.py does not name would let a requester vote on, or steer, their own request."""
    assert sorted(GraphPolicy.model_fields) == sorted([*QUORUM_KEYS, *DECIDER_KEYS, *OTHER_KEYS])


@pytest.mark.parametrize("key", QUORUM_KEYS)
def test_a_rule_applies_at_gates_that_do_not_show_the_request(key):
    """Otherwise one person could repeat work that took two, or let it past a breakpoint."""
    assert key in STRICT_CASES, "add a case in which this rule applies"
    rules, proposal = STRICT_CASES[key]
    people = people_required(rules, proposal)
    assert rules.model_fields_set == {key} and people > 1
    position = SimpleNamespace(next_nodes=["pay"], first_task_id="task")
    values = [gate(position).interrupt.value for gate in (retry_gate, unexplained_gate)]
    for asked in (*values, {"type": "effect_in_doubt"}):
        assert people_required(rules, replace(proposal, asked=asked, reviews_tools=False)) >= people, asked


@pytest.mark.parametrize("key", QUORUM_KEYS)
def test_a_rule_applies_to_a_requester_whose_roles_are_unknown(key):
    """Adoption knows only a thread's owner, so otherwise one person could approve what that thread waits for."""
    rules, proposal = STRICT_CASES[key]
    name, tenant = proposal.requester.identity, proposal.requester.tenant_id
    adopted = replace(proposal, requester=User(name, tenant, [], [], name))
    assert people_required(rules, adopted) >= people_required(rules, proposal)


@pytest.mark.parametrize(
    ("rules", "others", "most"),
    [
        (GraphPolicy(), False, 1),
        (GraphPolicy(reviewers=["finance"]), True, 1),
        (GraphPolicy(approvals_required=1), True, 1),
        (GraphPolicy(approvals_required=3), True, 3),
        (GraphPolicy(approval_rules=[]), False, 1),
        (RULES, True, 2),
    ],
)
def test_any_rule_bars_the_requester(rules, others, most):
    assert (needs_other_people(rules), most_people_required(rules)) == (others, most)


def test_it_takes_two_different_people(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    first = office.decide(thread)
    assert (first["status"], first["approvals_required"], first["approved_by"]) == (
        "pending",
        2,
        [office.reviewer.name],
    )
    refused(office.reviewer.decide(first), 409)
    refused(thread.by(office.reviewer).resume({first["interrupt_id"]: True}), 409)
    assert effects.of(tag) == []
    second = office.decide(thread, by=office.second)
    assert (second["status"], second["approved_by"]) == ("approved", [office.reviewer.name, office.second.name])
    assert effects.of(tag) == ["pay"]
    assert office.reviewer.inbox() == office.second.inbox() == [second]


def test_votes_at_the_same_instant_pay_once(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    (approval,) = thread.pending()
    voters = [office.reviewer, office.second, office.person("third", roles=["finance"])]
    statuses = [one.status_code for one in at_once(lambda one=one: one.decide(approval) for one in voters * 2)]
    eventually(lambda: thread.get()["status"] == "idle")
    assert (statuses.count(200), effects.of(tag)) == (2, ["pay"])


def test_both_must_approve_the_same_answer(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    office.decide(thread)
    assert office.decide(thread, value={"a": 1, "b": 2}, by=office.second)["approved_by"] == [office.second.name]
    assert effects.of(tag) == []
    office.decide(thread, value={"b": 2, "a": 1})
    assert thread.state()["values"]["answer"] == {"a": 1, "b": 2}


def test_one_no_is_enough_and_a_copy_starts_with_no_votes(office, effects, tag):
    thread = office.request("two_people", {"tag": tag})
    office.decide(thread)
    assert office.decide(copy_of(thread), by=office.second)["status"] == "pending"
    rejected = office.decide(thread, "reject", by=office.second)
    assert (rejected["status"], rejected["approved_by"], effects.of(tag)) == ("rejected", [office.reviewer.name], [])


@pytest.mark.parametrize("graph", ["two_people", "by_amount"])
def test_no_other_route_does_with_one_person_what_takes_two(office, effects, tag, graph):
    thread = office.request(graph, {"tag": tag, "request": {"amount": 5000}})
    steering, (approval,) = office.steerer_of(thread), thread.pending()
    for command in ({"goto": "pay"}, {"resume": {approval["interrupt_id"]: True}, "update": {"amount": 1}}):
        refused(steering.send(command=command), 403)
    refused(steering.send(command={"goto": "pay"}, assistant_id="payment"), 403)
    refused(steering.edit({}, as_node=approval["node"]), 403)
    with effects.holding(f"{tag}-fails"):
        for person in (office.reviewer, office.second):
            office.decide(thread, by=person)
    steering.send(checkpoint=before(thread, "pay"))
    assert (kinds(thread), office.decide(thread)["status"], effects.of(tag)) == (["retry"], "pending", ["pay"])


def test_a_rule_reads_the_request_and_the_answer(office, effects, tag):
    def status(asked, **answer):
        return office.decide(office.request("by_amount", {"tag": tag, "request": asked}), **answer)["status"]

    assert [status({"amount": 1001}), status({"amount": 900}, value={"amount": 9000})] == ["pending"] * 2
    assert (status({"amount": 1000}), effects.of(tag)) == ("approved", ["pay"])


def test_a_rule_reads_a_tool_calls_arguments(office, effects, tag):
    thread = office.request("tools_by_amount", said(f"send {tag}"))
    assert (office.decide(thread)["status"], effects.of(tag)) == ("pending", [])
    office.decide(thread, by=office.second)
    assert effects.of(tag) == ["send"]


@pytest.mark.parametrize(
    ("asked", "answer", "people"),
    [
        *(({"amount": amount}, True, 1) for amount in (1000, 999.5, -1)),
        *(({"amount": amount}, True, 2) for amount in (1000.01, "900", None, True, [1])),
        *((asked, True, 2) for asked in ({}, "pay?", None, [{"amount": 1}])),
        *(({"amount": 1}, answer, 1) for answer in ("yes", {"payee": "X"}, {"amount": 2}, 3)),
        *(({"amount": 1}, answer, 2) for answer in (9000, "9,000", [9000], [{"args": {"args": {"amount": 9000}}}])),
        ({"amount": 9000}, {"amount": 1}, 2),
    ],
    ids=repr,
)
def test_what_is_missing_or_not_a_number_takes_the_stricter_rule(asked, answer, people):
    assert (
        people_required(RULES, Proposal(requester=REQUESTER, asked=asked, reviews_tools=False, answer=answer)) == people
    )


@pytest.mark.parametrize(
    ("amounts", "edit", "people"), [([1, 2], None, 1), ([1, 2000], None, 2), ([1], {"amount": 2000}, 2), ([1], {}, 2)]
)
def test_every_call_and_every_edit_counts(amounts, edit, people):
    asked = {"action_requests": [{"name": "pay", "args": {"amount": amount}} for amount in amounts]}
    decision = {"type": "approve"} if edit is None else {"type": "edit", "edited_action": {"name": "pay", "args": edit}}
    proposal = Proposal(requester=REQUESTER, asked=asked, reviews_tools=True, answer={"decisions": [decision]})
    assert people_required(RULES, proposal) == people


def test_a_yes_cannot_pass_for_a_no_to_skip_the_second_person(office, effects, tag):
    thread = office.request("per_call_by_two", said(f"send {tag}"))
    decided = office.decide(thread, value={"type": "approve", "decisions": [{"type": "reject"}]})
    assert (decided["status"], effects.of(tag)) == ("pending", [])
    decided = office.decide(thread, value={"type": "reject", "decisions": []}, by=office.second)
    assert (decided["status"], effects.of(tag)) == ("rejected", [])


def test_listing_the_tools_node_as_a_question_leaves_the_middlewares_reviews_to_reviewers(office, effects, tag):
    thread = office.request("tools_as_questions", said(f"send {tag}"))
    refused(thread.resume({"type": "approve"}), 403)
    assert effects.of(tag) == []
    office.decide(thread)
    assert len(effects.of(tag)) == 1
