"""A gateway that serves the graphs of some plans, and what its operator can do."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests import commands
from tests.helpers import eventually, sql
from tests.lifecycle import settings_of


class Server:
    def __init__(self, plans, folder, database_url):
        self.folder, self.url = folder, database_url
        lines = ["from tests.oracle.graphs import build, chat"]
        lines += [f"globals().update(build({plan.seed}, {str(folder)!r}))" for plan in plans]
        (folder / "generated.py").write_text("\n".join(lines))
        graphs = {name: f"./generated.py:{name}" for plan in plans for name in ["chat", *plan.graph_ids()]}
        manifest = {"dependencies": [".", str(Path(__file__).parents[2])], "graphs": graphs}
        (folder / "langgraph.json").write_text(json.dumps(manifest))
        (folder / "threadgate.toml").write_text("".join(plan.policy() for plan in plans))
        (folder / "archive").mkdir()
        later = datetime.now(UTC) + timedelta(hours=12)
        environment = {
            "LANGSMITH_TRACING": "false",
            "THREADGATE_ARCHIVE_URL": str(folder / "archive"),
            "THREADGATE_SWEEP_WINDOW": f"{later:%H}:00-{later:%H}:01",
            "THREADGATE_SWEEP_GRACE_SECONDS": "0",
            "THREADGATE_LEASE_SECONDS": "3",
        }
        self.gateway = commands.ForkedGateway(folder / "langgraph.json", database_url, environment)

    def revive(self):
        self.gateway.process.wait(30)
        self.gateway.start()

    def command(self, *arguments):
        return commands.run(self.folder, *arguments, **settings_of(self.gateway))

    def start_now(self, run_id):
        sql(self.url, "UPDATE runs SET start_at = now() WHERE run_id = %s AND status = 'pending'", run_id)

    def fire(self, cron_id):
        sql(self.url, "UPDATE crons SET next_run_date = now() WHERE cron_id = %s", cron_id)
        due = "SELECT 1 FROM crons WHERE cron_id = %s AND enabled AND next_run_date <= now()"
        eventually(lambda: not sql(self.url, due, cron_id))

    def expire(self, thread_id):
        sql(self.url, "UPDATE threads SET ttl_minutes = 0, ttl_strategy = 'delete' WHERE thread_id = %s", thread_id)
        return self.command("sweep")

    def keep(self, thread_id):
        sql(self.url, "UPDATE threads SET ttl_minutes = NULL, ttl_strategy = NULL WHERE thread_id = %s", thread_id)
