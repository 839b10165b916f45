"""The commands for a database's data and health."""

import asyncio
from pathlib import Path

import click

from threadgate.cli.options import config_option, dry_run_option


@click.command()
@config_option
@dry_run_option
@click.option("--rate", type=click.FloatRange(0), help="Threads a second, 0 for no limit. Default: as the server.")
def sweep(config: Path, dry_run: bool, rate: float | None) -> None:
    """Apply the retention rules now: mark expired threads, and take those whose grace period is over."""
    from threadgate.cli.sweeping import run_sweep

    asyncio.run(run_sweep(config, dry_run, rate))


@click.command()
@click.argument("thread_ids", metavar="[THREAD]...", nargs=-1)
@click.option("--tenant", help="Every archived thread of this tenant.")
@click.option("--user", help="With --tenant: only this user's.")
@click.option("--object", "objects", multiple=True, help="An object of the archive, by its name there.")
@config_option
def restore(
    config: Path, thread_ids: tuple[str, ...], tenant: str | None, user: str | None, objects: tuple[str, ...]
) -> None:
    """Bring threads back from the archive."""
    if [bool(thread_ids), bool(tenant), bool(objects)].count(True) != 1 or (user is not None and not (user and tenant)):
        raise click.UsageError("Name threads, or --tenant (with or without --user), or --object.")
    from threadgate.cli.sweeping import run_restore

    asyncio.run(run_restore(config, thread_ids, tenant, user, objects))


@click.command()
@click.argument("thread_id", metavar="[THREAD]", required=False)
@click.option("--tenant")
@click.option("--user")
@config_option
def export(thread_id: str | None, tenant: str | None, user: str | None, config: Path) -> None:
    """Print one thread, or all that one user has, as JSON lines."""
    if [bool(tenant), bool(user)] != [not thread_id] * 2:
        raise click.UsageError("Name a thread, or both --tenant and --user.")
    from threadgate.cli.operations import run_export

    asyncio.run(run_export(config, thread_id, {"tenant_id": tenant, "user_id": user}))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
@dry_run_option
def adopt(file: Path, config: Path, dry_run: bool) -> None:
    """Take over a PostgresSaver database. FILE is a CSV of thread_id, tenant_id, user_id and graph_id."""
    from threadgate.cli.adopting import run_adoption

    asyncio.run(run_adoption(config, file, dry_run))


@click.command()
@click.argument("thread_id", metavar="THREAD")
@click.option("--json", "as_json", is_flag=True, help="One JSON object.")
@config_option
def inspect(config: Path, thread_id: str, as_json: bool) -> None:
    """Say whether a thread was written, where, and what it is waiting for."""
    from threadgate.cli.operations import run_inspection

    asyncio.run(run_inspection(config, thread_id, as_json))


@click.command()
@config_option
def doctor(config: Path) -> None:
    """Check the settings, keys, database, migrations and graphs, and say how to fix each problem."""
    from threadgate.cli.doctor import Doctor

    if problems := asyncio.run(Doctor(config).examine()):
        raise click.ClickException(f"Problems found: {problems}.")


@click.command()
@click.option("--undo", is_flag=True, help="Store every value whole again, for the stock saver.")
@config_option
def compact(config: Path, undo: bool) -> None:
    """Store the large values of adopted and older threads once, as new threads do."""
    from threadgate.cli.operations import run_compaction

    asyncio.run(run_compaction(config, undo))


COMMANDS = [sweep, compact, restore, export, adopt, inspect, doctor]
