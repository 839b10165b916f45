"""What a release stored opens whole, and goes on, in this version."""

import gzip
import json
import shutil

import pytest

from tests import commands
from tests.approvals.support import copy_of
from tests.helpers import User, ok, refused, said, sql, texts
from tests.lifecycle import settings_of
from tests.released.support import CONFIG, FOLDER, answers, postgres_program, threads_of

RELEASES = ["0.1.0"]


def without_additions(now, then):
    """A later version may answer with more fields."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], value) for key, value in then.items() if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then, strict=True))
    return now


def without_answered_interrupts(threads):
    """0.1 listed them in the history."""
    for state in (state for _, history, _ in threads.values() for state in history[1:]):
        for listing in (state, *state["tasks"]):
            listing["interrupts"] = []


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_database_and_its_archive(release, new_database, launch, tmp_path):
    url, folder = new_database(), FOLDER / release
    dump, expected = (
        gzip.decompress((folder / f"{name}.gz").read_bytes()) for name in ("database.sql", "expected.json")
    )
    postgres_program("psql", url, "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=dump)
    assert sql(url, "SELECT 1 FROM checkpoint_blobs WHERE starts_with(type, 'delta:')")
    expected = json.loads(expected)
    without_answered_interrupts(expected["answers"]["threads"])
    gateway = launch(config=CONFIG, url=url, archive_url=shutil.copytree(folder / "archive", tmp_path / "archive"))
    threads = threads_of(gateway, expected["places"])
    assert commands.run(tmp_path, "restore", threads["archived"].id, **settings_of(gateway))[0] == 0
    assert without_additions(answers(gateway, threads), expected["answers"]) == expected["answers"]
    has_deltas = "SELECT 1 FROM checkpoint_blobs WHERE starts_with(type, 'delta:') AND thread_id = %s"
    assert sql(url, has_deltas, threads["chat"].id)
    pruned = copy_of(threads["chat"])
    earlier = next(state for state in pruned.history()[3:] if not state["next"])
    ok(pruned.edit(None, as_node="__copy__", checkpoint=earlier["checkpoint"]))  # its values are deltas
    ok(pruned.user.post("/threads/prune", json={"thread_ids": [pruned.id], "strategy": "keep_latest"}))
    assert [state["values"] for state in pruned.history()] == [earlier["values"]]
    ok(pruned.user.delete(pruned.path), 204)
    for arguments in (["compact"], ["compact", "--undo"]):
        assert commands.run(tmp_path, *arguments, **settings_of(gateway))[0] == 0
        assert not sql(url, has_deltas, threads["chat"].id)
        assert without_additions(answers(gateway, threads), expected["answers"]) == expected["answers"]

    refused(User(gateway, "blocked").post("/threads", json={}), 403)
    for name in ("chat", "archived"):
        assert len(threads[name].wait(said("again"))["messages"]) == 12
    (approval,) = threads["paused"].pending()
    assert ok(threads["paused"].resume(True))["log"] == [f"paid 7 with {approval['value']['reservation']}"]
    assert threads["team"].wait({"log": []})["log"][-1] == "the helper has 4 messages"
    sql(url, "UPDATE runs SET start_at = now() WHERE status = 'pending'")
    assert texts(threads["queued"].join(threads["queued"].runs()[0]["run_id"]))[0] == "later"
