"""The first half of a sweep: finds the threads that a rule applies to, and marks them. It deletes nothing."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.retention.rules import CLOSED, DUE, RULE, Rules

_PAGE = 500
_RIPE = "marked_at + make_interval(secs => %(grace)s) <= now()"


@dataclass(slots=True)
class Findings:
    # By rule: the threads whose grace period is over, and those still in it.
    ripe: Counter[str] = field(default_factory=Counter)
    waiting: Counter[str] = field(default_factory=Counter)
    # By cause: the threads that a rule applies to, but that may not be taken.
    kept: Counter[str] = field(default_factory=Counter)


class Marker:
    def __init__(self, db: Database, rules: Rules | None, grace_seconds: float, pause_seconds: float) -> None:
        """Without `rules`, threads that have no TTL of their own are left as they are."""
        self._db, self._grace, self._pause = db, grace_seconds, pause_seconds
        self._parameters: dict[str, Any] = rules.parameter if rules else {"rules": "{}"}
        self._budgets = rules.budgets if rules else {}
        self._everything = bool(rules and rules.cover_all_threads)
        self._scope = f"parent_id IS NULL AND NOT temporary {'' if rules else 'AND ttl_minutes IS NOT NULL'}"

    async def mark(self, *, dry_run: bool, on_found: Callable[[Row], None]) -> AsyncIterator[Findings]:
        """Marks the threads that are due, and yields the findings so far after each page."""
        findings, over_budget = Findings(), await self._over_budget()
        yield findings
        # A thread's own timestamps rule most out, before its children and approvals are looked at.
        worth_a_look = (
            "true"
            if over_budget
            else "marked_at IS NOT NULL OR updated_at + make_interval(secs => least(rule.idle, rule.closed)) <= now()"
        )
        columns = f"{DUE} AS reason, activity.*, mark_reason, marked_for = active_at AS marked, {_RIPE} AS ripe"
        async for rows in self._walk(columns, worth_a_look, self._everything):
            changes = []
            for row in rows:
                if row["reason"] in (None, "keep_latest") and over_budget.get(row["thread_id"]) == row["active_at"]:
                    row["reason"] = "budget"
                if row["reason"] and row["kept_for"]:
                    findings.kept[row["kept_for"]] += 1
                    row["reason"] = None
                if row["reason"] != row["mark_reason"] or (row["reason"] and not row["marked"]):
                    changes.append({name: row[name] for name in ("thread_id", "reason", "active_at")})
                    row["ripe"] = self._grace == 0
                if row["reason"]:
                    (findings.ripe if row["ripe"] else findings.waiting)[row["reason"]] += 1
                    on_found(row)
            if changes and not dry_run:
                await self._write_marks(changes)
            yield findings

    def past_grace(self, *, with_sizes: bool) -> AsyncIterator[list[Row]]:
        """Yields, in pages, the marked threads whose grace period is over."""
        size = "stored_bytes(thread_id)" if with_sizes else "0"
        return self._walk(f"marked_at, mark_reason, {size} AS bytes", _RIPE, everything=False)

    async def _over_budget(self) -> dict[str, Any]:
        """Chooses the threads to take until every budget is met, each with its last activity."""
        if not self._budgets or await self._bytes_on_disk() <= min(self._budgets.values()):
            return {}
        columns = f"""
            active_at, kept_for, {CLOSED} AS closed, stored_bytes(thread_id) AS bytes,
            coalesce({DUE} IN ('idle', 'closed'), false) AS expired
        """
        wanted = "true" if None in self._budgets else "tenant_id = ANY (%(tenants)s)"
        threads = [row async for rows in self._walk(columns, wanted, everything=True) for row in rows]
        threads = [row for row in threads if row["kept_for"] or not row["expired"]]
        threads.sort(key=lambda row: (not row["closed"], row["active_at"], row["thread_id"]))
        used: Counter[str | None] = Counter()
        for row in threads:
            used.update({row["tenant_id"]: row["bytes"], None: row["bytes"]})
        taken = {}
        for of_own_tenant in (True, False):  # what tenants give up for their own budgets counts for the common one
            for row in threads:
                payer = row["tenant_id"] if of_own_tenant else None
                over = payer in self._budgets and used[payer] > self._budgets[payer]
                if over and not row["kept_for"] and row["thread_id"] not in taken:
                    taken[row["thread_id"]] = row["active_at"]
                    used.subtract({row["tenant_id"]: row["bytes"], None: row["bytes"]})
        return taken

    async def _bytes_on_disk(self) -> int:
        """Returns the database's size, a cheap upper bound of what the threads hold."""
        (row,) = await self._db.fetch("SELECT pg_database_size(current_database()) AS bytes")
        return int(row["bytes"])

    async def _walk(self, columns: str, wanted: str, everything: bool) -> AsyncIterator[list[Row]]:
        """Reads all threads, or those with a TTL or a mark, in pages, so that no statement is long."""
        tenants = [tenant for tenant in self._budgets if tenant]
        after = ""
        while True:
            rows = await self._db.fetch(
                f"""
                WITH page AS MATERIALIZED (SELECT * FROM page_of_threads(%(after)s, {_PAGE}, {everything}))
                SELECT last, found.* FROM (SELECT max(thread_id) AS last FROM page) AS reached LEFT JOIN (
                    SELECT thread_id, tenant_id, user_id, {columns}
                    FROM page, {RULE}, activity_of(thread_id) AS activity WHERE {self._scope} AND ({wanted})
                ) AS found ON true ORDER BY thread_id
                """,
                self._parameters | {"after": after, "grace": self._grace, "tenants": tenants},
            )
            if (after := rows[0]["last"]) is None:
                return
            yield [row for row in rows if row["thread_id"]]
            await asyncio.sleep(self._pause)

    async def _write_marks(self, changes: list[dict[str, Any]]) -> None:
        await self._db.fetch("SELECT mark_threads(%(changes)s::jsonb)", {"changes": dumps(changes).decode()})
