import asyncio
import os
import time
from pathlib import Path

from langgraph.graph import START, StateGraph


def record(tag, what):
    """Leave a trace outside the database, as a payment would."""
    with (Path(os.environ["EFFECTS"]) / str(tag)).open("a") as file:
        file.write(f"{what} {os.getpid()}\n")


def is_held(tag):
    return (Path(os.environ["EFFECTS"]) / f"{tag}.hold").exists()


async def wait_while_held(tag):
    while is_held(tag):
        await asyncio.sleep(0.02)


def block_while_held(tag):
    while is_held(tag):
        time.sleep(0.02)


def line(state, *nodes, **options):
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    context_schema = options.pop("context_schema", None)
    return StateGraph(state, context_schema).add_sequence(nodes).add_edge(START, first).compile(**options)
