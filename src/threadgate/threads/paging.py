"""SQL that makes PostgreSQL read a page in the order of an index, and then stop.

It expects the average user's handful of rows, and would as soon sort them all. For the user who has a hundred thousand,
that plan reads every one.
"""

from collections.abc import Iterable

# The order before it must be exactly an index's, so ties are kept for an outer query to break. A limit that the planner
# cannot see counts as a tenth of the rows, however few it expects.
FIRST_ROWS = "FETCH FIRST (SELECT %(end)s::bigint) ROWS WITH TIES"


def unestimated(conditions: Iterable[str]) -> str:
    """All of the conditions, in a form that is taken to pass half of the rows, and that no index can serve."""
    return f"coalesce({' AND '.join(conditions)}, false)"
