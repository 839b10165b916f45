"""Those who run a shared assistant do not see its secrets."""

import pytest

from tests.auth.support import ANYTHING, Member, digest
from tests.helpers import (
    ADMIN,
    READ,
    ok,
    refused,
    said,
    unique,
)


def shared_by(creator, graph, **body):
    assistant_id = ok(creator.post("/assistants", json={"graph_id": graph, **body}))["assistant_id"]
    ok(creator.but(permissions=[ADMIN]).put(f"/assistants/{assistant_id}/share"), 204)
    return assistant_id


@pytest.mark.parametrize("mode", ["messages-tuple", "messages", "events", "debug", "tasks", "checkpoints"])
def test_a_shared_assistants_secrets_are_in_no_stream(office, tag, mode):
    clerk, creator, admin = office.clerk, office.person("creator", roles=["finance"]), office.admin
    secrets = {name: unique(name) for name in ("api_key", "db_dsn", "cookie", "database_url", "model")}
    shared = ok(creator.post("/assistants", json={"graph_id": "tokens", "context": secrets}))["assistant_id"]
    ok(admin.put(f"/assistants/{shared}/share"), 204)
    thread = clerk.thread(shared)
    seen = str([thread.stream(said(tag), stream_mode=mode), thread.history(), thread.runs()])
    assert [name for name, secret in secrets.items() if secret in seen] == []


def test_only_its_creator_reads_a_shared_assistants_values(office):
    creator, value = office.person("creator"), unique()
    config = {"metadata": {"label": value}, "tags": [value], "run_name": value}
    context = {"database_url": f"postgresql://app:{value}@db/app", "author": "Ibsen", "pin": 1234}
    made = ok(creator.post("/assistants", json={"graph_id": "chat", "config": config, "context": context}))
    path = f"/assistants/{made['assistant_id']}"
    ok(office.admin.put(f"{path}/share"), 204)
    for other in (office.clerk, office.admin.but(permissions=[ADMIN, READ])):
        shown = [ok(other.get(path)), *ok(other.post(f"{path}/versions", json={}))]
        shown += ok(other.post("/assistants/search", json={"name": "Untitled", "select": ["config", "context"]}))
        assert [(one["config"], one["context"]) for one in shown] == [({}, {})] * 3
    assert ok(creator.get(path))["context"] == context


def test_others_send_open_keys_and_a_model_but_nothing_else(office, tag):
    creator, user = office.person("creator"), office.person("user")
    values = {"api_key": unique(), "base_url": "https://models.example.com", "model": "small"}
    shared = shared_by(creator, "payment", context=values, metadata={"open_keys": ["account"]})
    thread, elsewhere = user.thread(shared), "https://elsewhere.example.com"
    changes = [{"base_url": elsewhere}, {"base_url": None}, {"model": elsewhere}, {"model": {"base_url": elsewhere}}]
    changes.append({"proxy": elsewhere})
    # The creator's own value is refused too, or the answer would confirm a guess.
    for change in (*changes, {"api_key": values["api_key"]}):
        for body in ({"context": change}, {"config": {"configurable": change}}):
            assert min(change) in refused(thread.send({"tag": tag}, **body), 403, "not_allowed")
    assert thread.runs() == []

    thread.wait({"tag": tag}, context={"model": "vendor:large/v2", "account": "mine"})
    for assistant in (shared, "payment"):  # the pause has the creator's values, whichever assistant is named
        for change in (changes[0], changes[-1]):
            refused(thread.resume(True, assistant_id=assistant, context=change), 403, "not_allowed")
    assert ok(thread.resume(True, context={"account": "other"}))["paid_as"]["account"] == "other"
    assert "__interrupt__" in creator.thread(shared).wait({"tag": tag}, context=changes[0])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"context": {"api_key": "secret"}}, 403),
        ({"config": {"metadata": {"api_key": "secret"}}}, 403),
        ({"context": {"api_key": "secret"}, "metadata": {"open_keys": "base_url, model"}}, 403),
        ({"context": {"api_key": "secret", "base_url": "a"}, "metadata": {"open_keys": ["base_url", "model"]}}, 200),
        ({"context": {"model": "small"}, "config": {"recursion_limit": 9}, "metadata": {"icon": "cat"}}, 200),
    ],
)
def test_keys_are_closed_once_the_creator_has_a_private_value(alice, bob, body, status):
    thread = bob.thread(shared_by(alice, "chat", **body))
    for key in ("base_url", "model"):
        assert thread.send(said("hi"), context={key: "https://elsewhere.example.com"}).status_code == status
    thread.wait(said("hi"), config={"configurable": {"thread_id": thread.id}})  # as some clients always send


def test_a_handlers_value_reaches_a_shared_assistant_and_a_header_only_if_it_is_open(guarded):
    creator, user = Member(guarded, rules=ANYTHING), Member(guarded, rules=ANYTHING)
    for open_keys, expected in ([], None), (["x-org"], digest("sent")):
        shared = shared_by(creator, "use", context={"account": "secret"}, metadata={"open_keys": open_keys})
        (used,) = user.thread(shared).wait({}, headers={"X-Org": "sent"})["used"]
        assert (used.get("x-org"), used["tier"]) == (expected, "from the handler")
        refused(user.thread(shared).send({}, context={"tier": "mine"}), 403, "not_allowed")


def test_no_metadata_replaces_the_creators(alice, bob):
    secret, mine = unique("secret"), dict.fromkeys("ab", "mine")
    thread = bob.thread(shared_by(alice, "labelled", config={"metadata": {"a": secret}}))
    for body in ({"metadata": mine}, {"config": {"metadata": mine}}):
        assert thread.wait({}, **body)["seen"] == {"a": secret, "b": "mine", "c": None, "d": None}
        events = [event.data for event in thread.stream({}, stream_mode="events", **body) if event.name == "events"]
        assert events and secret not in str([event["metadata"] for event in events])
