"""Each call to a child runs once, and has a result of its own."""

from tests.children.support import children_of, is_parked
from tests.helpers import eventually, unique


def test_two_calls_to_one_child_do_not_share_a_result(alice, effects, tag):
    parent, paying = alice.thread("boss"), unique()
    calls = [["payment", "w", {"tag": paying, "amount": amount}] for amount in (1, 2)]
    run_id = parent.start({"tag": tag, "calls": [calls]})

    def approve_until_done():
        if is_parked(parent) and children_of(parent)["w"].get()["status"] != "busy":
            for approval in alice.inbox(status="pending"):
                alice.decide(approval)
        return parent.get()["status"] != "busy"

    eventually(approve_until_done)
    assert [one["log"][-1] for one in parent.join(run_id)["result"]] == ["paid:1", "paid:2"]


def test_deleting_a_child_does_not_start_it_again(alice, effects, tag):
    parent, working = alice.thread("boss"), unique()
    run_id = parent.start({"tag": tag, "calls": [[["charge_then_ask", "w", {"tag": working, "key": "INV-1"}]]]})
    eventually(lambda: is_parked(parent))
    alice.delete(children_of(parent)["w"].path)
    eventually(lambda: alice.inbox(status="pending") or parent.get()["status"] != "busy")
    charges = effects.of(working).count("charge")
    alice.post(f"{parent.path}/runs/{run_id}/cancel")
    assert charges == 1
