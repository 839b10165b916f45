"""The `threadgate` command. Each command imports what it needs when it runs, so that `token` starts quickly."""

from pathlib import Path
from typing import Any

import click

from threadgate.auth.caller import THREAD_PERMISSIONS
from threadgate.cli.data_commands import COMMANDS
from threadgate.cli.options import config_option
from threadgate.errors import StartupError

port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except StartupError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=COMMANDS)
@click.version_option(package_name="threadgate")
def main() -> None:
    """A multi-tenant gateway for LangGraph agents."""


@main.command()
@click.option("--config", type=click.Path(path_type=Path), help="Default: ./langgraph.json, or else the demo graphs.")
@port_option
def dev(config: Path | None, port: int) -> None:
    """Serve on loopback, with a private PostgreSQL and a signing secret that are kept in ./.threadgate."""
    from threadgate.cli.development import run_dev

    run_dev(config, port)


@main.command()
@config_option
@click.option("--host", default="127.0.0.1", show_default=True)
@port_option
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True, help="Processes.")
def serve(config: Path, host: str, port: int, workers: int) -> None:
    """Serve in production, configured by THREADGATE_* variables. Writes one JSON object per line."""
    from threadgate.cli.serving import run_server

    run_server(config, host, port, workers)


@main.command()
@click.option("--user", required=True)
@click.option("--tenant", required=True)
@click.option("--scope", "scopes", multiple=True, help="Repeat it, or separate by spaces. Default: all thread:* five.")
@click.option("--role", "roles", multiple=True)
@click.option("--session", help="The sid claim.")
@click.option("--expires-in", type=click.IntRange(1), default=12 * 3600, show_default=True, help="Seconds.")
def token(
    user: str, tenant: str, scopes: tuple[str, ...], roles: tuple[str, ...], session: str | None, expires_in: int
) -> None:
    """Print a token for THREADGATE_JWT_SECRET, or else for `threadgate dev` in this folder."""
    from threadgate.auth.signing import sign
    from threadgate.cli.dev_state import signing_settings

    named = " ".join(scopes).replace(",", " ").split() if scopes else THREAD_PERMISSIONS
    click.echo(
        sign(
            signing_settings(),
            user=user,
            tenant=tenant,
            scopes=named,
            roles=roles,
            session=session,
            lifetime=expires_in,
        )
    )


@main.command()
@config_option
def migrate(config: Path) -> None:
    """Bring the database's schema up to date."""
    from threadgate.cli.operations import run_migrations

    applied = run_migrations(config)
    click.echo(f"Applied {len(applied)} migrations." if applied else "The database is up to date.")


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--model", required=True, metavar="PROVIDER:NAME", help="As LangChain's init_chat_model takes it.")
def init(folder: Path, model: str) -> None:
    """Write a starter project: an agent with tools, an approval, a policy and a test. Never overwrites a file."""
    from threadgate.cli.new_project import write_new_project

    write_new_project(folder, model)
