"""The declarations in db/thread_tables.py match the schema, and a new table needs nothing else."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import threadgate
from tests.approvals.support import copy_of
from tests.helpers import ADMIN, DELETE, READ, RUN, User, eventually, ok, sql, tables_holding, unique
from threadgate.db.migrate import migration_files
from threadgate.db.thread_tables import THREAD_TABLES
from threadgate.testing import GatewayProcess

# They name a thread in order to outlive it.
RECORDS = {"archives", "audit"}
ERASED_BY_TRIGGER = {"checkpoints", "checkpoint_blobs", "checkpoint_writes", "webhook_deliveries"}
MIGRATION = """
CREATE TABLE notes (
    thread_id text NOT NULL REFERENCES threads ON DELETE CASCADE,
    number    integer NOT NULL,
    tenant_id text NOT NULL,
    user_id   text NOT NULL,
    target    text NOT NULL,  -- also the name of a variable in copy_thread
    body      bytea NOT NULL,
    PRIMARY KEY (thread_id, number)
);
"""
DECLARATION = """
from threadgate.db.table_rules import Export

THREAD_TABLES += (
    ThreadTable(
        name="notes",
        copy=Copy("number tenant_id user_id target body"),
        size=("body",),
        export=Export("note", "number user_id target body", order_by="number"),
        archive=True,
        user_erasure=UserErasure(),
    ),
)
"""


def columns_by_table(url):
    query = (
        "SELECT table_name::text, array_agg(column_name::text) AS names FROM information_schema.columns"
        " WHERE table_schema = current_schema() GROUP BY 1"
    )
    return {row["table_name"]: set(row["names"]) for row in sql(url, query)}


def undeclared(url):
    of_threads = {name for name, columns in columns_by_table(url).items() if columns & {"thread_id", "run_id"}}
    declared = {table.name for table in THREAD_TABLES}
    # A table may also reach its thread under another column's name, or through another of the thread's tables.
    query = "SELECT conrelid::regclass::text AS name FROM pg_constraint WHERE confrelid::regclass::text = ANY (%s)"
    of_threads |= {row["name"] for row in sql(url, query, list(declared))}
    return of_threads - RECORDS - declared


def test_every_table_of_a_thread_is_declared(gateway):
    assert undeclared(gateway.database_url) == set(), "declare them in db/thread_tables.py"


def test_every_declared_table_is_erased_with_its_thread(gateway):
    query = "SELECT conrelid::regclass::text AS name FROM pg_constraint WHERE confrelid = %s::regclass"
    for table in THREAD_TABLES:
        parent = "runs" if table.belongs_to_run else "threads"
        cascading = {row["name"] for row in sql(gateway.database_url, f"{query} AND confdeltype = 'c'", parent)}
        assert table.name in cascading | ERASED_BY_TRIGGER, f"it needs REFERENCES {parent} ON DELETE CASCADE"


def test_a_declared_table_has_no_foreign_key_but_the_one_to_its_thread(gateway):
    """Any other could dangle in an archive, as after a guest's erasure, and then the thread could not be restored."""
    query = "SELECT pg_get_constraintdef(oid) AS sql FROM pg_constraint WHERE contype = 'f' AND conrelid = %s::regclass"
    for table in THREAD_TABLES:
        column = "parent_id" if table.name == "threads" else "thread_id"
        own = "(run_id) REFERENCES runs(" if table.belongs_to_run else f"({column}) REFERENCES threads("
        others = [row["sql"] for row in sql(gateway.database_url, query, table.name) if own not in row["sql"]]
        assert others == [], f"make it a plain column of {table.name}, or see `belongs_to_run` in db/table_rules.py"


def test_declarations_name_real_columns(gateway):
    columns = columns_by_table(gateway.database_url)
    for table in THREAD_TABLES:
        named = set(table.size or ())
        if table.copy:
            named |= {"thread_id", *table.copy.unchanged.split(), *table.copy.changed}
        if table.export and not isinstance(table.export, str):
            named |= {"thread_id", *table.export.columns.split()}
        if rule := table.user_erasure:
            named |= {"thread_id", "tenant_id", *rule.named_in, *rule.listed_in, *rule.clear}
        assert named <= columns[table.name], table.name


