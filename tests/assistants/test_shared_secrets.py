"""Those who run a shared assistant do not see its secrets."""

import pytest

from tests.helpers import (
    ADMIN,
    READ,
    ok,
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
