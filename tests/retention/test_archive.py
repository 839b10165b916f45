"""A thread is in the archive before it leaves the database, and comes back whole."""

import json

import pytest
import zstandard
from obstore.store import MemoryStore

from tests.helpers import READ, Thread, ok, refused, said, texts, unique
from tests.project.hoards import noise
from threadgate.cli.connecting import connected
from threadgate.db.pool import Database
from threadgate.errors import ArchiveUnavailable
from threadgate.retention.archive import Archive
from threadgate.retention.snapshot import Snapshot
from threadgate.retention.storage import Folder, ObjectStorage
from threadgate.retention.sweeper import Sweeper, SweepProgress
from threadgate.settings import Settings

# The columns in which a restored thread differs.
_OF_THE_SWEEP = "- 'arrived_at' - 'ttl_minutes' - 'ttl_strategy'"


def rows_of(site):
    tables = ["threads", "runs", "run_events", "approvals", "grants", "checkpoints", "checkpoint_blobs"]
    return {
        table: site.sql(f"SELECT (to_jsonb(t) {_OF_THE_SWEEP})::text FROM {table} AS t ORDER BY 1")
        for table in (*tables, "checkpoint_writes", "pieces", "effects")
    }


def lines(text):
    parsed = [json.loads(line) for line in text.splitlines()]
    assert parsed.pop() == {"type": "end"}
    return parsed


def test_a_thread_and_its_children_come_back_whole(site):
    parent, child = site.alice.thread("nested_chat", metadata={"odd": "tab\t \\N ünï"}), site.alice.thread("payment")
    for turn in range(4):
        parent.stream(said(f"turn {turn} \x00 \\x41 \n" + "long " * 100))
    child.wait({"tag": unique()})
    ok(site.alice.decide(child.pending()[0], comment="fine"))
    child.join(child.runs()[0]["run_id"])
    parent.share(site.bob, "read")
    site.make_child(child, parent)
    site.sql("INSERT INTO effects VALUES (%s, 'charge', 1, false, 'bytes', %s)", child.id, bytes(range(256)))
    history = parent.history()
    before = rows_of(site)
    assert all(before.values())

    assert "deleted 0 threads" in site.expire(child)
    assert "Archived and deleted 1 threads" in site.expire(parent)
    assert not any(rows_of(site).values())
    assert [file.stat().st_mode & 0o777 for file in site.objects()] == [0o600]
    refused(site.alice.get(parent.path), 404)

    assert f"Restored {parent.id}." in site.command("restore", parent.id.upper())
    assert rows_of(site) == before
    assert parent.by(site.bob).history() == history
    assert "Expanded 1 threads" in site.command("compact", "--undo")
    assert len(parent.wait(said("again"))["messages"]) == 10
    assert site.objects() == site.sql("SELECT 1 FROM archives") == []


def test_a_restored_thread_gets_its_whole_time_again(site):
    thread = site.alice.thread("clarifying", ttl=60)
    thread.wait({"tag": unique()})
    site.age(thread, days=1)
    site.sweep()
    site.command("restore", "--tenant", site.tenant, "--user", site.alice.name)
    site.sweep()
    assert ok(thread.resume("savings"))["log"] == ["savings"]


def test_nothing_is_deleted_while_the_archive_cannot_be_written(site):
    thread = site.alice.thread(ttl=0)
    assert "the folder /no/such/volume does not exist" in site.sweep(status=1, archive_url="/no/such/volume")
    assert site.live(thread)
    assert "does not exist" in site.sql("SELECT failure FROM sweeps")[0]["failure"]
    site.sweep()
    assert len(site.objects()) == len(site.sql("SELECT 1 FROM archives")) == 1
    assert site.sql("SELECT failure FROM sweeps") == [{"failure": None}]
    second = site.alice.thread(ttl=0)
    assert "THREADGATE_ARCHIVE_URL is not set" in site.sweep(status=1, archive_url=None)
    assert site.live(second)


