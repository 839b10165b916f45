"""Reads, and claiming a run, as the tables grow."""

import functools
from contextlib import AsyncExitStack
from urllib.parse import urlencode

import click
import psycopg

from benchmarks.client import Users, users_of
from benchmarks.meter import Figures, Meter, Operation, durations
from benchmarks.population import CLAIM, QUESTIONS, SMALLEST, Question, populate
from benchmarks.rig import Rig, benchmark, require, sql
from threadgate.db.functions import versioned
from threadgate.observability.gauges import QUERY as GAUGES

SMALL = {"sizes": [2000], "seconds": 0.02}
_CLAIMS = {"reviewer": {"roles": "finance"}, "admin": {"permissions": "tenant:admin"}}
# PostgreSQL may settle on one plan after a statement's fifth use on each connection.
_WARM_UP = 30
_ROUNDS = 3


@benchmark("scale")
@click.option(
    "--threads",
    "sizes",
    type=click.IntRange(SMALLEST + 1),
    multiple=True,
    default=[100_000, 1_000_000],
    help="Repeat it for several. Each is compared with 1,000.",
)
@click.option("--seconds", type=click.FloatRange(0), default=0.2, help="Of each round. The best of three counts.")
async def run(rig: Rig, sizes: list[int], seconds: float) -> None:
    """Search, inbox, audit, usage, metrics and claiming a run, for an ordinary user and for a heavy one."""
    ladder, databases = sorted({SMALLEST, *sizes}), list[str]()
    with rig.gateway() as migrating:
        url = migrating.database_url
    for start, end in zip([0, *ladder], ladder, strict=False):
        databases.append(url := rig.new_database(url))
        populate(url, start, end)
    sql(url, "CHECKPOINT")
    async with AsyncExitStack() as stack:
        meters, operations = {}, {}
        for size, url in zip(ladder, databases, strict=True):
            gateway = stack.enter_context(rig.gateway(url))
            people = await stack.enter_async_context(users_of(gateway))
            conn = await stack.enter_async_context(await psycopg.AsyncConnection.connect(url, autocommit=True))
            meters[size], operations[size] = Meter(rig, gateway), _operations(people, conn)
        for name in operations[SMALLEST]:
            best = await _in_turns({size: (meters[size], operations[size][name]) for size in ladder}, seconds)
            for size, figures in best.items():
                shown = {key: figures[key] for key in ("p50_ms", "gateway_cpu_ms", "postgres_cpu_ms")}
                rig.report(name, threads=size, ratio=figures["p50_ms"] / best[SMALLEST]["p50_ms"], **shown)


async def _in_turns(by_size: dict[int, tuple[Meter, Operation]], seconds: float) -> dict[int, Figures]:
    """The sizes take turns, so that a busy moment of the machine does not pass for growth."""
    rounds: dict[int, list[Figures]] = {size: [] for size in by_size}
    for _, operation in by_size.values():
        await durations(operation, times=_WARM_UP)
    for _ in range(_ROUNDS):
        for size, (meter, operation) in by_size.items():
            rounds[size].append(await meter.repeat([operation], times=3, seconds=seconds))
    return {size: min(some, key=lambda figures: figures["p50_ms"]) for size, some in rounds.items()}


def _operations(people: Users, conn: psycopg.AsyncConnection) -> dict[str, Operation]:
    async def claim() -> None:
        async with conn.transaction(force_rollback=True):
            require((await conn.execute(versioned(CLAIM))).rowcount == 1, "No run was claimed.")

    admin = people.one("admin", "big", **_CLAIMS["admin"])
    return {
        **{f"{whose}: {one.name}": _asking(people, one) for whose, some in QUESTIONS.items() for one in some},
        "/metrics, which paces its scrapers": lambda: admin.send("GET", "/metrics"),
        "the statement that /metrics caches": lambda: conn.execute(GAUGES),
        "claiming a run": claim,
    }


def _asking(people: Users, question: Question) -> Operation:
    send = people.one(question.user, question.tenant, **_CLAIMS.get(question.user, {})).send
    if question.path.startswith("/threads/"):
        return functools.partial(send, "POST", question.path, question.options)
    return functools.partial(send, "GET", f"{question.path}?{urlencode(question.options)}")
