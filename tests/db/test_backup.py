"""Follows docs/backup.md, command for command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ok, unique


def follow_the_manual(block, site, **variables):
    manual = (Path(__file__).parents[2] / "docs/backup.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[block]
    # pg_dump must be no older than the server, so the server's own is put first.
    (server,) = site.sql("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    path = os.pathsep.join([server["setting"], str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = site.gateway.environment | {"PATH": path} | variables
    subprocess.run(["sh", "-ec", script], env=environment, cwd=site.folder, check=True, timeout=120, umask=0o022)


@pytest.mark.slow
def test_a_backup_that_was_taken_under_way_is_restored(site, launch, new_database, project, effects, tag):
    config = project("payment", "steps")
    alice, payment = site.alice, unique()
    done, archived, paused, running = (alice.thread(graph) for graph in ("steps", "steps", "payment", "steps"))
    for thread in (done, archived):
        thread.wait({"tag": unique()})
    histories = [done.history(), archived.history()]
    site.expire(archived)
    paused.wait({"tag": payment})
    ok(alice.put("/store/items", json={"namespace": ["notes"], "key": "k", "value": {"a": 1}}), 204)
    with effects.holding(tag):
        run_id = running.start({"tag": tag})
        effects.reach(tag, "second")
        follow_the_manual(0, site)
        running.cancel(run_id)
    backup = site.folder / "backup"
    assert [path for path in (backup, *backup.rglob("*")) if path.stat().st_mode & 0o077] == []

    restored = {"database_url": new_database(), "archive_url": str(site.folder / "new-archive")}
    follow_the_manual(1, site, **{f"THREADGATE_{name.upper()}": value for name, value in restored.items()})
    site.command("restore", archived.id, **restored)
    alice = alice.but(launch(config=config, url=restored["database_url"], lease_seconds=1))
    assert [done.by(alice).history(), archived.by(alice).history()] == histories
    assert ok(alice.get("/store/items", params={"namespace": "notes", "key": "k"}))["value"] == {"a": 1}
    assert ok(paused.by(alice).resume(True))["log"] == ["paid:100"]
    assert len(running.by(alice).join(run_id)["log"]) == 3
    assert effects.of(tag) == ["first", "second", "second", "third"]