def test_a_copy_fills_every_column_that_needs_a_value(gateway):
    """Otherwise copying would fail, but only for a thread that has rows in the table."""
    query = (
        "SELECT attname::text AS name FROM pg_attribute WHERE attrelid = %s::regclass"
        " AND attnum > 0 AND attnotnull AND NOT atthasdef AND attidentity = ''"
    )
    for table in THREAD_TABLES:
        if table.copy:
            needed = {row["name"] for row in sql(gateway.database_url, query, table.name)}
            assert needed <= {"thread_id", *table.copy.unchanged.split(), *table.copy.changed}, table.name


def release_with_notes(folder):
    """A copy of the package with one more migration and one more declaration."""
    package = shutil.copytree(Path(threadgate.__file__).parent, folder / "threadgate")
    shutil.copytree(migration_files()[0].parent, package / "migrations", dirs_exist_ok=True)
    (package / "migrations" / "9999_notes.sql").write_text(MIGRATION)
    with (package / "db" / "thread_tables.py").open("a") as file:
        file.write(DECLARATION)
    return folder


@pytest.mark.slow
def test_a_migration_and_a_declaration_are_all_that_a_new_table_needs(project, new_database, tmp_path):
    url, archive = new_database(), tmp_path / "archive"
    archive.mkdir()
    environment = {
        "PYTHONPATH": str(release_with_notes(tmp_path / "release")),
        "THREADGATE_ARCHIVE_URL": str(archive),
        "THREADGATE_SWEEP_INTERVAL_SECONDS": "0.2",
        "THREADGATE_SWEEP_GRACE_SECONDS": "0",
    }
    with GatewayProcess(project("chat"), url, environment) as gateway:

        def command(*arguments):
            line = [sys.executable, "-m", "threadgate", *arguments]
            return subprocess.run(line, env=gateway.environment, cwd=tmp_path, check=True, capture_output=True).stdout

        def notes_of(thread):
            lines = map(json.loads, thread.user.get(f"{thread.path}/export").text.splitlines())
            return [(line["user_id"], line["target"], line["body"]) for line in lines if line["type"] == "note"]

        assert undeclared(url) == {"notes"}  # as this process, which lacks the declaration, sees it
        owner, guest = User(gateway, permissions=[READ, RUN, DELETE]), User(gateway)
        thread, words = owner.thread(), unique("words")
        notes = [(user.name, "page", {"text": words * 20}) for user in [owner] * 100 + [guest]]
        rows = [{"number": n, "user_id": name, "body": body} for n, (name, _, body) in enumerate(notes)]
        sql(
            url,
            "INSERT INTO notes SELECT %s, number, 'acme', user_id, 'page', convert_to(body::text, 'UTF8')"
            " FROM jsonb_to_recordset(%s::jsonb) AS (number integer, user_id text, body jsonb)",
            thread.id,
            json.dumps(rows),
        )

        assert notes_of(thread) == notes
        copy = copy_of(thread)
        assert notes_of(copy) == notes
        (sized,) = json.loads(command("inspect", thread.id, "--json"))["thread"]
        assert sized["stored_bytes"] > len(notes) * (250 + len(words) * 20)

        sql(url, "UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete' WHERE thread_id = %s", thread.id)
        eventually(lambda: not sql(url, "SELECT 1 FROM notes WHERE thread_id = %s", thread.id))
        ok(User(gateway, permissions=[ADMIN]).delete(f"/admin/users/{guest.name}"))
        gateway.stop()  # or its sweep would take the restored thread again
        command("restore", thread.id)
        sql(url, "UPDATE threads SET ttl_minutes = NULL, ttl_strategy = NULL")
        gateway.start()
        assert notes_of(thread) == notes_of(copy) == notes[:-1]

        for one in (thread, copy):
            ok(owner.delete(one.path), 204)
        assert tables_holding(url, words) == set()
