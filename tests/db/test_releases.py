"""Different releases on one database."""

import gzip
import shutil
import threading
from pathlib import Path

import pytest

import threadgate
from tests import commands
from tests.helpers import User, eventually, ok, said, sql, texts
from tests.released.support import FOLDER, postgres_program
from threadgate.db.functions import VERSION
from threadgate.db.migrate import migration_files
from threadgate.testing import GatewayProcess
from threadgate.worker.spec import FORMAT


def dump_of(url):
    dump = postgres_program("pg_dump", url, "--exclude-table-data=workers")
    return [line for line in dump.splitlines() if not line.startswith(b"\\")]  # \restrict has a random key


def test_the_upgrade_is_refused_while_a_replica_of_0_1_renews_its_lease(new_database, tmp_path):
    url, stopped = new_database(), threading.Event()
    dump = gzip.decompress((FOLDER / "0.1.0" / "database.sql.gz").read_bytes())
    postgres_program("psql", url, "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=dump)
    sql(url, "INSERT INTO workers VALUES (gen_random_uuid(), '1 hour')")
    before = dump_of(url)

    def renew():
        while not stopped.wait(0.1):
            sql(url, "UPDATE workers SET seen_at = now()")

    replica = threading.Thread(target=renew)
    replica.start()
    try:
        status, output = commands.run(tmp_path, "migrate", database_url=url)
    finally:
        stopped.set()
        replica.join()
    assert status != 0
    assert "0.1 is still running. Stop all of them" in output
    assert "Traceback" not in output
    assert dump_of(url) == before

    sql(url, "UPDATE workers SET seen_at = now(), lease = '1 second'")  # it has just been killed
    assert commands.run(tmp_path, "migrate", database_url=url)[0] == 0


def later_release(folder):
    """The package as a wheel lays it out, with SQL that marks the threads it runs on, and another trigger function."""
    package = shutil.copytree(Path(threadgate.__file__).parent, folder / "threadgate")
    shutil.copytree(migration_files()[0].parent, package / "migrations", dirs_exist_ok=True)
    for name, old, new in (
        ("runs/admission.sql", "metadata = metadata || ", """metadata = metadata || '{"later": true}' || """),
        ("approvals/functions.sql", "RETURN OLD;", "RETURN OLD; -- later"),
    ):
        (package / name).write_text((package / name).read_text().replace(old, new))
    return {"PYTHONPATH": str(folder)}


def has_later_triggers(url):
    return "later" in sql(url, "SELECT prosrc FROM pg_proc WHERE proname ^@ 'keep_decisions'")[0]["prosrc"]


@pytest.mark.slow
def test_two_releases_serve_side_by_side_and_the_earlier_can_come_back(launch, project, tmp_path, effects, tag):
    config = project("payment")
    earlier = launch(config=config)
    url, variables = earlier.database_url, later_release(tmp_path / "later") | {"EFFECTS": str(effects.folder)}
    with GatewayProcess(config, url, variables) as later:
        old, new = User(earlier, "alice").thread("payment"), User(later, "alice").thread("payment")
        for thread in (old, new):
            thread.wait({"tag": tag})
        assert ["later" in thread.get()["metadata"] for thread in (old, new)] == [False, True]
        assert ok(old.by(new.user).resume(True))["log"] == ["paid:100"]
        assert has_later_triggers(url)
    earlier.kill()

    assert ok(new.by(User(launch(config=config), "alice")).resume(True))["log"] == ["paid:100"]
    assert effects.of(tag) == ["pay", "pay"]
    assert not has_later_triggers(url)


def test_old_functions_are_dropped_unless_a_replica_uses_them(new_database, tmp_path):
    url = new_database()
    assert commands.run(tmp_path, "migrate", database_url=url)[0] == 0
    for row in sql(url, "SELECT oid::regprocedure::text AS name FROM pg_proc WHERE proname ~ %s", f"_{VERSION}$"):
        sql(url, f"DROP FUNCTION {row['name']}")
    sql(url, "DELETE FROM function_versions")
    for number in range(7):
        sql(url, f"INSERT INTO function_versions VALUES ('v{number}')")
        sql(
            url,
            f"CREATE FUNCTION old_v{number}() RETURNS int RETURN 1",
        )
    sql(url, "INSERT INTO workers (worker_id, lease, function_version) VALUES (gen_random_uuid(), '1 hour', 'v1')")

    assert commands.run(tmp_path, "migrate", database_url=url)[0] == 0
    kept = {"v1", "v3", "v4", "v5", "v6"}
    assert {row["version"] for row in sql(url, "SELECT version FROM function_versions")} == {*kept, VERSION}
    assert {row["proname"][4:] for row in sql(url, "SELECT proname FROM pg_proc WHERE proname ^@ 'old_v'")} == kept


def test_a_run_of_a_newer_format_waits_for_a_replica_that_knows_it(gateway, alice):
    url, newer, known = gateway.database_url, alice.thread(), alice.thread()
    waiting, taken = (thread.start(said("hi"), after_seconds=3600) for thread in (newer, known))
    sql(url, "UPDATE runs SET format = %s WHERE run_id = %s", FORMAT + 1, waiting)
    sql(url, "UPDATE runs SET start_at = now() WHERE run_id IN (%s, %s)", waiting, taken)
    eventually(lambda: known.run(taken)["status"] == "success")
    assert sql(url, "SELECT status, attempt FROM runs WHERE run_id = %s", waiting) == [
        {"status": "pending", "attempt": 0}
    ]

    sql(url, "UPDATE runs SET format = %s WHERE run_id = %s", FORMAT, waiting)
    assert texts(newer.join(waiting)) == ["hi", "hi"]
