import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.helpers import PROJECT, Effects, free_port
from tests.soak.checker import find_violations, summarise
from tests.soak.faults import inflict
from tests.soak.users import Progress, converse
from threadgate.db.local import LocalPostgres
from threadgate.testing import GatewayProcess

USERS = 24


async def soak(postgres, replicas, runs, faults, seed):
    progress = Progress(runs, faults)
    users = [asyncio.create_task(converse(replicas, progress, f"{seed}-{number}")) for number in range(USERS)]
    inflicted = await asyncio.to_thread(inflict, postgres, replicas, progress, seed)
    return [turn for turns in await asyncio.gather(*users) for turn in turns], inflicted


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    for name, default in (("runs", 10_000), ("faults", 100), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, started = parser.parse_args(), time.monotonic()
    with ExitStack() as stack:
        home, folder = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        postgres = stack.enter_context(LocalPostgres(home, port=free_port()))
        config = folder / "langgraph.json"
        config.write_text(json.dumps({"dependencies": [str(PROJECT)], "graphs": {"steps": "jobs:steps"}}))
        replicas = [
            stack.enter_context(GatewayProcess(config, postgres.url(), {"EFFECTS": str(folder)})) for _ in range(3)
        ]
        # The bound on the whole: a soak that hangs has found a run that never ends.
        limit = 120 + 30 * options.faults + options.runs / 5
        work = soak(postgres, replicas, options.runs, options.faults, options.seed)
        turns, faults = asyncio.run(asyncio.wait_for(work, limit))
        violations = find_violations(postgres.url(), replicas, turns, Effects(folder))
        report = {
            "seed": options.seed,
            "seconds": round(time.monotonic() - started),
            "faults": Counter(faults),
            **summarise(postgres.url(), turns, Effects(folder)),
            "violations": len(violations),
        }
    print(*violations[:20], json.dumps(report), sep="\n")
    return bool(violations)


sys.exit(main())
