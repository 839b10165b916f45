"""Fills a database with threads and their runs, approvals, audit and usage, and says what to ask of it.

A fifth of the threads are one user's, and half are that user's tenant's. The others' users have ten each. Whatever is
rare is among the oldest thousand, so that each size has the same answers, and a scan from the newest finds them last.
"""

import hashlib
import uuid
from dataclasses import dataclass, field
from typing import Any

import psycopg

SMALLEST = 1000
PAGE = 10
_STATEMENTS = [
    """
    CREATE TEMPORARY VIEW made AS
    SELECT n, md5('thread' || n)::uuid::text AS thread_id, md5('run' || n)::uuid AS run_id,
        CASE WHEN mod(n, 5) = 0 OR mod(person, 8) < 3 THEN 'big' ELSE 'tenant-' || person / 40 END AS tenant_id,
        CASE WHEN mod(n, 5) = 0 THEN 'heavy' ELSE 'user-' || person END AS user_id,
        CASE WHEN kind < 3 THEN 'transfer' ELSE 'chat' END AS graph_id,
        kind = 0 AND (n < 1000 OR mod(n / 50, 10) = 0) AS pending, kind = 3 AND n < 1000 AS failed, kind,
        timestamptz '2020-01-01' + n * interval '1 minute' AS at
    FROM generate_series({start}, {end} - 1) AS n,
        LATERAL (SELECT CASE WHEN mod(n, 5) = 0 THEN n / 5 ELSE n - n / 5 - 1 END AS place) AS among_its_like,
        LATERAL (SELECT place / 10 AS person, mod(place, 10) AS kind) AS traits
    """,
    """
    INSERT INTO threads (
        thread_id, tenant_id, user_id, graph_id, status, metadata, state_values,
        created_at, updated_at, state_updated_at
    )
    SELECT thread_id, tenant_id, user_id, graph_id,
        CASE WHEN pending THEN 'interrupted' WHEN failed THEN 'error' ELSE 'idle' END,
        jsonb_build_object('graph_id', graph_id, 'channel', 'web', 'ticket', n),
        convert_to(jsonb_build_object('text', repeat(thread_id, 8))::text, 'UTF8'), at, last_at, last_at
    FROM made, LATERAL (SELECT at + mod(n * 7919::bigint, 500) * interval '1 minute' AS last_at) AS used
    """,
    """
    INSERT INTO runs (
        run_id, thread_id, tenant_id, user_id, graph_id, assistant_id, status, strategy, metadata, kwargs, attempt,
        start_at, created_at, updated_at
    )
    SELECT run_id, thread_id, tenant_id, user_id, graph_id, md5(graph_id)::uuid,
        CASE WHEN failed THEN 'error' ELSE 'success' END, 'enqueue', jsonb_build_object(), 'null', 1, at, at, at
    FROM made
    """,
    """
    INSERT INTO approvals (
        approval_id, thread_id, tenant_id, owner_id, graph_id, assistant_id, kind, node, checkpoint_id, interrupt_id,
        value, status, open, requested_by, decided_by, created_at
    )
    SELECT md5('approval' || n)::uuid, thread_id, tenant_id, user_id, graph_id, md5(graph_id)::uuid, 'interrupt', 'ask',
        run_id, md5(thread_id), '100',
        CASE WHEN pending THEN 'pending' WHEN n < 1000 AND kind = 1 THEN 'rejected' ELSE 'approved' END,
        pending, user_id, CASE WHEN NOT pending THEN 'reviewer' END, at
    FROM made WHERE graph_id = 'transfer'
    """,
    """
    INSERT INTO audit (created_at, tenant_id, user_id, session_id, thread_id, run_id, request_id, action, detail)
    SELECT at, tenant_id, user_id, user_id || '@' || n / 1000, thread_id, run_id, md5('request' || n),
        CASE WHEN failed THEN 'blocked' WHEN graph_id = 'chat' THEN 'thread_shared' ELSE 'approval_decided' END,
        jsonb_build_object('graph_id', graph_id)
    FROM made
    """,
    """
    INSERT INTO grants SELECT thread_id, tenant_id, 'colleague-' || n / 1000, ARRAY['thread:read']
    FROM made WHERE mod(n, 50) = 0
    """,
    """
    INSERT INTO usage SELECT tenant_id, at::date, user_id, graph_id, count(*), 0, 0 FROM made GROUP BY 1, 2, 3, 4
    ON CONFLICT (tenant_id, day, user_id, graph_id) DO UPDATE SET runs = usage.runs + excluded.runs
    """,
    # For a graph that no gateway has, so that they stay in the queue.
    """
    WITH queued AS (
        INSERT INTO runs (
            run_id, thread_id, tenant_id, user_id, graph_id, assistant_id, status, strategy, metadata, kwargs,
            start_at, created_at, updated_at
        )
        SELECT gen_random_uuid(), thread_id, tenant_id, user_id, 'queued', md5('queued')::uuid, 'pending', 'enqueue',
            jsonb_build_object(), 'null', at, at, at
        FROM made WHERE n < 1000 AND kind = 4 RETURNING thread_id
    )
    UPDATE threads SET open_runs = 1 WHERE thread_id = ANY (ARRAY(SELECT thread_id FROM queued))
    """,
    "VACUUM ANALYZE",
]
CLAIM = "SELECT * FROM claim_runs(gen_random_uuid(), ARRAY['queued'], 1, 2, 2)"


