"""The items that LangGraph's own PostgresStore left in an adopted database. No request can read them."""

from threadgate.db.pool import Database

# Each of our own items lies under two labels of `ScopedStore`.
UNSCOPED = "prefix !~ '^[0-9a-f]{32}[.]([0-9a-f]{32}|shared)([.]|$)'"
_ADOPTED = """
    SELECT DISTINCT detail ->> 'owner_id' AS user_id FROM audit
    WHERE tenant_id = %(tenant_id)s AND action = 'thread_adopted'
      AND detail ->> 'owner_id' = coalesce(%(user_id)s, detail ->> 'owner_id')
"""
_ERASE = f"""
    DELETE FROM store WHERE {UNSCOPED} AND string_to_array(prefix, '.') && %(names)s::text[] AND (
        %(tenant_id)s = ANY (string_to_array(prefix, '.')) OR NOT string_to_array(prefix, '.') && ARRAY(
            SELECT DISTINCT tenant_id FROM audit WHERE action = 'thread_adopted'
        )
    )
"""


async def erase_stock_items(db: Database, tenant_id: str, user_id: str | None) -> None:
    """Deletes the items whose namespace names this user, or without one this tenant or any of its users.

    Only the names that an adoption gave to the tenant count, or any administrator could erase any label. An item whose
    namespace names another tenant stays.
    """
    adopted = [row["user_id"] for row in await db.fetch(_ADOPTED, {"tenant_id": tenant_id, "user_id": user_id})]
    if adopted:
        await db.fetch(_ERASE, {"tenant_id": tenant_id, "names": adopted if user_id else [*adopted, tenant_id]})