def test_an_archive_outlives_changes_of_the_schema(site):
    thread = site.alice.thread()
    thread.wait(said("old"))
    site.expire(thread)
    (file,) = site.objects()
    original = file.read_bytes()
    newer = Snapshot.decode(original)
    newer.thread["colour"] = "red"
    for data, cause in [
        (original[:-9], "it is damaged"),
        (newer.encode(), "no column threads.colour"),
        (zstandard.compress(b'{"format": 3}'), "format 3"),
    ]:
        file.write_bytes(data)
        assert cause in site.command("restore", thread.id, status=1)
    older = Snapshot.decode(original)
    del older.thread["fence"], older.tables["runs"][0]["events_kept"]
    older.thread["state_version"] = "1"  # a column that has been dropped since
    file.write_bytes(older.encode())
    site.command("restore", thread.id)
    assert texts(thread.state()["values"]) == ["old", "old"]


def test_restoring_never_replaces_a_newer_thread(site):
    def for_task():
        return Thread(site.alice, ok(site.alice.put("/tasks/order/7"))["thread_id"], "chat")

    first, of_task = site.alice.thread(), for_task()
    first.wait(said("first"))
    site.expire(first, of_task)
    second, newer = site.alice.thread(thread_id=first.id), for_task()
    second.wait(said("second"))
    assert "a thread with that id is in the database" in site.command("restore", first.id, status=1)
    assert f"keeps the newer thread {newer.id}" in site.command("restore", of_task.id)
    assert for_task().id == newer.id
    site.expire(second)
    assert site.places_holding("first") == site.places_holding("second") == {"the archive"}
    site.command("restore", first.id)
    assert texts(first.get()["values"])[0] == "second"
    assert "has no thread" in site.command("restore", unique(), status=1)


def test_an_object_is_restored_without_its_row(site):
    thread = site.alice.thread()
    thread.wait(said("found"))
    site.expire(thread)
    site.sql("DELETE FROM archives")
    site.command("restore", "--object", str(site.objects()[0].relative_to(site.archive)))
    assert texts(thread.get()["values"])[0] == "found"


