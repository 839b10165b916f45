"""Commands find credentials in the project's .env, as the server does: a real S3 server's, and the database's."""

import json
import os
import subprocess

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.faults.support import installed, is_listening
from tests.helpers import eventually, free_port, said, texts

KEYS = {"accessKey": "archivist", "secretKey": "only-for-this-test"}


@pytest.fixture
def s3_endpoint(tmp_path):
    """A server on loopback with the bucket `threads`."""
    weed, home = installed("weed"), tmp_path / "s3"
    home.mkdir()
    identity = {"name": "archivist", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("port", "port.grpc")
    }
    options = ports | {"ip": "127.0.0.1", "dir": home, "s3.config": home / "s3.json", "s3.port.iceberg": 0}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 8}
    with subprocess.Popen([weed, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())], cwd=home) as server:
        try:
            eventually(lambda: is_listening(ports["s3.port"]), 90)
            httpx.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/threads/", trust_env=False).raise_for_status()
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()


def test_every_command_finds_the_key_in_the_projects_env_file(site, project, s3_endpoint, monkeypatch, tag):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    # With these two set, a command that misses the secret fails at once, and looks for no credentials elsewhere.
    monkeypatch.setenv("AWS_ENDPOINT", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEYS["accessKey"])
    project("chat", env=".env", files={".env": f"AWS_SECRET_ACCESS_KEY={KEYS['secretKey']}\nAWS_ALLOW_HTTP=true\n"})
    bucket = {"archive_url": "s3://threads/archive"}
    thread = site.alice.thread()
    thread.wait(said(tag))
    site.command("doctor", **bucket)
    site.sql("UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete'")
    assert "Archived and deleted 1 threads" in site.sweep(**bucket)
    assert (site.live(thread), site.objects()) == ([], [])
    assert tag in site.command("export", "--tenant", site.tenant, "--user", site.alice.name, **bucket)
    site.command("restore", thread.id, **bucket)
    assert texts(thread.get()["values"])[0] == tag
    assert site.sql("SELECT object FROM archives") == []


def test_commands_that_load_no_graph_get_the_projects_variables(site):
    address = conninfo_to_dict(site.url)
    site.configure(env=".env")
    (site.folder / ".env").write_text(f"PGDATABASE={address.pop('dbname')}\n")
    thread, elsewhere = site.alice.thread(), {"database_url": make_conninfo(**address)}
    site.sql("UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete'")
    for arguments in (["sweep"], ["restore", thread.id], ["inspect", thread.id], ["compact"]):
        site.command(*arguments, **elsewhere)
