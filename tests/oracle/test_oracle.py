"""A few fixed seeds. `python -m tests.oracle` runs many, and replays one."""

from collections import Counter

import pytest

from tests.oracle.scenario import play_all

SEEDS = range(301, 310)  # others than those with which `make soak` starts
# Without these, a gateway that refused everything would pass.
MUST_HAPPEN = ["pay", "approved interrupt", "answered", "rejected", "copied", "replayed"]


def test_random_requests_break_no_promise(tmp_path, new_database):
    results = list(play_all(SEEDS, tmp_path, new_database()))
    if broken := [str(result) for result in results if result.violations]:
        pytest.fail("\n\n".join(broken), pytrace=False)
    counts = sum((result.counts for result in results), Counter())
    assert [name for name in MUST_HAPPEN if not counts[name]] == [], counts
