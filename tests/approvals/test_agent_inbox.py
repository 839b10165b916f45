"""The requests that Agent Inbox makes, as a reviewer's."""

import pytest

from tests.helpers import APPROVE, READ, User, ok, refused, said, texts

ACCEPT, IGNORE = [{"type": "accept", "args": None}], [{"type": "ignore", "args": None}]


def to(name, kind="accept"):
    return [{"type": kind, "args": {"action": "send", "args": {"to": name}}}]


def listed(user, graph="mail", **more):
    body = {"metadata": {"graph_id": graph}, "status": "interrupted"} | more
    threads = ok(user.post("/threads/search", json=body | {"limit": 10, "offset": 0}))
    assert ok(user.post("/threads/count", json=body)) == len(threads)
    return threads


def test_a_reviewer_finds_a_thread_only_while_it_waits_for_them(office, tag):
    thread = office.request("mail", {"tag": tag, "to": "ann"})
    office.request("own_mail", {"tag": tag, "to": "ann"})
    (found,) = listed(office.reviewer)
    assert found == thread.by(office.reviewer).get()
    assert listed(office.reviewer, status=None) == [found]
    assert listed(office.reviewer, "own_mail") == []
    elsewhere = User(office.gateway, office.reviewer.name, "elsewhere", roles=["finance"])
    assert listed(elsewhere) == listed(office.person("eve", permissions=[READ, APPROVE])) == []
    assert len(listed(office.clerk.but(roles=["finance"]))) == 1
    deleter = office.reviewer.but(permissions=[READ, APPROVE, "thread:delete"])
    refused(deleter.delete(thread.path), 403)
    office.decide(thread)
    assert listed(office.reviewer, status=None) == []


@pytest.mark.parametrize(
    ("answer", "status", "sent"),
    [
        (ACCEPT, "approved", ["ann"]),
        (to("ann"), "approved", ["ann"]),
        (to("bo", "edit"), "approved", ["bo"]),
        ([{"type": "response", "args": "Shorter"}], "approved", []),
        (IGNORE, "rejected", []),
    ],
)
def test_each_answer(office, effects, tag, answer, status, sent):
    thread = office.request("mail", {"tag": tag, "to": "ann"})
    refused(thread.resume(answer), 403)
    events = thread.by(office.reviewer).stream(command={"resume": answer}, stream_mode="events")
    assert "error" not in [event.name for event in events]
    assert ([one["status"] for one in office.reviewer.inbox()], effects.of(tag)) == ([status], sent)


def test_an_answer_is_not_applied_to_a_request_that_replaced_the_one_shown(office, effects, tag):
    thread = office.request("mail", {"tag": tag, "to": "ann"})
    thread.wait({"to": "everyone"})
    seen = thread.by(office.reviewer)
    for answer in (ACCEPT, to("ann"), to("bo", "edit")):
        refused(seen.resume(answer), 409, "decision_unclear")
    ok(seen.resume(to("everyone")))
    thread.wait({"to": "cy"})
    refused(seen.resume(to("everyone")), 409, "decision_unclear")
    ok(seen.resume(ACCEPT))
    assert effects.of(tag) == ["everyone", "cy"]


def test_deleting_the_thread_does_not_hide_a_replacement(office, effects, tag):
    thread = office.request("mail", {"tag": tag, "to": "ann"})
    assert office.clerk.delete(thread.path).is_success
    thread.wait({"tag": tag, "to": "everyone"}, if_not_exists="create")
    refused(thread.by(office.reviewer).resume(ACCEPT), 409, "decision_unclear")
    ok(thread.by(office.reviewer).resume(IGNORE))
    assert effects.of(tag) == []


def test_a_plain_approval_has_the_shape_that_was_asked_for(office, effects, tag):
    thread = office.request("mail", {"tag": tag, "to": "ann"})
    assert office.decide(thread)["decision_value"] == ACCEPT
    assert (thread.state()["values"]["outcome"], effects.of(tag)) == ("accept", ["ann"])
    thread.wait({"may_accept": False})
    refused(office.reviewer.decide(*thread.pending()), 422)
    assert office.decide(thread, "reject")["status"] == "rejected"


@pytest.mark.parametrize("how", [{"decision": "reject"}, {"value": IGNORE}, {"value": False}], ids=str)
def test_a_request_dressed_as_agent_inboxs_cannot_get_past_a_no(office, effects, tag, how):
    request = [{"action_request": {"action": "pay", "args": {}}, "config": {"allow_ignore": True}}]
    thread = office.request("asks_as_told", {"tag": tag, "request": request})
    assert (office.decide(thread, **how)["status"], effects.of(tag)) == ("rejected", [])


@pytest.mark.parametrize("graph", ["reviewed_agent", "per_call_agent"])
def test_the_middleware_gets_the_answer_in_its_own_words(alice, effects, tag, graph):
    thread = alice.thread(graph)
    edit = [{"type": "edit", "args": {"action": "send", "args": {"tag": f"{tag}-edited"}}}]
    for answer in ([{"type": "response", "args": "Not now"}], IGNORE, edit, ACCEPT):
        thread.wait(said(f"send {tag}"))
        result = ok(thread.resume(answer))
    assert "Not now" in " ".join(texts(result))
    assert (len(effects.of(tag)), len(effects.of(f"{tag}-edited"))) == (1, 1)
    assert [one["status"] for one in alice.inbox()] == ["approved", "approved", "rejected", "rejected"]


@pytest.mark.parametrize("graph", ["reviewed_agent", "per_call_agent", "noting_agent"])
def test_an_accept_of_one_tool_call_does_not_approve_the_next(office, alice, effects, tag, graph):
    asker, decider = (office.clerk, office.reviewer) if graph == "noting_agent" else (alice, alice)
    thread, first, second = asker.thread(graph), f"{tag}-first", f"{tag}-second"
    accept = {one: [{"type": "accept", "args": {"action": "send", "args": {"tag": one}}}] for one in (first, second)}
    thread.wait(said(f"send {first}"))
    ok(thread.by(decider).resume(accept[first]))
    thread.wait(said(f"send {second}"))
    refused(thread.by(decider).resume(accept[first]), 409, "decision_unclear")
    assert effects.of(second) == []
    ok(thread.by(decider).resume(accept[second]))
    assert (len(effects.of(first)), len(effects.of(second))) == (1, 1)


def test_an_accept_may_repeat_an_argument_as_the_text_of_its_form(office, effects, tag):
    thread = office.request("mail", {"tag": tag, "to": 7}).by(office.reviewer)
    refused(thread.resume(to("8")), 409, "decision_unclear")
    ok(thread.resume(to("7")))
    assert effects.of(tag) == ["7"]


@pytest.mark.parametrize(
    ("first", "second", "sent"),
    [(to("ann"), ..., ["ann"]), (..., to("ann"), ["ann"]), (to("bo", "edit"), ..., []), (..., to("bo"), [])],
)
def test_an_accept_and_a_plain_approval_are_the_same_vote(office, effects, tag, first, second, sent):
    thread = office.request("mail_by_two", {"tag": tag, "to": "ann"})
    office.decide(thread, value=first)
    office.decide(thread, value=second, by=office.second)
    assert effects.of(tag) == sent
