"""One tenant's turns while others send all the background runs that the gateway will take."""

import asyncio
from collections import Counter
from itertools import product
from typing import Any

import click

from benchmarks.client import User, said, users_of
from benchmarks.meter import durations, percentiles
from benchmarks.rig import COUNT, Rig, benchmark, require, sql

SMALL = {"seconds": 3, "flooders": [2]}
_FLOODS = {
    "runs that wait 5 s": {"assistant_id": "job", "input": {"seconds": 5}},
    "runs that compute": {"assistant_id": "chat", "input": said()},
}
_PAUSE_SECONDS = 0.02
_AFTER_REFUSAL_SECONDS = 0.1


@benchmark("flood")
@click.option("--seconds", type=COUNT, default=20, help="Alone, and then again beside each flood.")
@click.option("--connections", type=COUNT, default=16, help="Of each flooding tenant.")
@click.option("--flooders", type=COUNT, multiple=True, default=[1, 2, 8], help="Flooding tenants. May be repeated.")
@click.option("--slots", type=COUNT, help="THREADGATE_MAX_RUNS_PER_PROCESS.")
async def run(rig: Rig, seconds: int, connections: int, flooders: tuple[int, ...], slots: int | None) -> None:
    """One tenant's p99 while others flood the queue, against its p99 alone."""
    for count, (name, body) in product(flooders, _FLOODS.items()):
        with rig.gateway(**({"max_runs_per_process": slots} if slots else {})) as gateway:
            async with users_of(gateway) as people:
                (quiet,) = await people.chats(1)
                alone = percentiles(await durations(quiet.turn, seconds=seconds, pause=_PAUSE_SECONDS))
                answers, loud = Counter[int](), [people.one("loud", f"flooder-{number}") for number in range(count)]
                async with asyncio.TaskGroup() as group:
                    senders = [group.create_task(_flood(user, body, answers)) for user in loud * connections]
                    beside = percentiles(await durations(quiet.turn, seconds=seconds, pause=_PAUSE_SECONDS))
                    for sender in senders:
                        sender.cancel()
            runs = dict(sql(gateway.database_url, "SELECT status, count(*) FROM runs GROUP BY 1"))
        rig.report("turn alone", **alone)
        rig.report(
            f"turn beside {name}",
            flooders=count,
            **beside,
            p99_ratio=beside["p99_ms"] / alone["p99_ms"],
            accepted=answers[200],
            refused=answers[429],
            running_at_end=runs.get("running", 0),
            queued_at_end=runs.get("pending", 0),
        )


async def _flood(user: User, body: dict[str, Any], answers: Counter[int]) -> None:
    while True:
        response = await user.open("POST", "/runs", body)
        content = await response.read()
        require(response.status in (200, 429), f"A run was answered {response.status}: {content[:300]!r}")
        answers[response.status] += 1
        if response.status == 429:
            await asyncio.sleep(_AFTER_REFUSAL_SECONDS)