def populate(url: str, start: int, end: int) -> None:
    """Adds the threads from number `start` up to `end`."""
    with psycopg.connect(url, autocommit=True) as conn:
        for statement in _STATEMENTS:
            conn.execute(statement.format(start=start, end=end).encode())


@dataclass(frozen=True)
class Question:
    name: str
    # A user of `tenant`. The roles and permissions follow from the names `reviewer` and `admin`.
    user: str
    tenant: str
    path: str
    options: dict[str, Any] = field(default_factory=dict)


def _digest(text: str) -> str:
    return hashlib.md5(text.encode()).hexdigest()


def _questions(user: str, tenant: str, number: int) -> list[Question]:
    """`number` is that of one of the user's threads, with a pending approval."""
    thread_id, run_id, approval_id = (
        str(uuid.UUID(_digest(f"{kind}{number}"))) for kind in ("thread", "run", "approval")
    )
    long_ago = "2020-01-01T16:00:00Z"
    searches = {
        "search": {},
        "search by updated_at": {"sort_by": "updated_at"},
        "search by id": {"ids": [thread_id]},
        "search by rare metadata": {"metadata": {"ticket": number}},
        "search by common metadata": {"metadata": {"channel": "web"}},
        "search by graph": {"metadata": {"graph_id": "transfer"}},
        **{f"search for {status}": {"status": status} for status in ("idle", "busy", "interrupted", "error")},
    }
    inboxes = {
        "inbox": {},
        "inbox, pending": {"status": "pending"},
        "inbox, rejected": {"status": "rejected"},
        "inbox of a thread": {"thread_id": thread_id},
    }
    audits = {
        "audit": {},
        "audit by user": {"user_id": user},
        "audit by session": {"session_id": f"{user}@0"},
        "audit by thread": {"thread_id": thread_id},
        "audit by run": {"run_id": run_id},
        "audit by request": {"request_id": _digest(f"request{number}")},
        "audit by action": {"action": "blocked"},
        "audit before a time": {"before": long_ago},
    }
    lists = [
        (user, "/threads/search", searches),
        (user, "/approvals", inboxes),
        ("reviewer", "/approvals", {f"reviewer's {name}": options for name, options in inboxes.items()}),
        ("admin", "/audit", audits),
        ("admin", "/usage", {"usage": {}, "usage by user": {"user_id": "user-1" if user == "heavy" else user}}),
        ("admin", "/admin/threads", {"admin's threads": {}, "admin's threads by user": {"user_id": user}}),
    ]
    return [
        *(
            Question(name, who, tenant, path, options | {"limit": PAGE})
            for who, path, named in lists
            for name, options in named.items()
        ),
        Question("one approval", user, tenant, f"/approvals/{approval_id}"),
        Question("count by rare metadata", user, tenant, "/threads/count", {"metadata": {"ticket": number}}),
        Question("count", user, tenant, "/threads/count"),
    ]


QUESTIONS = {"spread": _questions("user-4", "tenant-0", 51), "heavy": _questions("heavy", "big", 50)}
