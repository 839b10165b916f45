"""The append-only record of who did, or was refused, what. It holds ids and never conversation text."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from threadgate.auth.caller import Caller
from threadgate.db.batch import Batcher
from threadgate.db.changes import AuditRow
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import Denied, Unavailable
from threadgate.fields import Limit, Name, Offset, StrictRequest
from threadgate.logs import current_ids
from threadgate.logs.faults import Fault, report_fault
from threadgate.observability import report

DENIALS_PER_USER_MINUTE = 60
DENIALS_PER_TENANT_MINUTE = 1200


class AuditFilter(StrictRequest):
    user_id: Name | None = None
    session_id: Name | None = None
    thread_id: Name | None = None
    run_id: Name | None = None
    request_id: Name | None = None
    action: Name | None = None
    before: datetime | None = None
    limit: Limit = 100
    offset: Offset = 0


def entry(action: str, **detail: Any) -> AuditRow:
    """Makes an entry under the current ids, for `record_audit` in the statement that makes the change.

    To put it under other ids, use `dataclasses.replace`.
    """
    ids = current_ids()
    return AuditRow(
        tenant_id=ids.tenant_id,
        user_id=ids.user_id,
        session_id=ids.session_id,
        thread_id=ids.thread_id,
        run_id=ids.run_id,
        request_id=ids.request_id,
        action=action,
        detail=detail,
    )


def entries(action: str, **detail: Any) -> str:
    return dumps([entry(action, **detail)]).decode()


async def last_erasure(db: Database, tenant_id: str, seconds_ago: float = 0) -> float | None:
    """When a user of the tenant, or all of it, was last erased before `seconds_ago`, in seconds since 1970."""
    (row,) = await db.fetch(
        """
        SELECT extract(epoch FROM max(latest))::float8 AS at FROM unnest('{user_erased,tenant_erased}'::text[]) AS kind,
        LATERAL (
            SELECT max(created_at) AS latest FROM audit WHERE tenant_id = %(tenant_id)s AND action = kind
                AND created_at <= statement_timestamp() - make_interval(secs => %(seconds_ago)s)
        ) AS each
        """,
        {"tenant_id": tenant_id, "seconds_ago": seconds_ago},
    )
    return None if row["at"] is None else float(row["at"])


class Audit:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._writer: Batcher[AuditRow, None] = Batcher(self._write)
        self._minute = 0
        self._denials: Counter[tuple[str | None, ...]] = Counter()

    async def denied(self, denial: Denied, operation: str) -> None:
        """Logs a denial, and audits a bounded number of them, so that a flood cannot fill the disk."""
        report.request_denied(denial, operation)
        ids = current_ids()
        if ids.tenant_id is None:
            return
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._denials = minute, Counter()
        user, tenant = (ids.tenant_id, ids.user_id), (ids.tenant_id,)
        if self._denials[user] >= DENIALS_PER_USER_MINUTE or self._denials[tenant] >= DENIALS_PER_TENANT_MINUTE:
            return
        self._denials.update([user, tenant])
        last = self._denials[user] == DENIALS_PER_USER_MINUTE or self._denials[tenant] == DENIALS_PER_TENANT_MINUTE
        note = {"further_denials_only_logged": True} if last else {}
        try:
            await self._writer.submit(entry("denied", code=denial.code, operation=operation, **note))
        except Unavailable:
            report_fault(Fault.AUDIT_ENTRY_LOST, action="denied")

    async def search(self, admin: Caller, wanted: AuditFilter) -> list[Row]:
        exact = wanted.model_dump(exclude_none=True, exclude={"before", "limit", "offset"})
        conditions = [f"AND {column} = %({column})s" for column in exact]
        if wanted.before:
            conditions.append("AND created_at < %(before)s")
        return await self._db.fetch(
            f"""
            SELECT audit_id, created_at, tenant_id, user_id, session_id, thread_id, run_id, request_id, action, detail
            FROM audit WHERE tenant_id = %(tenant_id)s {" ".join(conditions)}
            ORDER BY created_at DESC, audit_id DESC LIMIT %(limit)s OFFSET %(offset)s
            """,
            wanted.model_dump() | {"tenant_id": admin.tenant_id},
        )

    async def _write(self, batch: Sequence[AuditRow]) -> list[None]:
        await self._db.fetch("SELECT record_audit(%(entries)s::jsonb)", {"entries": dumps(batch).decode()})
        return [None] * len(batch)


async def trim_denials_once(db: Database, keep: int) -> int:
    """Delete each tenant's oldest denials beyond `keep`. Nothing else ever leaves the audit."""
    rows = await db.fetch(
        """
        WITH excess AS (
            SELECT old.audit_id FROM denial_counts AS counted, LATERAL (
                SELECT audit_id FROM audit WHERE tenant_id = counted.tenant_id AND action = 'denied'
                ORDER BY created_at, audit_id LIMIT least(counted.denials - %(keep)s, 5000)
            ) AS old WHERE counted.denials > %(keep)s
        ), gone AS (
            DELETE FROM audit WHERE audit_id = ANY (ARRAY(SELECT audit_id FROM excess)) RETURNING tenant_id
        )
        UPDATE denial_counts SET denials = denials - removed
        FROM (SELECT tenant_id, count(*) AS removed FROM gone GROUP BY 1) AS gone
        WHERE denial_counts.tenant_id = gone.tenant_id RETURNING removed
        """,
        {"keep": keep},
    )
    return sum(row["removed"] for row in rows)
