"""python -m benchmarks [--small] [--json] [NAME [OPTIONS]]..."""

import resource
from collections.abc import Callable

import click

from benchmarks import capacity, compare, features, flood, large, latency, scale, storage, sweep, turns

_BENCHMARKS = [compare, turns, scale, large, storage, capacity, latency, flood, sweep, features]


@click.group(
    chain=True,
    invoke_without_command=True,
    commands=[module.run for module in _BENCHMARKS],
    context_settings={"show_default": True},
)
@click.option("--small", is_flag=True, help="Sizes that take seconds, and only show that a benchmark works.")
@click.option("--json", "as_json", is_flag=True, help="One JSON object for each figure.")
@click.pass_context
def main(context: click.Context, small: bool, as_json: bool) -> None:
    """Runs the named benchmarks, or all of them, each on a private PostgreSQL with fsync on."""
    if small:
        context.default_map = {module.run.name: module.SMALL for module in _BENCHMARKS}


@main.result_callback()
@click.pass_context
def run_chosen(context: click.Context, chosen: list[Callable[[bool], None]], small: bool, as_json: bool) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))  # gateways inherit it
    for start in chosen or [one.run.invoke(one.run.make_context(one.run.name, [], context)) for one in _BENCHMARKS]:
        start(as_json)


main(prog_name="python -m benchmarks")
