"""What one process holds."""

import asyncio
import time

import click

from benchmarks.client import Users, users_of
from benchmarks.meter import Figures, Meter, durations, percentiles
from benchmarks.rig import COUNT, Rig, benchmark, require, sql, until

SMALL = {"streams": 100, "waiting": 20, "runs": 200, "seconds": 1}
_AT_ONCE = 50
_READINGS = 10
_USERS = 20


@benchmark("capacity")
@click.option("--streams", type=COUNT, default=5000)
@click.option("--waiting", type=COUNT, default=1000, help="Runs that wait inside a node, as for a slow model.")
@click.option("--runs", type=click.IntRange(0), default=100_000, help="Turns to watch memory over. 0 skips that.")
@click.option("--seconds", type=COUNT, default=10, help="How long each state is watched.")
async def run(rig: Rig, streams: int, waiting: int, runs: int, seconds: int) -> None:
    """Memory when idle, with many open streams and waiting runs, and over many runs."""
    for kind, route in {"run streams": "runs/{run_id}/stream", "thread feeds": "stream"}.items():
        with rig.gateway(max_streams_per_user=streams + 1) as gateway:
            async with users_of(gateway) as people:
                meter = Meter(rig, gateway)
                rig.report("idle", **await _at_rest(meter, people, seconds))
                user, paths = people.one(), []
                for _ in range(waiting):
                    thread = f"/threads/{await user.new_thread()}"
                    body = {"assistant_id": "job", "input": {"seconds": 3000}}
                    paths.append(f"{thread}/{route.format(**await user.json('POST', f'{thread}/runs', body))}")
                running = "SELECT count(*) FROM runs WHERE status = 'running'"
                await until(lambda url=gateway.database_url, query=running: sql(url, query) == [(waiting,)])
                opened = []
                for start in range(0, streams, _AT_ONCE):
                    numbers = range(start, min(start + _AT_ONCE, streams))
                    opened += await asyncio.gather(*(user.open("GET", paths[n % waiting]) for n in numbers))
                figures = await _at_rest(meter, people, seconds)
                require(all(one.ok and not one.closed for one in opened), "A stream was refused or closed.")
                rig.report(f"{kind} and waiting runs", streams=streams, waiting=waiting, **figures)
                for response in opened:
                    response.close()
    if runs:
        await _over_many_runs(rig, runs)


async def _at_rest(meter: Meter, people: Users, seconds: int) -> Figures:
    """Memory, the cores that doing nothing takes, and what is left for a chat."""
    before, began = meter.cpu_seconds(), time.perf_counter()
    await asyncio.sleep(seconds)
    after, elapsed = meter.cpu_seconds(), time.perf_counter() - began
    figures = {"megabytes": meter.gateway_megabytes()}
    figures |= {f"{who}_cores": (after[who] - before[who]) / elapsed for who in ("gateway", "postgres")}
    (chat,) = await people.chats(1)
    turns = percentiles(await durations(chat.turn, seconds=seconds / 2))
    return figures | {f"turn_{name}": value for name, value in turns.items()}


async def _over_many_runs(rig: Rig, runs: int) -> None:
    with rig.gateway() as gateway:
        async with users_of(gateway) as people:
            meter, done = Meter(rig, gateway), 0
            turns = [chat.turn for chat in await people.chats(_USERS)]
            while done < runs:
                figures = await meter.repeat(turns, times=max(1, runs // _READINGS // _USERS))
                done += int(figures["samples"])
                rig.report("memory", runs=done, megabytes=meter.gateway_megabytes(), per_second=figures["per_second"])
