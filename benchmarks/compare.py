"""Threadgate beside the hand-written app of baseline.py, on the same graphs and load."""

import asyncio
import base64
import functools
import random
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import click

from benchmarks.client import Chat, User, said, users_of
from benchmarks.meter import Figures, Meter, Operation
from benchmarks.project.graphs import words
from benchmarks.rig import COUNT, Rig, benchmark, free_port, is_listening, until
from threadgate.testing.process import GatewayProcess

SMALL = {"turns": 3, "kilobytes": 20, "seconds": 0.2, "rounds": 1}
_TURNS_ON_A_LARGE_THREAD = 10


@dataclass(frozen=True)
class Workload:
    users: int
    # Gives one user a thread, and returns what they then do again and again.
    prepare: Callable[[User], Awaitable[Operation]]
    # Whether it can go on for a set time. Otherwise each server takes the same number of turns on a growing thread.
    is_steady: bool = False


def workloads(turns: int, kilobytes: int) -> dict[str, Workload]:
    def on_a_thread(graph: str, first: Any, later: Callable[[], Any], mode: str | None = None) -> Workload:
        async def prepare(user: User) -> Operation:
            thread_id = await user.new_thread()
            await user.run(thread_id, graph, first)
            if mode:
                return lambda: user.stream(thread_id, graph, later(), mode)
            return lambda: user.run(thread_id, graph, later())

        return Workload(4, prepare)

    async def short_chat(user: User) -> Operation:
        return Chat(user).turn

    history = [
        {"type": kind, "content": " ".join(words(f"{turn}{kind}", length))}
        for turn in range(turns)
        for kind, length in (("human", 8), ("ai", 120))
    ]
    picture = base64.b64encode(random.Random(0).randbytes(1000 * kilobytes)).decode()
    attached = [{"type": "human", "content": [{"type": "image", "mime_type": "image/png", "base64": picture}]}]
    chosen = {
        "short chats": Workload(32, short_chat, is_steady=True),
        "long chat": on_a_thread("chat", {"messages": history}, said),
        "long chat, streamed": on_a_thread("chat", {"messages": history}, said, "values"),
        "long chat in a subgraph": on_a_thread("nested_chat", {"messages": history}, said),
        "chat with a picture": on_a_thread("chat", {"messages": attached}, said, "values"),
    }
    for part in ("files", "window", "text", "outline"):
        change = functools.partial(dict, part=part, count=1)
        chosen[f"large {part}"] = on_a_thread("notebook", {"part": part, "count": kilobytes}, change)
    return chosen


@benchmark("compare")
@click.option("--turns", type=COUNT, default=200, help="The length of a long chat.")
@click.option("--kilobytes", type=COUNT, default=1000, help="The size of a picture, and of each large value.")
@click.option("--seconds", type=click.FloatRange(0), default=3, help="For each round of short chats.")
@click.option("--rounds", type=COUNT, default=3, help="The servers take turns, and the median counts.")
async def run(rig: Rig, turns: int, kilobytes: int, seconds: float, rounds: int) -> None:
    """Turns a second and WAL, against a hand-written app. "Cold" is a gateway that never has the thread in memory."""
    with ExitStack() as stack:
        servers = {
            "threadgate": stack.enter_context(rig.gateway()),
            "cold": stack.enter_context(rig.gateway(thread_cache_bytes=0)),
            "hand_written": stack.enter_context(_hand_written(rig)),
        }
        await until(lambda: is_listening(servers["hand_written"].port))
        for title, workload in workloads(turns, kilobytes).items():
            taken = [
                {name: await _measure(rig, server, workload, seconds) for name, server in servers.items()}
                for _ in range(rounds)
            ]
            speed, wal = (
                {name: statistics.median(one[name][figure] for one in taken) for name in servers}
                for figure in ("per_second", "wal_bytes")
            )
            rig.report(
                title,
                **{f"{name}_per_second": one for name, one in speed.items()},
                ratio=speed["threadgate"] / speed["hand_written"],
                cold_ratio=speed["cold"] / speed["hand_written"],
                **{f"{name}_wal_bytes": one for name, one in wal.items()},
            )


async def _measure(rig: Rig, server: GatewayProcess, workload: Workload, seconds: float) -> Figures:
    async with users_of(server) as people:
        operations = await asyncio.gather(*(workload.prepare(people.one(f"user-{n}")) for n in range(workload.users)))
        await asyncio.gather(*(operation() for operation in operations))
        amount = {"seconds": seconds} if workload.is_steady else {"times": _TURNS_ON_A_LARGE_THREAD}
        return await Meter(rig, server).repeat(operations, **amount)


@contextmanager
def _hand_written(rig: Rig) -> Iterator[GatewayProcess]:
    """It stands in a gateway's place, with that gateway's database and tokens."""
    server = rig.gateway()
    server.port = free_port()
    command = [sys.executable, "-m", "uvicorn", "benchmarks.baseline:app", "--no-access-log", f"--port={server.port}"]
    with subprocess.Popen([*command, "--log-level=warning"], env=server.environment) as server.process:
        try:
            yield server
        finally:
            server.process.terminate()
