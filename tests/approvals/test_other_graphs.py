"""Another graph on the thread cannot set what a reviewed graph's input does not take, or jam its gates."""

import pytest

from tests.approvals.support import copy_of
from tests.helpers import ok, refused, said, texts


@pytest.mark.parametrize("gated_first", [True, False])
def test_no_route_starts_from_a_key_that_another_graph_wrote(office, effects, tag, gated_first):
    thread, order = office.clerk.thread("waivable"), {"tag": tag, "amount": 5}
    if gated_first:
        thread.wait(order)
    thread.wait({"amount": 0}, assistant_id="waives")
    waived = thread.state()["checkpoint"]
    thread.wait(said("hello"), assistant_id="chat")
    for one in (thread, copy_of(thread)):
        assert "key waived" in one.send(order).text
    refused(thread.send(order, checkpoint=waived), 403)
    refused(thread.send(checkpoint=waived), 403)  # the fork would be the gated graph's own checkpoint
    assert effects.of(tag) == []


def test_an_edit_as_input_cannot_start_there_either(office, tag):
    thread, order = office.request("waivable", {"tag": tag, "amount": 5}), {"tag": tag, "amount": 6}
    own = thread.state()["checkpoint"]
    thread.wait({"amount": 0}, assistant_id="waives")
    waived = thread.state()["checkpoint"]
    assert "__interrupt__" in thread.wait(order, checkpoint=own)
    assert "key waived" in thread.edit(order, as_node="__start__", checkpoint=waived).text


def test_abandoning_a_turn_does_not_adopt_its_finished_nodes_result(office, tag):
    thread = office.request("waives", {"tag": tag, "amount": 5})
    refused(thread.send(command={"goto": "__end__"}, assistant_id="waivable"), 403)


def test_a_subgraph_does_not_take_the_memory_of_its_namesake(office, effects, tag):
    thread = office.request("waives_inside", {"tag": tag})
    failed = thread.wait({"tag": tag, "amount": 5}, assistant_id="waivable_inside")
    assert ("waived" in failed["__error__"]["message"], effects.of(tag)) == (True, [])


def test_messages_are_shared_and_the_graphs_own_keys_are_kept(office, effects, tag):
    thread = office.request("waivable", {"tag": tag, "amount": 5})
    office.decide(thread)
    thread.wait(said("hello"), assistant_id="chat")
    paused = thread.wait({"amount": 6})
    assert (texts(paused), paused["waived"]) == (["hello", "hello"], False)
    ok(office.reviewer.decide(*thread.pending(), "reject"))
    assert effects.of(tag) == ["5"]


def test_a_breakpoint_is_passed_once_despite_channels_that_the_graph_does_not_have(office, effects, tag):
    """Another graph leaves such channels, and so does a deploy that renames a node or drops a key."""
    thread = office.clerk.thread("gated_transfer")
    thread.wait(said("hello"), assistant_id="chat")
    thread.wait({"tag": tag})
    assert effects.of(tag) == []
    office.decide(thread)
    assert (effects.of(tag), thread.pending()) == (["pay"], [])
    thread.wait({"tag": tag})
    assert (effects.of(tag), len(thread.pending())) == (["pay"], 1)
