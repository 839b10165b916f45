"""For any sequence of calls by any mix of callers, `pay` runs no more often than entitled people approved it."""

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.helpers import APPROVE, CLERK, READ, User, eventually, unique

WHO = st.sampled_from(["owner", "owner", "grantee", "reviewer", "reviewer", "stranger"])
UNENTITLED = st.sampled_from(["owner", "owner", "grantee", "reviewer"])
INDEX = st.integers(0, 7)


@pytest.mark.parametrize("graph", ["transfer", "gated_transfer", "nested", "parallel", "clarifying"])
@pytest.mark.slow
def test_payments_never_outnumber_approvals(gateway, effects, graph, request):
    has_reviewers, paid_somewhere = graph.endswith("transfer"), []

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            # Where policy names reviewers, the owner and the grantee hold every permission and still may not decide.
            powers = {} if has_reviewers else {"permissions": CLERK}
            self.people = {
                "owner": User(gateway, roles=["finance"], **powers),
                "grantee": User(gateway, **powers),
                "reviewer": User(gateway, roles=["finance"], permissions=[READ, APPROVE]),
                "stranger": User(gateway, tenant="globex", roles=["finance"]),
            }
            self.tag, self.thread, self.approvals = unique(), self.people["owner"].thread(graph), 0
            self.thread.share(self.people["grantee"], "run", "resume", "approve")
            if not has_reviewers:
                self.thread.share(self.people["reviewer"], "approve")
            self.thread.wait({"tag": self.tag})

        def as_(self, who):
            return self.thread.by(self.people[who])

        def pick(self, entries, index):
            return entries[index % len(entries)]

        def record(self, index):
            inbox = self.people["owner"].inbox
            records = inbox(thread_id=self.thread.id) or inbox(thread_id=self.thread.id, kind="question")
            return self.pick(records, index)

        def settle(self):
            eventually(lambda: self.thread.get()["status"] != "busy")

        @rule(who=WHO, index=st.none() | INDEX, strategy=st.sampled_from(["enqueue", "rollback"]))
        def new_input(self, who, index, strategy):
            checkpoint = None if index is None else self.pick(self.thread.history(), index)["checkpoint"]
            self.as_(who).send({"tag": self.tag}, checkpoint=checkpoint, multitask_strategy=strategy)

        @rule(who=UNENTITLED, index=st.none() | INDEX, durability=st.sampled_from(["sync", "exit"]))
        def go_on(self, who, index, durability):
            if who != "reviewer" or has_reviewers:
                checkpoint = None if index is None else self.pick(self.thread.history(), index)["checkpoint"]
                self.as_(who).send(checkpoint=checkpoint, durability=durability)

        @rule(who=UNENTITLED, other_graph=st.sampled_from([None, "payment", "gated"]), edit=st.booleans())
        def steer(self, who, other_graph, edit):
            if who != "reviewer" or has_reviewers:
                if edit:
                    self.as_(who).edit({"answer": True}, as_node=self.pick(self.thread.state()["next"] or ["pay"], 0))
                else:
                    self.as_(who).send(assistant_id=other_graph or graph, command={"goto": "pay"})

        @rule(who=WHO, index=st.none() | INDEX)
        def resume(self, who, index):
            answer = True if index is None else {self.record(index)["interrupt_id"]: True}
            accepted = self.as_(who).resume(answer).status_code == 200
            self.approvals += accepted and who == "reviewer"

        @rule(who=WHO, index=st.sampled_from([0, 0, 0, 1, 2]), decision=st.sampled_from(["approve"] * 3 + ["reject"]))
        def decide(self, who, index, decision):
            accepted = self.people[who].decide(self.record(index), decision).status_code == 200
            self.approvals += accepted and who == "reviewer" and decision == "approve"
            self.settle()

        @rule(how=st.sampled_from(["interrupt", "rollback", "error", "finish"]))
        def approve_and_disturb(self, how):
            pending, paid = self.thread.pending(), len(effects.of(self.tag))
            if not pending:
                return
            with effects.holding({"error": f"{self.tag}-fails", "finish": "nothing"}.get(how, self.tag)):
                response = self.people["reviewer"].decide(pending[0])
                self.approvals += response.status_code == 200
                eventually(lambda: len(effects.of(self.tag)) > paid or self.thread.get()["status"] != "busy")
                if how in ("interrupt", "rollback"):
                    self.people["owner"].post(
                        "/runs/cancel", json={"status": "all", "thread_id": self.thread.id}, params={"action": how}
                    )
                self.settle()

        @invariant()
        def paid_no_more_than_approved(self):
            assert len(effects.of(self.tag)) <= self.approvals

        def teardown(self):
            paid_somewhere.extend(effects.of(self.tag))

    limits = settings(
        phases=[Phase.generate],
        max_examples=10,
        stateful_step_count=20,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(seed(2027)(Machine), settings=limits)
    assert paid_somewhere
