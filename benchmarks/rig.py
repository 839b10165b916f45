"""What every benchmark gets: a private PostgreSQL, gateways on it, and a place for its figures."""

import asyncio
import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import click
import psutil
import psycopg
import uvloop

from threadgate.cli.serving import allow_many_connections
from threadgate.db.local import LocalPostgres
from threadgate.settings import PREFIX
from threadgate.testing.process import GatewayProcess

CONFIG = Path(__file__).with_name("project") / "langgraph.json"
COUNT = click.IntRange(1)


class Rig:
    def __init__(self, name: str, postgres: LocalPostgres, as_json: bool) -> None:
        self._name, self._postgres, self._as_json = name, postgres, as_json
        self.postmaster = psutil.Process(int((postgres.home / "data/postmaster.pid").read_text().split()[0]))

    def new_database(self, template: str = "template1") -> str:
        """The URL of a new database. `template` may be another's URL."""
        name = f"bench_{uuid.uuid4().hex}"
        sql(self._postgres.url(), f"CREATE DATABASE {name} TEMPLATE {template.rpartition('/')[2]}")
        return self._postgres.url(name)

    def gateway(self, url: str | None = None, workers: int = 1, **settings: object) -> GatewayProcess:
        """On a new database unless given one, and with default settings but for the keywords."""
        environment = {f"{PREFIX}{name.upper()}": str(value) for name, value in settings.items()}
        arguments = ["--workers", str(workers)] if workers > 1 else []
        return GatewayProcess(CONFIG, url or self.new_database(), environment, arguments)

    def report(self, figure: str, **values: object) -> None:
        values = {name: float(f"{one:.3g}") if isinstance(one, float) else one for name, one in values.items()}
        if self._as_json:
            click.echo(json.dumps({"benchmark": self._name, "figure": figure, **values}))
        else:
            click.echo(f"{self._name:9}{figure:44} " + "  ".join(f"{name}={one}" for name, one in values.items()))


def benchmark(name: str) -> Callable[[Callable[..., Coroutine[Any, Any, None]]], click.Command]:
    """Makes a command that only returns its work, so that all options are checked before the first benchmark runs."""

    def decorate(measure: Callable[..., Coroutine[Any, Any, None]]) -> click.Command:
        def start(options: dict[str, Any], as_json: bool) -> None:
            allow_many_connections()
            with (
                tempfile.TemporaryDirectory(prefix="threadgate-") as home,
                LocalPostgres(Path(home), port=free_port()) as postgres,
            ):
                uvloop.run(measure(Rig(name, postgres, as_json), **options))

        return click.command(name)(functools.wraps(measure)(lambda **options: functools.partial(start, options)))

    return decorate


def sql(url: str, statement: str, params: dict[str, Any] | None = None) -> list[tuple[Any, ...]]:
    with psycopg.connect(url, autocommit=True) as conn:
        cursor = conn.execute(statement.encode(), params)
        return cursor.fetchall() if cursor.description else []


def command_seconds(gateway: GatewayProcess, *arguments: str) -> float:
    """The wall time of a `threadgate` command with this gateway's settings. The gateway need not be running."""
    command, began = [sys.executable, "-m", "threadgate", *arguments], time.perf_counter()
    result = subprocess.run(command, env=gateway.environment, cwd=CONFIG.parent, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    require(result.returncode == 0, f"threadgate {arguments[0]} failed: {result.stdout[-500:]}{result.stderr[-500:]}")
    return seconds


def require(condition: object, complaint: str) -> None:
    """A figure for work that was not done is worse than none."""
    if not condition:
        raise click.ClickException(complaint)


async def until(condition: Callable[[], object], seconds: float = 120) -> None:
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.2)


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
