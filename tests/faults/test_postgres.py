"""PostgreSQL as people run it, and as it fails."""

import tempfile
import time
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests import commands
from tests.faults.support import Wire, frozen, program, whole_log
from tests.helpers import User, assert_one_chain, at_once, eventually, free_port, ok, refused, said, sql, unique

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def test_an_outage_longer_than_a_lease_repeats_nothing(launch, jobs, effects, tag, own_postgres):
    gateway, other = launch(2, config=jobs, url=own_postgres.url(), lease_seconds=2)
    alice = User(gateway)
    thread = alice.thread("steps")
    effects.hold(tag)
    with thread.streaming({"tag": tag}, stream_mode="updates") as events:
        effects.reach(tag, "second")
        own_postgres.stop()
        effects.release(tag)
        eventually(lambda: alice.get("/ready").status_code == 503)
        for response in (alice.get(thread.path), thread.send({"tag": "refused"}), alice.post("/threads", json={})):
            refused(response, 503, "unavailable")
            assert response.headers["retry-after"]
        ok(alice.get("/ok"))
        time.sleep(3)
        assert effects.of(tag) == ["first", "second"]
        own_postgres.start()
        assert [list(event.data) for event in events][1:] == [["first"], ["second"], ["third"]]

    assert effects.with_pids(tag) == [(node, gateway.process.pid) for node in ("first", "second", "third")]
    assert len(thread.runs()) == 1
    eventually(lambda: alice.but(other).get("/ready").status_code == 200)


def test_cut_connections_cost_nothing(launch, jobs, effects, tag):
    gateway = launch(config=jobs)
    alice = User(gateway)
    thread = alice.thread("steps")
    sql(gateway.database_url, f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
    with effects.holding(tag):
        run_id = thread.start({"tag": tag})
        effects.reach(tag, "second")
        sql(gateway.database_url, f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
    assert thread.join(run_id)["log"] == whole_log(tag)
    assert effects.of(tag) == ["first", "second", "third"]


def test_a_statement_whose_answer_is_lost_takes_effect_once(launch, jobs, effects, own_postgres):
    url = own_postgres.url()
    with Wire(int(conninfo_to_dict(url)["port"])) as wire:
        alice = User(launch(config=jobs, url=make_conninfo(url, port=wire.port)))
        for part in (b'"strategy"', b'"checkpoints"', b'"finish"'):  # the admission, a step and the ending
            thread, tag = alice.thread("steps"), unique()
            wire.lose_answer_to = part
            assert thread.wait({"tag": tag})["log"] == whole_log(tag)
            assert wire.lose_answer_to is None
            assert effects.of(tag) == ["first", "second", "third"]
            assert [run["status"] for run in thread.runs()] == ["success"]
            assert thread.get()["status"] == "idle"


def test_a_commit_that_is_sent_twice_counts_its_tokens_once(launch, project, own_postgres):
    url = own_postgres.url()
    with Wire(int(conninfo_to_dict(url)["port"])) as wire:
        gateway = launch(config=project("agent"), url=make_conninfo(url, port=wire.port))
        for name, part in (("undisturbed", None), ("disturbed", b'"usage"')):
            wire.lose_answer_to = part
            User(gateway, name).thread("agent").wait(said("send it"))
            assert wire.lose_answer_to is None
    disturbed, undisturbed = sql(url, "SELECT runs, input_tokens, output_tokens FROM usage")
    assert disturbed == undisturbed and all(undisturbed)


def test_everything_works_through_pgbouncer_in_transaction_mode(launch, jobs, effects, tag, own_postgres):
    server, port = conninfo_to_dict(own_postgres.url()), free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text(f'"postgres" "{server["password"]}"\n')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server['port']}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {folder}/users\npool_mode = transaction\ndefault_pool_size = 3\n"
        )
        with program("pgbouncer", "-q", Path(folder, "pgbouncer.ini"), port=port):
            sql(own_postgres.url(), "CREATE DATABASE strict")
            sql(own_postgres.url(), "ALTER DATABASE strict SET default_transaction_isolation = 'repeatable read'")
            strict = make_conninfo(own_postgres.url(), port=port, dbname="strict")
            status, output = commands.run(folder, "migrate", database_url=strict)
            assert status == 1
            assert "ALTER ROLE postgres SET default_transaction_isolation = 'read committed'" in output

            one, two = launch(2, config=jobs, url=make_conninfo(own_postgres.url(), port=port), lease_seconds=2)
            alice = User(one)
            thread, tags = alice.thread("steps"), [unique() for _ in range(20)]
            doors = [thread, thread.by(alice.but(two))]
            at_once(lambda n=n, name=name: doors[n % 2].wait({"tag": name}) for n, name in enumerate(tags))
            assert sorted(thread.state()["values"]["log"]) == sorted(
                entry for name in tags for entry in whole_log(name)
            )

            paying = alice.thread("payment")
            paying.wait({"tag": tag})
            assert ok(paying.by(alice.but(two)).resume(True))["log"] == ["paid:100"]
            assert ok(alice.get(f"/store/items?namespace=payments&key={tag}"))

            effects.hold(tags[0])
            run_id = thread.start({"tag": tags[0]})
            effects.reach(tags[0], "second", times=2)
            with frozen(one):
                effects.release(tags[0])
                doors[1].join(run_id)
            eventually(lambda: one.logs(event="lease_lost"))
            assert_one_chain(thread.history())
            assert not [line for line in one.logs() + two.logs() if line["level"] == "error"]


def test_eight_replicas_start_at_once_as_a_plain_role_in_a_schema_after_a_killed_migration(
    launch, project, new_database, tag
):
    config, admin_url, role = project("steps"), new_database(), unique("role").replace("-", "_")
    sql(admin_url, f"CREATE ROLE {role} LOGIN PASSWORD '{role}'; CREATE SCHEMA agents AUTHORIZATION {role}")
    url = make_conninfo(admin_url, user=role, password=role)
    with psycopg.connect(url) as obstacle:
        obstacle.execute("CREATE TABLE agents.assistants ()")  # a late migration has to wait for this transaction
        victim = launch(config=config, url=url, database_schema="agents", wait=False)
        eventually(lambda: sql(admin_url, f"SELECT 1 {OTHERS} AND wait_event_type = 'Lock'"))
        victim.kill()
        obstacle.rollback()

    replicas = launch(8, config=config, url=url, database_schema="agents", database_pool_size=2)
    for replica in replicas:
        assert User(replica).thread("steps").wait({"tag": tag})["log"] == whole_log(tag)
    assert sum(bool(replica.logs(event="migration_applied")) for replica in replicas) == 1
    assert not sql(admin_url, "SELECT 1 FROM pg_index WHERE NOT indisvalid")
    for catalog, column in (("pg_class", "relnamespace"), ("pg_proc", "pronamespace")):
        assert not sql(admin_url, f"SELECT 1 FROM {catalog} WHERE {column} = 'public'::regnamespace")
