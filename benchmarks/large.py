"""Long threads, large states and wide graphs."""

import functools
from collections.abc import Awaitable

import click
import orjson

from benchmarks.client import User, said, users_of
from benchmarks.meter import Meter
from benchmarks.project.graphs import words
from benchmarks.rig import COUNT, Rig, benchmark, require, sql

SMALL = {"turns": 20, "kilobytes": 50, "width": 10, "times": 3}
_EARLY_TURN = 10


@benchmark("large")
@click.option("--turns", type=COUNT, default=1000, help="The length of the long thread.")
@click.option("--kilobytes", type=COUNT, default=1000, help="The size of the large state.")
@click.option("--width", type=COUNT, default=100, help="Branches of the fan-out.")
@click.option("--times", type=COUNT, default=20, help="Samples for each figure.")
async def run(rig: Rig, turns: int, kilobytes: int, width: int, times: int) -> None:
    """A long thread and its deep history, a large state, and a wide fan-out."""
    with rig.gateway() as gateway:
        async with users_of(gateway) as people:
            user, meter = people.one(), Meter(rig, gateway)
            await _fan_out(rig, meter, user, width, times)
            for shape, document in documents(kilobytes).items():
                await _large_state(rig, meter, user, shape, document, times)
            await _long_thread(rig, meter, user, gateway.database_url, turns, times)


def documents(kilobytes: int) -> dict[str, object]:
    """About that much JSON, as one string and as many small objects."""
    text = " ".join(words("document", 200 * kilobytes))[: 1000 * kilobytes]
    records = [{"id": at, "text": text[at : at + 66], "done": False} for at in range(0, len(text), 100)]
    return {"text": text, "records": records}


async def _fan_out(rig: Rig, meter: Meter, user: User, width: int, times: int) -> None:
    async def fan_out() -> None:
        state = orjson.loads(await user.run(await user.new_thread(), "fan_out", {"width": width}))
        require(len(state["results"]) == width, "A branch is missing.")

    await fan_out()
    rig.report("fan-out", width=width, **await meter.repeat([fan_out], times))


async def _large_state(rig: Rig, meter: Meter, user: User, shape: str, document: object, times: int) -> None:
    thread_id = await user.new_thread()
    operations = {
        "run that writes": lambda: user.run(thread_id, "job", {"document": document}),
        "run that keeps": lambda: user.run(thread_id, "job", {"seconds": 0}),
        "state with": lambda: user.send("GET", f"/threads/{thread_id}/state"),
    }
    size = len(orjson.dumps(document))
    for name, operation in operations.items():
        rig.report(f"{name} large {shape}", bytes=size, **await meter.repeat([operation], times))


async def _long_thread(rig: Rig, meter: Meter, user: User, url: str, turns: int, times: int) -> None:
    thread_id = await user.converse(_EARLY_TURN)

    def streamed_turn() -> Awaitable[float]:
        return user.stream(thread_id, "chat", said(), "values")

    rig.report("short thread, turn with values", turns=_EARLY_TURN, **await meter.repeat([streamed_turn], times))
    for _ in range(turns - _EARLY_TURN - times):
        await user.run(thread_id, "chat", said())
    operations = {
        "turn": lambda: user.run(thread_id, "chat", said()),
        "turn with values": streamed_turn,
        "turn of 40 streamed tokens": lambda: user.stream(thread_id, "tokens", said(), "messages-tuple"),
        "state": lambda: user.send("GET", f"/threads/{thread_id}/state"),
        "thread": lambda: user.send("GET", f"/threads/{thread_id}"),
    }
    for name, operation in operations.items():
        rig.report(f"long thread, {name}", turns=turns, **await meter.repeat([operation], times))
    query = "SELECT checkpoint_id FROM checkpoints WHERE thread_id = %(id)s ORDER BY 1"
    ids = [row[0] for row in sql(url, query, {"id": thread_id})]
    for depth, before in {"newest": ids[-1], "oldest": ids[10]}.items():
        page = functools.partial(user.send, "POST", f"/threads/{thread_id}/history", {"limit": 10, "before": before})
        rig.report(f"long thread, {depth} history page", turns=turns, **await meter.repeat([page], times))
