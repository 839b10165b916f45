"""A few fixed seeds. `python -m tests.oracle` runs many, and replays one."""

from collections import Counter

import pytest

from tests.oracle.scenario import play_all

SCENARIOS = 6
# Without these, a gateway that refused everything would pass.
MUST_HAPPEN = ["pay", "approved interrupt", "answered", "rejected", "copied", "replayed"]


@pytest.mark.parametrize("first_seed", [1, 13, 19])
def test_random_requests_break_no_promise(first_seed, tmp_path, new_database):
    results = list(play_all(range(first_seed, first_seed + SCENARIOS), tmp_path, new_database()))
    if broken := [str(result) for result in results if result.violations]:
        pytest.fail("\n\n".join(broken), pytrace=False)
    counts = sum((result.counts for result in results), Counter())
    assert [name for name in MUST_HAPPEN if not counts[name]] == [], counts
