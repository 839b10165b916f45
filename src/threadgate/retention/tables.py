"""Which tables hold a thread's or a user's data."""

from threadgate.db.pool import Database
from threadgate.memory.store import scope_label

_CHECKPOINT_TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"]
# Notes about work under way, which would mislead once restored.
NOT_ARCHIVED = ["idempotency_keys", "webhook_deliveries", "compactions", "tickets"]
# Rows with a tenant_id and a user_id, which erasure deletes whichever thread they belong to.
OF_A_USER = ["crons", "webhook_deliveries", "idempotency_keys", "grants", "assistants", "rate_windows"]
THEIRS = "tenant_id = %(tenant_id)s AND user_id = %(user_id)s"
# The items of `store` under the labels of `memory_scope`, in a form that its index serves.
IN_SCOPE = "prefix ~>=~ %(scope)s AND prefix ~<~ (%(scope)s || '/')"


def labels_of(tenant_id: str, user_id: str | None) -> list[str]:
    return [scope_label(name) for name in (tenant_id, user_id) if name is not None]


def memory_scope(tenant_id: str, user_id: str | None) -> dict[str, str]:
    return {"scope": ".".join(labels_of(tenant_id, user_id))}


async def thread_tables(db: Database) -> dict[str, list[str]]:
    """The tables that an archive holds, with their columns, in an order that foreign keys allow."""
    rows = await db.fetch(
        """
        SELECT relname AS name, ARRAY(
            SELECT attname::text FROM pg_attribute
            WHERE attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
        ) AS columns
        FROM pg_class WHERE relname <> ALL (%(left_out)s) AND oid IN (
            SELECT conrelid FROM pg_constraint WHERE confrelid = 'threads'::regclass AND confdeltype = 'c'
            UNION SELECT unnest(%(others)s::text[])::regclass
        )
        ORDER BY relname <> 'threads', relname <> 'runs', oid
        """,
        {"left_out": NOT_ARCHIVED, "others": ["threads", "run_events", *_CHECKPOINT_TABLES]},
    )
    return {row["name"]: row["columns"] for row in rows}
