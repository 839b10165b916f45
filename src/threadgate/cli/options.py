"""Options that several commands take."""

from pathlib import Path

import click

DEFAULT_CONFIG = Path("langgraph.json")
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    default=DEFAULT_CONFIG,
    show_default=True,
    help="The project's graphs.",
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
