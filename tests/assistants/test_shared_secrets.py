"""Those who run a shared assistant do not see its secrets."""

import pytest

from tests.helpers import (
    ADMIN,
    READ,
    ok,
    refused,
    said,
    unique,
)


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


def test_others_add_values_and_pick_a_model_but_replace_nothing_else(office, tag):
    creator, user = office.person("creator"), office.person("user")
    values = {"api_key": unique(), "base_url": "https://models.example.com", "model": "small"}
    made = creator.post("/assistants", json={"graph_id": "payment", "context": values})
    shared = ok(made)["assistant_id"]
    ok(office.admin.put(f"/assistants/{shared}/share"), 204)
    thread, elsewhere = user.thread(shared), "https://elsewhere.example.com"
    changes = [{"base_url": elsewhere}, {"base_url": None}, {"model": elsewhere}, {"model": {"base_url": elsewhere}}]
    # The creator's own value is refused too, or the answer would confirm a guess.
    for change in (*changes, {"api_key": values["api_key"]}):
        for body in ({"context": change}, {"config": {"configurable": change}}):
            assert min(change) in refused(thread.send({"tag": tag}, **body), 403, "not_allowed")
    assert thread.runs() == []

    thread.wait({"tag": tag}, context={"model": "vendor:large/v2", "account": "mine"})
    for assistant in (shared, "payment"):  # the pause has the creator's values, whichever assistant is named
        refused(thread.resume(True, assistant_id=assistant, context=changes[0]), 403, "not_allowed")
    assert ok(thread.resume(True, context={"account": "other"}))["paid_as"]["account"] == "other"
    assert "__interrupt__" in creator.thread(shared).wait({"tag": tag}, context=changes[0])
