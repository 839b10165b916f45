"""Chat turns."""

from contextlib import ExitStack

import click

from benchmarks.client import users_of
from benchmarks.meter import Meter, percentiles
from benchmarks.rig import COUNT, Rig, benchmark, sql, until

SMALL = {"users": 4, "seconds": 1}


@benchmark("turns")
@click.option("--users", type=COUNT, default=32)
@click.option("--seconds", type=COUNT, default=10, help="For each figure.")
@click.option("--workers", type=COUNT, default=1, help="Processes of the replica that gets the requests.")
@click.option("--split", is_flag=True, help="That replica only serves the API, and a second one runs the graphs.")
async def run(rig: Rig, users: int, seconds: int, workers: int, split: bool) -> None:
    """Turns a second, first token, and the CPU and WAL of a turn."""
    with ExitStack() as stack:
        api_only = {"max_runs_per_process": 0} if split else {}
        gateways = [stack.enter_context(rig.gateway(None, workers, **api_only))]
        if split:
            gateways.append(stack.enter_context(rig.gateway(gateways[0].database_url)))
        # Connections stay with the process that accepted them, so all must be up before the first is made.
        everyone = workers + split
        await until(lambda: sql(gateways[0].database_url, "SELECT count(*) FROM workers") == [(everyone,)])
        meter, layout = Meter(rig, *gateways), {"workers": workers, "split": split}
        async with users_of(gateways[0]) as people:
            for count in dict.fromkeys((users, 1)):
                chats = await people.chats(count)
                figures = await meter.repeat([chat.turn for chat in chats], seconds=seconds)
                rig.report("turn", users=count, **layout, **figures)
                chats = await people.chats(count)
                figures = await meter.repeat([chat.streamed_turn for chat in chats], seconds=seconds)
                rig.report("turn of 40 streamed tokens", users=count, **layout, **figures)
                waits = percentiles(wait for chat in chats for wait in chat.first_tokens)
                rig.report("first token", users=count, **layout, **waits)
