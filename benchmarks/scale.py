"""Reads, and claiming a run, as the tables grow."""

import functools
from urllib.parse import urlencode

import click
import psycopg

from benchmarks.client import Users, users_of
from benchmarks.meter import Meter, Operation, durations
from benchmarks.population import CLAIM, QUESTIONS, SMALLEST, Question, populate
from benchmarks.rig import Rig, benchmark, require
from threadgate.telemetry.gauges import QUERY as GAUGES

SMALL = {"sizes": [2000], "seconds": 0.02}
_CLAIMS = {"reviewer": {"roles": "finance"}, "admin": {"permissions": "tenant:admin"}}
# PostgreSQL may settle on one plan after a statement's fifth use on each connection.
_WARM_UP = 30


@benchmark("scale")
@click.option(
    "--threads",
    "sizes",
    type=click.IntRange(SMALLEST + 1),
    multiple=True,
    default=[100_000, 1_000_000],
    help="Repeat it for several. Each is compared with 1,000.",
)
@click.option("--seconds", type=click.FloatRange(0), default=0.5, help="For each figure.")
async def run(rig: Rig, sizes: list[int], seconds: float) -> None:
    """Search, inbox, audit, usage, metrics and claiming a run, for an ordinary user and for a heavy one."""
    with rig.gateway(compaction_share=0) as gateway:  # its walk over all threads would disturb some figures only
        url, meter, filled, baseline = gateway.database_url, Meter(rig, gateway), 0, dict[str, float]()
        for size in sorted({SMALLEST, *sizes}):
            populate(url, filled, size)
            filled = size
            async with users_of(gateway) as people, await psycopg.AsyncConnection.connect(url, autocommit=True) as conn:
                for name, operation in _operations(people, conn).items():
                    await durations(operation, times=_WARM_UP)
                    figures = await meter.repeat([operation], times=5, seconds=seconds)
                    ratio = figures["p50_ms"] / baseline.setdefault(name, figures["p50_ms"])
                    shown = {key: figures[key] for key in ("p50_ms", "gateway_cpu_ms", "postgres_cpu_ms")}
                    rig.report(name, threads=size, ratio=ratio, **shown)


def _operations(people: Users, conn: psycopg.AsyncConnection) -> dict[str, Operation]:
    async def claim() -> None:
        async with conn.transaction(force_rollback=True):
            require((await conn.execute(CLAIM)).rowcount == 1, "No run was claimed.")

    admin = people.one("admin", "big", **_CLAIMS["admin"])
    return {
        **{f"{whose}: {one.name}": _asking(people, one) for whose, some in QUESTIONS.items() for one in some},
        "/metrics": lambda: admin.send("GET", "/metrics"),
        "the statement that /metrics caches": lambda: conn.execute(GAUGES),
        "claiming a run": claim,
    }


def _asking(people: Users, question: Question) -> Operation:
    send = people.one(question.user, question.tenant, **_CLAIMS.get(question.user, {})).send
    if question.path.startswith("/threads/"):
        return functools.partial(send, "POST", question.path, question.options)
    return functools.partial(send, "GET", f"{question.path}?{urlencode(question.options)}")
