"""A gateway with an archive, which never sweeps by itself, and its operator's commands."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests import commands
from tests.commands import ForkedGateway
from tests.helpers import ADMIN, User, sql, tables_holding, unique
from threadgate.retention.snapshot import Snapshot


@pytest.fixture(scope="session")
def archiving_gateway(threadgate_config, threadgate_environment, new_database, tmp_path_factory):
    later = datetime.now(UTC) + timedelta(hours=12)
    settings = {
        "THREADGATE_ARCHIVE_URL": str(tmp_path_factory.mktemp("archive")),
        "THREADGATE_SWEEP_WINDOW": f"{later:%H}:00-{later:%H}:01",
        "THREADGATE_SWEEP_INTERVAL_SECONDS": "0.5",
        "THREADGATE_SWEEP_GRACE_SECONDS": "0",
    }
    with ForkedGateway(threadgate_config, new_database(), threadgate_environment | settings) as process:
        yield process


@pytest.fixture
def site(archiving_gateway, tmp_path):
    site = Site(archiving_gateway, tmp_path)
    yield site
    site.sql("UPDATE threads SET held_at = NULL; DELETE FROM threads; DELETE FROM archives")
    for folder in site.archive.iterdir():
        shutil.rmtree(folder)


def settings_of(gateway):
    named = {name: value for name, value in gateway.environment.items() if name.startswith("THREADGATE_")}
    return {name.removeprefix("THREADGATE_").lower(): value for name, value in named.items()}


class Site:
    def __init__(self, gateway, folder):
        self.gateway, self.folder, self.url, self.tenant = gateway, folder, gateway.database_url, unique("tenant")
        self.archive = Path(gateway.environment["THREADGATE_ARCHIVE_URL"])
        self.alice, self.bob = self.user(), self.user()
        self.admin = self.user(permissions=[ADMIN])
        self.configure()

    def user(self, **claims):
        return User(self.gateway, tenant=self.tenant, **claims)

    def configure(self, policy="", **keys):
        """For commands that load no graph."""
        graphs = dict.fromkeys(["chat", "steps", "payment"], "./unused.py:graph")
        (self.folder / "langgraph.json").write_text(json.dumps({"graphs": graphs, **keys}))
        (self.folder / "threadgate.toml").write_text(policy)

    def command(self, *arguments, status=0, **settings):
        exit_status, output = commands.run(self.folder, *arguments, **settings_of(self.gateway) | settings)
        assert exit_status == status, output
        return output

    def sweep(self, *arguments, **settings):
        return self.command("sweep", *arguments, **settings)

    def sql(self, query, *params):
        return sql(self.url, query, *params)

    def age(self, *threads, days):
        """As if that much time had passed."""
        columns = ("updated_at", "closed_at", "arrived_at", "marked_at", "marked_for", "pruned_for")
        earlier = ", ".join(f"{column} = {column} - interval '{days} days'" for column in columns)
        self.sql(f"UPDATE threads SET {earlier} WHERE thread_id = ANY (%s)", [thread.id for thread in threads])

    def expire(self, *threads):
        self.sql(
            "UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete' WHERE thread_id = ANY (%s)",
            [t.id for t in threads],
        )
        return self.sweep()

    def make_child(self, child, parent):
        self.sql("UPDATE threads SET parent_id = %s WHERE thread_id = %s", parent.id, child.id)

    def live(self, *threads):
        ids = {row["thread_id"] for row in self.sql("SELECT thread_id FROM threads")}
        return [thread for thread in threads if thread.id in ids]

    def objects(self):
        return [file for file in self.archive.rglob("*") if file.is_file()]

    def places_holding(self, text):
        archived = "".join(str(Snapshot.decode(file.read_bytes()).tables) for file in self.objects())
        in_archive = text in archived or text.encode().hex() in archived
        return tables_holding(self.url, text) | ({"the archive"} if in_archive else set())
