import argparse
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from psycopg.conninfo import make_conninfo

from tests.helpers import free_port, sql
from tests.oracle.scenario import play_all
from threadgate.db.local import LocalPostgres

BATCH = 20  # scenarios for each server, which builds all their graphs again after every kill


def results(seeds, quorum):
    with (
        tempfile.TemporaryDirectory() as home,
        LocalPostgres(Path(home), port=free_port(), durable=False) as postgres,
    ):
        for start in range(0, len(seeds), BATCH):
            sql(postgres.url(), f"CREATE DATABASE oracle_{start}")
            url = make_conninfo(postgres.url(), dbname=f"oracle_{start}")
            with tempfile.TemporaryDirectory() as folder:
                yield from play_all(seeds[start : start + BATCH], Path(folder), url, quorum)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.oracle")
    parser.add_argument("--scenarios", type=int, default=200, help="with 1, its steps are printed in any case")
    parser.add_argument("--seed", type=int, default=1, help="of the first scenario; the others count up from it")
    parser.add_argument("--no-quorum", action="store_true", help="generate no policy that takes two people")
    parser.add_argument("--verbose", action="store_true", help="print the steps of every scenario with a violation")
    options, started = parser.parse_args(), time.monotonic()
    counts, seeds_by_kind = Counter(), defaultdict(list)
    for result in results(range(options.seed, options.seed + options.scenarios), not options.no_quorum):
        counts += result.counts
        kinds = {kind for kind, _ in result.violations}
        if options.scenarios == 1 or kinds - seeds_by_kind.keys() or (kinds and options.verbose):
            print(result, end="\n\n", flush=True)
        for kind in kinds:
            seeds_by_kind[kind].append(result.plan.seed)
    for kind, seeds in sorted(seeds_by_kind.items()):
        print(f"{len(seeds):4} x {kind}: seeds {' '.join(map(str, seeds[:12]))}")
    if seeds_by_kind:
        print(f"To replay one: {parser.prog} --scenarios 1 --seed SEED{' --no-quorum' * options.no_quorum}")
    report = {"seed": options.seed, "scenarios": options.scenarios, "seconds": round(time.monotonic() - started)}
    print(json.dumps(report | dict(sorted(counts.items())) | {"kinds_of_violation": len(seeds_by_kind)}))
    return bool(seeds_by_kind)


if __name__ == "__main__":
    sys.exit(main())
