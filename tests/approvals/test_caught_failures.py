"""An approved task that has failed is not tried again just because its node pauses."""

import pytest

from tests.approvals.support import kinds
from tests.helpers import ok


@pytest.mark.parametrize("shape", ["task", "subgraph", "sibling", "timeout", "in_thread"])
def test_the_node_gets_the_same_error_again(alice, effects, tag, shape):
    thread = alice.thread(f"catches_{shape}")
    thread.wait({"tag": tag})
    for answer in (True, "give up"):
        ok(thread.resume(answer))
    assert ok(thread.resume("yes"))["seen"] == ["give up", "yes", "declined with 51", 51]
    assert effects.of(tag) == ["charge"]


def test_only_a_retry_tries_it_again(alice, effects, tag):
    thread = alice.thread("catches_too_much")
    thread.wait({"tag": tag})
    thread.resume(True)
    thread.resume("give up")
    assert (effects.of(tag), kinds(thread)) == (["charge"], ["retry"])
    thread.join(ok(alice.decide(thread.pending()[0]))["run_id"])
    assert effects.of(tag) == ["charge", "charge"]
