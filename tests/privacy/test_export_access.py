"""An export that its client has stopped reading ends when the access behind it does."""

import json

import pytest

from tests.helpers import eventually, ok, said


@pytest.mark.parametrize("ending", ["revocation", "block", "block during a user's export", "deletion"])
@pytest.mark.slow
def test_a_stalled_export_ends_with_its_access(site, tag, ending):
    alice, bob = site.alice, site.bob
    thread = alice.thread()
    thread.wait(said("x" * 2_000_000))
    for _ in range(10):  # far more than the sockets hold
        thread.wait(said("more"))
    thread.share(bob, "read")
    reader = bob if ending in ("revocation", "block") else alice
    path = "/export" if "user" in ending else f"{thread.path}/export"
    with reader.http.stream("GET", path, headers={"accept-encoding": "identity"}) as response:
        if ending == "revocation":
            ok(alice.delete(f"{thread.path}/grants/{bob.name}"), 204)
            thread.wait(said(tag))
        elif ending == "deletion":
            ok(alice.delete(thread.path), 204)
            bob.thread(thread_id=thread.id).wait(said(tag))
        else:
            assert site.admin.put(f"/admin/blocks/users/{reader.name}").is_success
            eventually(lambda: reader.get(thread.path + "/runs").status_code == 403)
        text = response.read().decode()
    lines = [json.loads(line) for line in text.splitlines()]
    assert {line["type"] for line in lines[:-1]} <= {"thread", "state"}
    assert lines[-1]["type"] == "error"
    assert lines[-1]["code"] == ("blocked" if "block" in ending else "thread_not_found")
    assert tag not in text
