"""The token budgets, which are checked when a run is accepted and again when it leaves the queue."""

import asyncio
from typing import Any

from threadgate.db.pool import Database
from threadgate.encoding import dumps
from threadgate.errors import QuotaExceeded
from threadgate.project.policy import Policy, Quota
from threadgate.worker.spec import RunSpec

_LONGEST_PAUSE_SECONDS = 5


def quotas_for(policy: Policy, spec: RunSpec, *, tokens_only: bool) -> dict[Quota, int]:
    if any(decision.drops for decision in spec.decisions):
        return {}  # refusing work must not wait for a quota
    limits = policy.limits_of(spec.caller.tenant_id)
    return {name: most for name, most in limits.items() if "tokens" in name} if tokens_only else limits


def quota_error(refusal: dict[str, Any]) -> QuotaExceeded:
    """Make the error for a `refusal` from the SQL function `exceeded_quota`."""
    detail = f"The quota {refusal['quota']} of {refusal['allowed']} is used up."
    return QuotaExceeded(detail, retry_after=int(refusal["retry_after"]))


async def require_tokens_left(db: Database, policy: Policy, spec: RunSpec) -> None:
    """Raise QuotaExceeded if a token budget is used up.

    Near a budget's end it waits for the runs ahead, or a batch that left the queue together would all pass.
    """
    budgets = quotas_for(policy, spec, tokens_only=True)
    while budgets:
        (row,) = await db.fetch(
            "SELECT exceeded_quota(%(tenant_id)s, %(user_id)s, %(budgets)s::jsonb) AS refusal,"
            " runs_spending_budget(%(run_id)s, %(budgets)s::jsonb) AS ahead",
            spec.caller.key() | {"run_id": spec.run_id, "budgets": dumps(budgets).decode()},
        )
        if row["refusal"]:
            raise quota_error(row["refusal"])
        if not row["ahead"] or spec.calling_run_id:  # the run that started it may be one of them, and waiting
            return
        await asyncio.sleep(min(0.25 * row["ahead"], _LONGEST_PAUSE_SECONDS))
