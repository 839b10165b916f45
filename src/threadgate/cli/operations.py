"""Commands that work on the database."""

import asyncio
import math
import sys
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from threadgate.approvals.inbox import Inbox
from threadgate.auth.caller import Caller, Permission
from threadgate.checkpoints.rewriting import rewrite_all
from threadgate.cli.connecting import connected
from threadgate.cli.dev_state import command_settings, settings_in_project
from threadgate.db.pool import Database
from threadgate.encoding import dumps
from threadgate.errors import StartupError
from threadgate.fields import canonical_uuid
from threadgate.loading import LoadedProject, migrate_all, open_memory
from threadgate.memory.store import Memory
from threadgate.privacy.export import Exporter, as_json_lines
from threadgate.project.manifest import load_manifest
from threadgate.retention.archive import Archive
from threadgate.retention.inspection import inspect_thread
from threadgate.threads.access import AccessControl
from threadgate.threads.queries import Threads
from threadgate.threads.state import States


def run_migrations(config: Path) -> list[str]:
    db = Database(command_settings())
    memory = Memory(db, frozenset(), None, None)
    if config.exists():  # store.index decides whether there is a table of vectors
        manifest = load_manifest(config)
        manifest.prepare_process()
        memory = open_memory(db, manifest)

    async def run() -> list[str]:
        await db.open()
        try:
            return await migrate_all(db, memory)
        finally:
            await db.close()

    return asyncio.run(run())


async def run_compaction(config: Path, undo: bool) -> None:
    async with connected(Database(settings_in_project(config))) as db:
        (threads,) = await db.fetch("SELECT count(*) FROM threads")
        with click.progressbar(length=threads["count"], label="Rewriting", show_pos=True, file=sys.stderr) as bar:
            outcome = await rewrite_all(db, as_pieces=not undo, on_thread=lambda: bar.update(1))
    done, change = ("Expanded", "larger") if undo else ("Compacted", "smaller")
    click.echo(f"{done} {outcome.threads} threads, which are now {abs(outcome.bytes_saved) / 1e6:.1f} MB {change}.")
    for left, why in ((outcome.failed, "failed, as logged above"), (outcome.busy, "were in use, so run this again")):
        if left:
            raise StartupError(f"{len(left)} threads {why}: {', '.join(left[:20])}.")


async def run_export(config: Path, thread_id: str | None, owner: dict[str, Any]) -> None:
    output = sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # a graph's module may print, and so may the log
        settings = command_settings()
        db = Database(settings)
        project = LoadedProject.from_config(db, config)
        control = AccessControl(db, project.policy)
        states = States(project.graphs, project.checkpoints, project.drift.migrations)
        inbox, archive = Inbox(db, project.policy), Archive(db, settings.archive_url)
        exporter = Exporter(db, control, Threads(db), states, inbox, archive)
        async with connected(db):
            project.memory.open()
            if thread_id:
                thread_id = canonical_uuid(thread_id) or thread_id
                found = await db.fetch(
                    "SELECT tenant_id, user_id FROM threads WHERE thread_id = %(id)s", {"id": thread_id}
                )
                if not found:
                    raise StartupError(f"There is no thread {thread_id}. `threadgate inspect` says what became of it.")
                (owner,) = found
            reader = Caller(
                owner["tenant_id"], owner["user_id"], "", frozenset({Permission.READ}), frozenset(), math.inf
            )
            if thread_id:
                lines = exporter.thread(await control.open(reader, thread_id, Permission.READ))
            else:
                lines = exporter.user(reader)
            async for line in as_json_lines(lines):
                output.write(line)
    output.flush()


async def run_inspection(config: Path, thread_id: str, as_json: bool) -> None:
    async with connected(Database(settings_in_project(config))) as db:
        report = await inspect_thread(db, thread_id)
    if as_json:
        click.echo(dumps(report))
    else:
        click.echo(f"Thread {report['thread_id']}, in {report['database']}\n{report['summary']}")
        for section, rows in report.items():
            if isinstance(rows, list) and rows:
                click.echo(f"\n{section.capitalize()}")
                for row in rows:
                    click.echo("  " + "  ".join(f"{name}={_shown(v)}" for name, v in row.items() if v is not None))
    if not report["known"]:
        raise click.exceptions.Exit(1)


def _shown(value: Any) -> str:
    text = value.isoformat(timespec="seconds") if isinstance(value, datetime) else str(value)
    return text if text.isprintable() else repr(text)  # a task's id is a user's text, and this is a terminal
