"""Sharing a thread with another user of its tenant."""

from threadgate.db.pool import Database, Row
from threadgate.errors import InvalidRequest, ThreadNotFound
from threadgate.observability import audit
from threadgate.threads.access import ThreadAccess
from threadgate.threads.queries import THIS_THREAD

_COLUMNS = "thread_id, user_id, ARRAY(SELECT substr(unnest(permissions), 8)) AS permissions, created_at"


async def put_grant(db: Database, access: ThreadAccess, user_id: str, names: list[str]) -> Row:
    access.require_owner()
    if user_id == access.owner_id:
        raise InvalidRequest("user_id is the thread's owner, who needs no grant.")
    names = sorted({"read", *names})  # every other operation answers with the thread's content
    row = await db.fetch_one(
        f"""
        WITH granted AS (
            INSERT INTO grants SELECT thread_id, tenant_id, %(user_id)s, %(permissions)s FROM threads
            WHERE {THIS_THREAD} FOR KEY SHARE
            ON CONFLICT (thread_id, user_id) DO UPDATE SET permissions = excluded.permissions RETURNING *
        )
        SELECT {_COLUMNS} FROM granted WHERE record_audit(%(audit)s::jsonb) > 0
        """,
        access.key()
        | {
            "user_id": user_id,
            "permissions": [f"thread:{name}" for name in names],
            "audit": audit.entries("granted", grantee=user_id, permissions=names),
        },
    )
    if row is None:
        raise ThreadNotFound
    return row


async def revoke_grant(db: Database, access: ThreadAccess, user_id: str) -> None:
    access.require_owner()
    # With the lock, a sweep cannot archive the grant between this statement and its commit.
    row = await db.fetch_one(
        f"""
        WITH thread AS (SELECT thread_id FROM threads WHERE {THIS_THREAD} FOR KEY SHARE),
        revoked AS (DELETE FROM grants WHERE thread_id = (TABLE thread) AND user_id = %(user_id)s RETURNING 1)
        SELECT (SELECT record_audit(%(audit)s::jsonb) FROM revoked) FROM thread
        """,
        access.key() | {"user_id": user_id, "audit": audit.entries("revoked", grantee=user_id)},
    )
    if row is None:
        raise ThreadNotFound


async def list_grants(db: Database, access: ThreadAccess) -> list[Row]:
    access.require_owner()
    return await db.fetch(
        f"SELECT {_COLUMNS} FROM grants WHERE thread_id = %(thread_id)s ORDER BY user_id", access.key()
    )
