"""`threadgate sweep` and `threadgate restore`. Neither loads a graph."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click

from threadgate.cli.connecting import connected
from threadgate.cli.dev_state import settings_in_project
from threadgate.cli.options import DEFAULT_CONFIG
from threadgate.db.pool import Database, Row
from threadgate.errors import StartupError
from threadgate.fields import canonical_uuid
from threadgate.project.manifest import load_manifest
from threadgate.project.policy import load_policy
from threadgate.retention.archive import Archive
from threadgate.retention.marking import Findings
from threadgate.retention.restoring import NotRestored, restore
from threadgate.retention.rules import Rules
from threadgate.retention.sweeper import Sweeper, SweepProgress, SweepReport

_RULES = {"idle": "idle", "closed": "closed", "budget": "over budget", "keep_latest": "to prune"}
_CAUSES = {"hold": "on legal hold", "run": "with a run", "approval": "awaiting approval", "cron": "with a cron"}


class _Listing(SweepProgress):
    def found(self, thread: Row) -> None:
        fields = ("due" if thread["ripe"] else "marked", thread["reason"], thread["thread_id"], thread["tenant_id"])
        click.echo("\t".join((*fields, thread["user_id"])))


class _ProgressBar(SweepProgress, ExitStack):
    def marked(self, findings: Findings) -> None:
        total = findings.ripe.total()
        self._bar = self.enter_context(
            click.progressbar(length=total, label="Sweeping", show_pos=True, file=sys.stderr, hidden=not total)
        )

    def handled(self, count: int) -> None:
        self._bar.update(count)


def _load_rules(config: Path) -> Rules | None:
    if config == DEFAULT_CONFIG and not config.exists():
        click.echo(f"There is no {config} here, so only threads' own TTLs apply. See --config.", err=True)
        return None
    manifest = load_manifest(config)
    return Rules(load_policy(manifest.folder, manifest.graphs), manifest.checkpointer.ttl)


async def run_sweep(config: Path, dry_run: bool, rate: float | None) -> None:
    settings = settings_in_project(config, **({} if rate is None else {"sweep_threads_per_second": rate}))
    rules = _load_rules(config)
    async with connected(Database(settings)) as db:
        archive = Archive(db, settings.archive_url)
        with _ProgressBar() as bar:
            report = await Sweeper(db, settings, rules, archive).sweep_now(
                _Listing() if dry_run else bar, dry_run=dry_run
            )
    _print_report(report, dry_run, "archive and delete" if archive.enabled else "delete", settings.sweep_grace_seconds)


def _print_report(report: SweepReport, dry_run: bool, action: str, grace_seconds: float) -> None:
    findings = report.findings
    if dry_run:
        to_prune = findings.ripe["keep_latest"]
        click.echo(f"Would {action} {findings.ripe.total() - to_prune} threads, and prune {to_prune}.")
    else:
        done = action.replace("archive", "archived").replace("delete", "deleted").capitalize()
        click.echo(f"{done} {report.deleted} threads, and pruned {report.pruned}.")
    if findings.waiting:
        marked = "Would be marked" if dry_run else "Marked"
        click.echo(f"{marked}, with {grace_seconds:g} seconds of grace: {_listed(findings.waiting, _RULES)}.")
    if findings.kept:
        click.echo(f"Expired but kept: {_listed(findings.kept, _CAUSES)}.")


def _listed(counts: Counter[str], names: dict[str, str]) -> str:
    return ", ".join(f"{counts[key]} {name}" for key, name in names.items() if counts[key])


async def run_restore(
    config: Path, thread_ids: Sequence[str], tenant: str | None, user: str | None, objects: Sequence[str]
) -> None:
    settings = settings_in_project(config)
    if settings.archive_url is None:
        raise StartupError("Set THREADGATE_ARCHIVE_URL to the archive's folder or bucket.")
    problems, names = [], list(objects)
    async with connected(Database(settings)) as db:
        archive = Archive(db, settings.archive_url)
        for thread_id in dict.fromkeys(canonical_uuid(one) or one for one in thread_ids):
            entries = await archive.kept(thread_id=thread_id)
            if len({(entry["tenant_id"], entry["user_id"]) for entry in entries}) > 1:
                problems.append(f"Several users had a thread {thread_id}. Use --object: see `threadgate inspect`.")
            elif entries:
                names.append(entries[0]["object"])
            else:
                problems.append(f"The archive has no thread {thread_id}. `threadgate inspect` says what became of it.")
        if tenant and not (names := [entry["object"] for entry in await archive.kept(tenant_id=tenant, user_id=user)]):
            problems.append("The archive has no thread of theirs.")
        for name in names:
            try:
                click.echo(await restore(db, archive, name))
            except NotRestored as error:
                problems.append(str(error))
    if problems:
        raise StartupError("\n".join(problems))
