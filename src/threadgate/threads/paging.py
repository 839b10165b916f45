"""SQL that makes PostgreSQL read a page in the order of an index, and then stop.

It expects the average user's handful of rows, and would as soon sort them all. For the user who has a hundred thousand,
that plan reads every one.
"""

from collections.abc import Iterable


def unseen(name: str, kind: str = "text") -> str:
    """Hides a parameter from the planner, so that it makes one plan for all callers, and keeps it."""
    return f"(SELECT %({name})s::{kind})"


def unestimated(conditions: Iterable[str]) -> str:
    """Joins conditions in a form that the planner takes to pass half of the rows, and that no index can serve."""
    return f"coalesce({' AND '.join(conditions)}, false)"


TENANT, USER = unseen("tenant_id"), unseen("user_id")
# The order before it must be exactly an index's, so ties are kept for an outer query to break. An unseen limit counts
# as a tenth of the rows, however few the planner expects.
FIRST_ROWS = f"FETCH FIRST {unseen('end', 'bigint')} ROWS WITH TIES"
