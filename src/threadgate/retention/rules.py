"""When a thread expires. The most specific rule wins: the thread's, its tenant's, its graph's, then the default."""

import math
from typing import Any

from threadgate.encoding import dumps
from threadgate.project.manifest import TtlSection
from threadgate.project.policy import Policy, RetentionPolicy

_DAY = 24 * 3600
_NEVER = 10**10  # seconds, and still a date


def _rule(key: str) -> str:
    paths = (f"'tenants', tenant_id, '{key}'", f"'graphs', graph_id, '{key}'", f"'default', '{key}'")
    return f"coalesce({', '.join(f'%(rules)s::jsonb #>> ARRAY[{path}]' for path in paths)})"


CLOSED = "coalesce(closed_at = updated_at, false)"
# For a row of `threads`: the seconds without activity after which each rule applies to it.
RULE = f"""LATERAL (SELECT
    coalesce(ttl_minutes * 60, {_rule("idle")}::float8) AS idle,
    coalesce(ttl_strategy, {_rule("strategy")}) AS strategy,
    CASE WHEN {CLOSED} THEN {_rule("closed")}::float8 END AS closed
) AS rule"""
# With RULE and `activity_of`: the rule that has run out, if any.
DUE = """CASE
    WHEN active_at + make_interval(secs => rule.closed) <= now() THEN 'closed'
    WHEN active_at + make_interval(secs => rule.idle) <= now() THEN CASE
        WHEN rule.strategy = 'delete' THEN 'idle' WHEN pruned_for IS DISTINCT FROM active_at THEN 'keep_latest'
    END
END"""
# For a row of `approvals` whose thread has been deleted: whether policy has stopped keeping it. A thread's own TTL is
# its owner's to set, and so has no say.
RECORD_IS_DUE = f"""coalesce(decided_at, created_at) + make_interval(secs => coalesce(
    CASE WHEN {_rule("strategy")} = 'delete' THEN {_rule("idle")} END, {_rule("closed")}
)::float8) <= now()"""


class Rules:
    def __init__(self, policy: Policy, ttl: TtlSection) -> None:
        default = _in_seconds(policy.retention)
        if ttl.default_ttl:
            default = {"idle": min(ttl.default_ttl * 60, _NEVER), "strategy": ttl.strategy} | default
        tenants = {name: _in_seconds(tenant.retention) for name, tenant in policy.tenants.items()}
        graphs = {name: _in_seconds(graph.retention) for name, graph in policy.graphs.items()}
        self.parameter = {"rules": dumps({"default": default, "tenants": tenants, "graphs": graphs}).decode()}
        budgets = {None: policy.retention} | {name: tenant.retention for name, tenant in policy.tenants.items()}
        # In bytes, by tenant. None is all tenants together.
        self.budgets: dict[str | None, float] = {
            name: rules.budget_megabytes * 10**6
            for name, rules in budgets.items()
            if rules.budget_megabytes not in (None, math.inf)
        }
        # Otherwise only threads with a TTL of their own expire.
        self.cover_all_threads = any([default, *tenants.values(), *graphs.values(), self.budgets])


def _in_seconds(retention: RetentionPolicy) -> dict[str, Any]:
    rules: dict[str, Any] = {}
    if retention.idle_days:
        rules |= {"idle": min(retention.idle_days * _DAY, _NEVER), "strategy": retention.strategy}
    if retention.closed_days:
        rules["closed"] = min(retention.closed_days * _DAY, _NEVER)
    return rules
