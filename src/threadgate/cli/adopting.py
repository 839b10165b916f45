"""`threadgate adopt`."""

import sys
from pathlib import Path

import click

from threadgate.adoption.adopter import Adopter
from threadgate.adoption.owners_file import read_claims, unknown_tenants
from threadgate.cli.connecting import connected
from threadgate.cli.dev_state import command_settings
from threadgate.db.migrate import pending_migrations
from threadgate.db.pool import Database
from threadgate.errors import StartupError
from threadgate.loading import LoadedProject, migrate_all

_PROBLEMS_SHOWN = 50


async def run_adoption(config: Path, file: Path, dry_run: bool) -> None:
    claims, problems = read_claims(file)
    if not (claims or problems):
        raise StartupError(f"{file} has a header, but no threads.")
    settings = command_settings()
    problems += unknown_tenants(claims, settings)
    db = Database(settings)
    project = LoadedProject.from_config(db, config)
    adopter = Adopter(project.checkpoints, project.graphs, project.policy)
    async with connected(db, migrated=not (dry_run or settings.migrate_on_start)):
        project.memory.open()
        survey = await adopter.survey(claims)
        _stop_at(problems + survey.problems, file, "Nothing was adopted.")
        if dry_run:
            for claim in survey.new:
                click.echo("\t".join((claim.thread_id, *claim.owner, claim.graph_id)))
        else:
            if await pending_migrations(db):
                await migrate_all(db, project.memory)
            with click.progressbar(length=len(survey.new), label="Adopting", show_pos=True, file=sys.stderr) as bar:
                failures = await adopter.adopt(survey.new, lambda: bar.update(1))
            _stop_at(failures, file, "The others were adopted. Run this again for the rest.")
    click.echo(f"{'Would adopt' if dry_run else 'Adopted'} {len(survey.new)} threads, {survey.paused} of them paused.")
    if survey.adopted_before:
        click.echo(f"Already adopted: {survey.adopted_before}.")
    if survey.left_out:
        click.echo(f"Not in the file, and so unreachable: {survey.left_out}.")


def _stop_at(problems: list[tuple[int, str]], file: Path, outcome: str) -> None:
    if problems:
        lines = [f"{file}, line {line}: {problem}." for line, problem in sorted(problems)[:_PROBLEMS_SHOWN]]
        raise StartupError("\n".join([f"Problems found: {len(problems)}. {outcome}", *lines]))
