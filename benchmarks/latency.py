"""Turns with a distant database."""

import click
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from benchmarks.client import users_of
from benchmarks.meter import Meter, durations, percentiles
from benchmarks.proxy import delayed
from benchmarks.rig import COUNT, Rig, benchmark

SMALL = {"users": 4, "seconds": 1}


@benchmark("latency")
@click.option("--milliseconds", type=click.FloatRange(0), default=2, help="Added to each round trip.")
@click.option("--users", type=COUNT, default=32)
@click.option("--seconds", type=COUNT, default=10, help="For each figure.")
async def run(rig: Rig, milliseconds: float, users: int, seconds: int) -> None:
    """Turns through a proxy in front of PostgreSQL, without and with a delay."""
    for added in (0.0, milliseconds):
        direct = rig.new_database()
        with delayed(int(str(conninfo_to_dict(direct)["port"])), added) as port:
            url = make_conninfo(direct, port=port)
            async with await psycopg.AsyncConnection.connect(url, autocommit=True) as conn:
                trips = await durations(lambda conn=conn: conn.execute("SELECT 1"), times=200)
            rig.report("round trip", added_ms=added, **percentiles(trips))
            with rig.gateway(url) as gateway:
                async with users_of(gateway) as people:
                    for count in dict.fromkeys((users, 1)):
                        turns = [chat.turn for chat in await people.chats(count)]
                        figures = await Meter(rig, gateway).repeat(turns, seconds=seconds)
                        rig.report("turn", added_ms=added, users=count, **figures)
