"""Reports whether a thread exists and what it waits for. It gives ids, times and sizes, and never what was said."""

from typing import Any

from threadgate.db.pool import Database
from threadgate.fields import canonical_uuid
from threadgate.retention.rules import CLOSED
from threadgate.threads.queries import STATUS

_NEWEST = 10
_SECTIONS = {
    "thread": f"""
        SELECT tenant_id, user_id, graph_id, {STATUS} AS status, error ->> 'code' AS error, parent_id, business_type,
            task_id, fence, created_at, updated_at, {CLOSED} AS closed, held_at, ttl_minutes, kept_for,
            CASE WHEN marked_for = active_at THEN marked_at END AS marked_at, stored_bytes(thread_id) AS stored_bytes
        FROM threads, activity_of(thread_id) WHERE thread_id = %(id)s
    """,
    "children": "SELECT thread_id, graph_id FROM threads WHERE parent_id = %(id)s ORDER BY created_at",
    "runs": f"""
        SELECT run_id, status, error ->> 'code' AS error, user_id, graph_id, attempt, crashes, cancel, start_at,
            updated_at, checkpoint_id
        FROM runs WHERE thread_id = %(id)s
        ORDER BY status IN ('pending', 'running') DESC, created_at DESC LIMIT {_NEWEST}
    """,
    "lease": """
        SELECT run_id, worker_id, seen_at AS renewed_at, coalesce(seen_at + lease > now(), false) AS alive
        FROM runs LEFT JOIN workers USING (worker_id) WHERE thread_id = %(id)s AND status = 'running'
    """,
    "queue": """
        SELECT run_id, graph_id, start_at, start_at <= now() AS due,
            (SELECT count(*) FROM workers WHERE seen_at + lease > now()) AS live_workers
        FROM runs WHERE thread_id = %(id)s AND status = 'pending' ORDER BY start_at LIMIT 1
    """,
    "approvals": """
        SELECT approval_id, kind, node, approval_status(status, expires_at) AS status, requested_by, created_at
        FROM approvals WHERE thread_id = %(id)s AND open ORDER BY created_at
    """,
    "chains": """
        WITH own AS MATERIALIZED (
            SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id FROM checkpoints WHERE thread_id = %(id)s
        )
        SELECT CASE WHEN checkpoint_ns = '' THEN 'graph' ELSE 'subgraphs' END AS part, count(*) AS checkpoints,
            count(parent_checkpoint_id) - count(DISTINCT parent_checkpoint_id) AS forks,
            count(*) FILTER (WHERE parent_checkpoint_id NOT IN (SELECT checkpoint_id FROM own)) AS missing_parents
        FROM own GROUP BY 1 ORDER BY 1
    """,
    "checkpoints": f"""
        SELECT checkpoint_id, parent_checkpoint_id AS parent, metadata -> 'step' AS step,
            metadata ->> 'source' AS source, checkpoint ->> 'ts' AS written_at, run_id
        FROM checkpoints WHERE thread_id = %(id)s AND checkpoint_ns = '' ORDER BY checkpoint_id DESC LIMIT {_NEWEST}
    """,
    "archives": """
        SELECT object, tenant_id, user_id, archived_at FROM archives WHERE thread_id = %(id)s AND kept
        ORDER BY archived_at DESC
    """,
}
# Steps from tenant to tenant, since the audit's indexes start with one.
_REMOVAL = """
    WITH RECURSIVE tenants (id) AS (
        SELECT min(tenant_id) FROM audit
        UNION ALL SELECT (SELECT min(tenant_id) FROM audit WHERE tenant_id > id) FROM tenants WHERE id IS NOT NULL
    )
    SELECT removed.* FROM tenants, LATERAL (
        SELECT action, created_at, tenant_id, user_id AS deleted_by, detail ->> 'owner_id' AS owner_id FROM audit
        WHERE tenant_id = id AND thread_id = %(id)s AND action IN ('thread_deleted', 'thread_expired') OFFSET 0
    ) AS removed ORDER BY created_at DESC LIMIT 1
"""


async def inspect_thread(db: Database, thread_id: str) -> dict[str, Any]:
    (row,) = await db.fetch(
        "SELECT has_checkpoints(%(id)s) AS as_typed, current_database() || '.' || current_schema() AS database",
        {"id": thread_id},
    )
    wanted = {"id": thread_id if row["as_typed"] else canonical_uuid(thread_id) or thread_id}
    report: dict[str, Any] = {name: await db.fetch(query, wanted) for name, query in _SECTIONS.items()}
    report["removal"] = [] if report["thread"] else await db.fetch(_REMOVAL, wanted)
    known = any(report.values())
    return {
        "thread_id": wanted["id"],
        "database": row["database"],
        "known": known,
        "summary": _summary(report),
        **report,
    }


def _summary(report: dict[str, Any]) -> str:
    if not report["thread"]:
        if report["chains"]:
            return "It has checkpoints but no owner, so nobody can reach it. `threadgate adopt` gives it one."
        if report["archives"]:
            return "It expired and is in the archive. `threadgate restore` brings it back."
        for removal in report["removal"]:
            return "It was deleted." if removal["action"] == "thread_deleted" else "It expired and was deleted."
        return "It was never written to this database. Check the id, and THREADGATE_DATABASE_URL and _SCHEMA."
    for lease in report["lease"]:
        if lease["alive"]:
            return f"The run {lease['run_id']} is running."
        return f"The worker of the run {lease['run_id']} has stopped. It waits for a live replica to take it over."
    for run in report["queue"]:
        if not run["due"]:
            return f"The run {run['run_id']} waits for its start time."
        if not run["live_workers"]:
            return f"The run {run['run_id']} waits, because no replica is up."
        return f"The run {run['run_id']} waits for a replica that has the graph {run['graph_id']} and room."
    if pending := [one for one in report["approvals"] if one["status"] == "pending"]:
        needs = [f"{'an answer' if one['kind'] == 'question' else 'a decision'} at {one['node']}" for one in pending]
        return f"It waits for {' and '.join(needs)}."
    (thread,) = report["thread"]
    if thread["status"] == "error":
        return f"Its last run failed with {thread['error']}. It waits for a retry or new input."
    if thread["status"] == "interrupted":
        return "It stopped part-way. It waits to be continued, or for new input."
    return "It is idle and waits for nothing." if report["chains"] else "It exists, but no run has written to it."