@pytest.mark.parametrize("kind", ["folder", "object storage"])
async def test_both_kinds_of_storage_behave_alike(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("obstore.store.from_url", lambda *_, **__: MemoryStore())
    storage = Folder(tmp_path) if kind == "folder" else ObjectStorage("s3://bucket")
    for name in ("a/b/one", "a/c/two", "ab/c/three"):
        await storage.put(name, name.encode())
    await storage.remove(["a/c/two", "a/c/never"])
    assert [name async for names in storage.names_under("a") for name in names] == ["a/b/one"]
    assert await storage.get("a/b/one") == b"a/b/one"
    with pytest.raises(FileNotFoundError):
        await storage.get("a/c/two")


def test_export_of_a_thread_and_of_a_user(site, project):
    alice, tag = site.alice, unique()
    archived, paid = alice.thread(), alice.thread("payment")
    archived.wait(said("long ago"))
    site.expire(archived)
    for _ in range(7):  # more than a page of checkpoints
        paid.wait({"tag": tag}, config={"configurable": {"api_key": "hunter2hunter2"}})
    ok(paid.resume(True))
    ok(alice.post("/assistants", json={"graph_id": "chat", "name": "mine", "context": {"author": "Ibsen"}}))
    ok(alice.post("/runs/crons", json={"assistant_id": "chat", "schedule": "0 0 1 1 *", "input": said("yearly")}))
    for _ in range(3):
        paid.wait({"tag": tag})
    theirs = site.bob.thread("memory")
    theirs.wait({"tag": "of-bob"})
    theirs.share(alice, "read")

    of_thread = lines(alice.but(permissions=[READ]).get(f"{paid.path}/export").text)
    states = [line for line in of_thread if line["type"] == "state"]
    assert states == [{"type": "state", "thread_id": paid.id, **state} for state in paid.history()]
    kinds = [line["type"] for line in of_thread]
    assert (kinds.count("thread"), kinds.count("run"), kinds.count("approval"), len(states) > 20) == (1, 11, 10, True)

    text = alice.get("/export").text
    assert "hunter2" not in text and "of-bob" not in text
    assert lines(text)[: len(of_thread)] == of_thread
    old, memory, assistant, cron = lines(text)[len(of_thread) :]
    assert (old["thread_id"], texts(old["values"])[0]) == (archived.id, "long ago")
    assert (memory["namespace"], memory["key"], assistant["name"]) == (["payments"], tag, "mine")
    assert assistant["context"] == {"author": "Ibsen"}
    assert cron["payload"]["input"] == said("yearly")

    project("payment")
    assert lines(site.command("export", paid.id)) == of_thread
    assert site.command("export", "--tenant", site.tenant, "--user", alice.name) == text


@pytest.mark.parametrize("meanwhile", ["used", "erased", "child erased", "revoked", "shared", "stored wrongly"])
async def test_what_happens_during_the_writing_leaves_no_object(site, tag, monkeypatch, meanwhile):
    thread, child = site.alice.thread(), site.alice.thread()
    child.wait(said(tag))
    site.make_child(child, thread)
    ok(site.alice.put(f"{thread.path}/grants/bob", json={"permissions": ["read"]}))
    ok(site.alice.patch(thread.path, json={"ttl": 0}))
    put = Folder.put

    async def slow_put(folder, name, data):
        if meanwhile == "used":
            thread.wait(said("still here"))
        elif meanwhile == "revoked":
            ok(site.alice.delete(f"{thread.path}/grants/bob"), 204)
        elif meanwhile == "shared":
            ok(site.alice.put(f"{thread.path}/grants/bob", json={"permissions": ["run"]}))
        elif "erased" in meanwhile:
            ok(site.alice.delete((thread if meanwhile == "erased" else child).path), 204)
        await put(folder, name, data[:-1] if meanwhile == "stored wrongly" else data)

    monkeypatch.setattr(Folder, "put", slow_put)
    settings = Settings(database_url=site.url, sweep_grace_seconds=0, _env_file=None)
    async with connected(Database(settings)) as db:
        archive = Archive(db, str(site.archive))
        sweep = Sweeper(db, settings, None, archive).sweep_now(SweepProgress())
        if meanwhile == "stored wrongly":
            with pytest.raises(ArchiveUnavailable):
                await sweep
            await archive.remove_leftovers_once()
        else:
            assert (await sweep).deleted == 0
    assert site.objects() == site.sql("SELECT 1 FROM archives") == []
    assert bool(site.live(thread)) == (meanwhile != "erased")


def test_a_thread_that_cannot_be_deleted_keeps_no_other(site):
    threads = sorted((site.alice.thread(ttl={"ttl": 0}) for _ in range(5)), key=lambda thread: thread.id)
    site.sql("CREATE TABLE invoices (about text REFERENCES threads)")
    try:
        site.sql("INSERT INTO invoices VALUES (%s)", threads[0].id)
        site.command("sweep", status=1)
        assert site.sql("SELECT thread_id FROM threads") == [{"thread_id": threads[0].id}]
        assert site.sql("SELECT failure FROM sweeps") == [{"failure": "ForeignKeyViolation"}]
    finally:
        site.sql("DROP TABLE invoices")


def test_an_export_has_the_large_values_of_an_archived_thread(site):
    thread = site.alice.thread("revisions")
    values = thread.wait({"text": noise(0, 200_000), "steps": 1, "edits": False})
    site.expire(thread)
    exported = lines(site.alice.get("/export").text)
    assert [line["values"] for line in exported if line["type"] == "archived_thread"] == [values]
