"""Those who run a shared assistant do not see its secrets."""

import pytest

from tests.helpers import (
    ok,
    said,
    unique,
)


@pytest.mark.parametrize("mode", ["messages-tuple", "messages", "events", "debug", "tasks", "checkpoints"])
def test_a_shared_assistants_secrets_are_in_no_stream(office, tag, mode):
    clerk, creator, admin = office.clerk, office.person("creator", roles=["finance"]), office.admin
    secrets = {name: unique(name) for name in ("api_key", "db_dsn", "cookie", "credential", "passwd")}
    shared = ok(creator.post("/assistants", json={"graph_id": "tokens", "context": secrets}))["assistant_id"]
    ok(admin.put(f"/assistants/{shared}/share"), 204)
    thread = clerk.thread(shared)
    seen = str([thread.stream(said(tag), stream_mode=mode), thread.history(), thread.runs()])
    assert [name for name, secret in secrets.items() if secret in seen] == []
