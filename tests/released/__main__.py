import gzip
import json
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests import commands
from tests.helpers import ADMIN, User, ok, said, sql
from tests.lifecycle import settings_of
from tests.released.support import CONFIG, FOLDER, answers, postgres_program
from threadgate.db.local import LocalPostgres
from threadgate.testing import GatewayProcess


def use_every_feature(gateway):
    alice, admin = User(gateway, "alice"), User(gateway, "admin", permissions=[ADMIN])
    threads = {name: alice.thread("chat", metadata={"title": name}) for name in ("chat", "archived", "queued")}
    threads |= {"paused": alice.thread("payment"), "paid": alice.thread("payment"), "team": alice.thread("supervisor")}
    for turn in range(5):
        for name in ("chat", "archived"):
            threads[name].stream(said(f"turn {turn} \x00 ünï"))
    for name in ("paused", "paid", "team"):
        threads[name].wait({"log": []})
    ok(threads["paid"].resume(True))
    threads["queued"].start(said("later"), after_seconds=10**9)
    threads["chat"].share(User(gateway, "bob"), "read")
    ok(alice.put("/store/items", json={"namespace": ["notes"], "key": "k", "value": {"a": 1}}), 204)
    ok(alice.post("/assistants", json={"graph_id": "chat", "name": "mine", "context": {"tone": "dry"}}))
    cron = {"assistant_id": "chat", "schedule": "0 9 * * 1", "input": said("weekly"), "enabled": False}
    ok(alice.post("/runs/crons", json=cron))
    assert admin.put(f"{threads['paid'].path}/hold").is_success
    assert admin.put("/admin/blocks/users/blocked").is_success
    return threads


def record(folder, url):
    (folder / "archive").mkdir(parents=True)
    with GatewayProcess(CONFIG, url, {"THREADGATE_ARCHIVE_URL": str(folder / "archive")}) as gateway:
        threads = use_every_feature(gateway)
        settings = settings_of(gateway) | {"sweep_grace_seconds": "0"}
        places = {name: [one.id, one.graph] for name, one in threads.items()}
        expected = {"places": places, "answers": answers(gateway, threads)}
        sql(
            url,
            "UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete' WHERE thread_id = %s",
            places["archived"][0],
        )
        assert "deleted 1 threads" in commands.run(FOLDER, "sweep", **settings)[1]
        assert gateway.stop() == 0
    dump = postgres_program("pg_dump", url, "--no-owner", "--no-privileges")
    (folder / "database.sql.gz").write_bytes(gzip.compress(dump))
    (folder / "expected.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home)) as postgres:
        record(FOLDER / version("threadgate"), postgres.url())
