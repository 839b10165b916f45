"""The SQL that is written by hand agrees with the migrations, the dataclasses and the wheel."""

import dataclasses
import re
import zipfile
from pathlib import Path
from typing import get_args

import psycopg
from hatchling.builders.wheel import WheelBuilder
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.store.postgres import PostgresStore

from tests import commands
from tests.helpers import sql
from threadgate.adoption.adopter import Adoption
from threadgate.db import changes
from threadgate.project.policy import Limits, Quota
from threadgate.runs.admission import Admission, CronFiring
from threadgate.worker.spec import PRIVATE_FIELDS, RunSpec

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "threadgate"
CATALOG = """
    WITH ours AS (SELECT * FROM pg_class WHERE relnamespace = current_schema()::regnamespace)
    SELECT concat_ws(' ', relname, relkind, reloptions, (SELECT reloptions FROM pg_class WHERE oid = ours.reltoastrelid))
        AS line FROM ours
    UNION ALL
    SELECT concat_ws(' ', relname, attname, format_type(atttypid, atttypmod), attnotnull, attidentity, attgenerated,
        attcompression, pg_get_expr(adbin, adrelid))
    FROM ours JOIN pg_attribute ON attrelid = ours.oid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE relkind = 'r' AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT pg_get_indexdef(oid) FROM ours WHERE relkind = 'i'
    UNION ALL
    SELECT concat_ws(' ', relname, conname, pg_get_constraintdef(c.oid)) FROM pg_constraint AS c JOIN ours ON ours.oid = conrelid
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT pg_get_functiondef('labels_of'::regproc)
"""  # noqa: E501


def test_schema_sql_is_what_the_migrations_build(new_database, tmp_path):
    migrated, declared = new_database(), new_database()
    assert commands.run(tmp_path, "migrate", database_url=migrated)[0] == 0
    for library in (PostgresSaver, PostgresStore):
        with library.from_conn_string(declared) as tables:
            tables.setup()
    with psycopg.connect(declared) as conn:
        conn.execute((PACKAGE / "db" / "schema.sql").read_bytes())
    assert {row["line"] for row in sql(declared, CATALOG)} == {row["line"] for row in sql(migrated, CATALOG)}


def test_the_wheel_holds_every_sql_file(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    wanted = {file.relative_to(PACKAGE.parent).as_posix() for file in PACKAGE.rglob("*.sql")}
    wanted |= {f"threadgate/migrations/{file.name}" for file in (ROOT / "migrations").glob("*.sql")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.endswith(".sql")} == wanted


def keys_read_from(entry):
    """The JSON keys in an SQL function and in all that it calls."""
    source = re.sub("--.*", "", "\n".join(file.read_text() for file in PACKAGE.glob("*/*.sql")))
    bodies = dict(re.findall(r"^CREATE FUNCTION (\w+)[^;]*?\$\$(.*?)\$\$", source, re.MULTILINE | re.DOTALL))
    del bodies["record_audit"]  # it reads its entries as rows of the table, which has a test of its own
    keys, names = set(), [entry]
    while names:
        body = bodies.pop(names.pop(), "")
        names += re.findall(r"(\w+)\(", body)
        keys.update(re.findall(r"(?:->>?|\?) '(\w+)'", body))
        for row in re.findall(r"jsonb_populate_record\(.*?\) AS (\w+)", body):
            keys.update(re.findall(rf"\b{row}\.(\w+)", body))
        for columns in re.findall(r"jsonb_to_recordset\(.*?\) AS \w+ \((.*?)\)", body, re.DOTALL):
            keys.update(column.split()[0] for column in columns.split(","))
    return keys - {"part"}  # the packer adds it


def fields_of(*classes):
    return {field.name for one in classes for field in dataclasses.fields(one)}


def test_the_sql_reads_every_field_of_the_write_path_and_no_other_key():
    """By name: a field that is misspelt, or that only one side knows, would be ignored in silence."""
    state = changes.ThreadState, changes.PauseRow, changes.ApprovalRow
    whole = changes.AuditRow, changes.GateSource  # no function reads these key by key
    committed = fields_of(
        *(one for one in vars(changes).values() if dataclasses.is_dataclass(one) and one not in whole)
    )
    admitted = fields_of(Admission, CronFiring, changes.GraphStamp, changes.KeyRow, changes.VoteRow)
    assert keys_read_from("commit_changes") == committed - {"approval_id"}  # only admission checks a vote by it
    assert keys_read_from("admit_runs") == admitted | {"migrated"}  # a label of checkpoints
    assert keys_read_from("adopt_thread") == fields_of(Adoption, *state) | {"ts"}  # that one is a checkpoint's


def test_the_audit_stores_every_field_of_an_entry():
    source = (PACKAGE / "observability/functions.sql").read_text()
    (columns,) = re.findall(r"SELECT (.*)\s+FROM jsonb_populate_recordset\(NULL::audit", source)
    assert set(columns.split(", ")) == fields_of(changes.AuditRow)


def test_every_limit_is_a_quota():
    """One that was left out would never be applied."""
    assert set(get_args(Quota)) == set(Limits.model_fields)


def test_every_field_of_a_run_is_stored():
    """One that was left out would be lost whenever the run had to queue."""
    assert fields_of(RunSpec) == {"run_id", "thread_id", "metadata", "kwargs", *PRIVATE_FIELDS}
