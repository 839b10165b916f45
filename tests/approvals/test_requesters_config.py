"""The config that a pause stores stays with the user who sent it."""

from tests.approvals.support import copy_of
from tests.helpers import ok


def test_answering_a_question_does_not_hand_over_the_requesters_config(alice, bob, tag):
    thread = alice.thread("clarifying")
    thread.wait({"tag": tag}, context={"account": "hers"})
    thread.share(bob, "resume")
    thread.join(ok(bob.decide(thread.pending(kind="question")[0], value="savings"))["run_id"])
    copy = copy_of(thread.by(bob))
    ok(alice.delete(thread.path), 204)
    ok(copy.resume(True))
    assert ok(copy.resume("again"))["paid_as"] == {"user_id": bob.name, "approved_by": bob.name, "account": None}
