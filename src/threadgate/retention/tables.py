"""Finds a user's rows, and the tables and columns that an archive holds."""

from threadgate.db.pool import Database
from threadgate.db.table_rules import ThreadTable, UserErasure
from threadgate.db.thread_tables import THREAD_TABLES
from threadgate.memory.store import scope_label

_DECLARED = {table.name: table for table in THREAD_TABLES}
# Tables with a tenant_id and a user_id whose rows belong to no thread. Erasing the user deletes them.
USER_TABLES = ["assistants", "rate_windows"]
THEIRS = "tenant_id = %(tenant_id)s AND user_id = %(user_id)s"
# The items of `store` under the labels of `memory_scope`, in a form that its index serves.
IN_SCOPE = "prefix ~>=~ %(scope)s AND prefix ~<~ (%(scope)s || '/')"


def labels_of(tenant_id: str, user_id: str | None) -> list[str]:
    return [scope_label(name) for name in (tenant_id, user_id) if name is not None]


def memory_scope(tenant_id: str, user_id: str | None) -> dict[str, str]:
    return {"scope": ".".join(labels_of(tenant_id, user_id))}


def declaration_of(name: str) -> ThreadTable:
    """Returns a table's declaration. A table that a newer release has added is archived, so that no sweep loses it."""
    return _DECLARED.get(name) or ThreadTable(
        name=name, copy=None, size=None, export=None, archive=True, user_erasure=UserErasure()
    )


async def archived_columns(db: Database) -> dict[str, list[str]]:
    """Returns the tables that an archive holds, with their columns, in an order that foreign keys allow."""
    rows = await db.fetch(
        """
        SELECT relname AS name, ARRAY(
            SELECT attname::text FROM pg_attribute
            WHERE attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
        ) AS columns
        FROM pg_class WHERE oid IN (
            SELECT conrelid FROM pg_constraint WHERE confrelid = 'threads'::regclass AND confdeltype = 'c'
            UNION SELECT unnest(%(declared)s::text[])::regclass
        )
        ORDER BY array_position(%(declared)s::text[], relname::text), oid
        """,
        {"declared": list(_DECLARED)},
    )
    return {row["name"]: row["columns"] for row in rows if declaration_of(row["name"]).archive}
