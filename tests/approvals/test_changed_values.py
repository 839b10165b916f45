"""An answer counts only for the value that was shown."""

import pytest

from tests.approvals.support import copy_of
from tests.helpers import eventually, ok, refused


def set_draft(user, amount):
    ok(user.put("/store/items", json={"namespace": ["drafts"], "key": "next", "value": {"amount": amount}}), 204)


def pending(user):
    return eventually(lambda: user.inbox(status="pending"))


@pytest.mark.parametrize("graph", ["draft", "draft_in_task", "draft_in_subgraph", "draft_in_tools", "draft_in_edge"])
def test_a_changed_value_is_asked_again(office, effects, tag, graph):
    set_draft(office.clerk, 5)
    thread = office.request(graph, {"tag": tag})
    for shown, changed in ((5, 50000), (50000, 5)):
        set_draft(office.clerk, changed)
        decided = office.decide(thread, about={"pay": shown})
        assert ([one["value"] for one in thread.pending()], effects.of(tag)) == ([{"pay": changed}], [])
        refused(thread.by(office.second).resume({decided["interrupt_id"]: True}), 409)
    office.decide(thread)
    assert effects.of(tag) == ["5"]
    assert [one["status"] for one in office.clerk.inbox()] == ["approved", "superseded", "superseded"]


def test_the_log_names_the_node_and_a_copy_is_held_to_the_value_too(office, effects, tag, gateway):
    set_draft(office.clerk, 5)
    thread = copy_of(office.request("draft", {"tag": tag}))
    set_draft(office.clerk, 50000)
    office.decide(thread)
    assert effects.of(tag) == []
    (line,) = eventually(lambda: gateway.logs(event="approval_value_changed", thread_id=thread.id))
    assert line["node"] == "pay_draft"


def test_an_earlier_answer_of_the_node_is_held_to_its_value(office, effects, tag):
    set_draft(office.clerk, 5)
    thread = office.request("draft_asked_twice", {"tag": tag})
    office.decide(thread, value="a")
    set_draft(office.clerk, 50000)
    for about, answer in (("sure?", "b"), ({"pay": 50000}, "c"), ("sure?", "d")):
        assert effects.of(tag) == []
        office.decide(thread, about=about, value=answer)
    assert effects.of(tag) == ["50000/c/d"]
    assert [one["status"] for one in office.clerk.inbox()] == ["approved", "approved", "superseded", "approved"]


def test_a_pending_approval_is_replaced_when_its_node_asks_about_another_value(office, effects, tag):
    set_draft(office.clerk, 5)
    thread = office.request("draft_beside", {"tag": tag})
    set_draft(office.clerk, 6)
    office.decide(thread, about="other?")
    assert [one["value"] for one in thread.pending()] == [{"pay": 6}]
    office.decide(thread)
    assert effects.of(tag) == ["6"]


def test_a_child_is_held_to_its_parents_policy(office, effects, tag):
    set_draft(office.clerk, 5)
    thread = office.clerk.thread("draft_in_child")
    run_id, helper = thread.start({"tag": tag}), office.steerer_of(thread).user
    (approval,) = pending(helper)
    set_draft(office.clerk, 50000)
    ok(helper.decide(approval))
    (approval,) = pending(helper)
    assert (approval["value"], effects.of(tag)) == ({"pay": 50000}, [])
    ok(helper.decide(approval))
    thread.join(run_id)
    assert effects.of(tag) == ["50000"]


def test_a_childs_approval_does_not_pass_for_another_input(office, effects, tag):
    set_draft(office.clerk, 5)
    thread = office.clerk.thread("draft_for_child")
    run_id = thread.start({"tag": tag})
    (approval,) = pending(office.reviewer)
    set_draft(office.clerk, 50000)
    ok(office.reviewer.decide(approval))
    assert "input_changed" in thread.join(run_id)["__error__"]["message"]
    assert effects.of(tag) == []
    set_draft(office.clerk, 5)
    thread.wait()
    assert (effects.of(tag), effects.of(f"{tag}-child")) == (["5"], ["pay"])


def test_where_people_decide_for_themselves_a_value_may_change(office, effects, tag):
    owner = office.person("owner")
    set_draft(owner, 5)
    thread = owner.thread("unreviewed_draft")
    thread.wait({"tag": tag})
    set_draft(owner, 6)
    ok(thread.resume(True))
    assert effects.of(tag) == ["6"]


@pytest.mark.parametrize("graph", ["restated", "restated_for_child"])
@pytest.mark.parametrize("part", ["set", "message"])
def test_a_sets_order_and_a_new_messages_id_are_no_change(office, effects, tag, graph, part):
    set_draft(office.clerk, 5)
    thread = office.clerk.thread(graph)
    run_id = thread.start({"tag": tag, "part": part})
    (approval,) = pending(office.reviewer)
    decided = ok(office.reviewer.decide(approval))
    thread.join(decided["run_id"] if graph == "restated" else run_id)
    assert effects.of(tag) == ["5"]


@pytest.mark.parametrize("part", ["set", "message"])
def test_a_sets_items_and_a_messages_text_are_compared(office, effects, tag, part):
    set_draft(office.clerk, 5)
    thread = office.request("restated", {"tag": tag, "part": part})
    set_draft(office.clerk, 6)
    office.decide(thread)
    assert (len(thread.pending()), effects.of(tag)) == (1, [])


@pytest.mark.parametrize("graph", ["waivable", "waivable_by_edge"])
def test_input_cannot_waive_an_approval_with_a_key_outside_the_input_schema(office, tag, graph):
    thread = office.request(graph, {"tag": tag, "amount": 5, "waived": True})
    assert [one["value"] for one in thread.pending()] == [{"pay": 5}]


@pytest.mark.parametrize("as_node", ["__start__", "__input__", None])
def test_an_edit_that_acts_as_input_cannot_waive_an_approval_either(office, tag, as_node):
    thread = office.request("waivable_by_edge", {"tag": tag, "amount": 5})
    turn_start = thread.history()[-1]["checkpoint"]
    ok(thread.edit({"tag": tag, "amount": 6, "waived": True}, as_node=as_node, checkpoint=turn_start))
    ok(office.clerk.post(f"{thread.path}/runs/wait", json={"assistant_id": "waivable_by_edge"}))
    assert [one["value"] for one in thread.pending()] == [{"pay": 6}]
