"""Brings an archived thread back into the database."""

import dataclasses

import psycopg

from threadgate.assistants.defaults import default_assistant_id
from threadgate.db.functions import versioned
from threadgate.db.pool import Connection, Database
from threadgate.encoding import dumps
from threadgate.observability import audit
from threadgate.retention.archive import Archive
from threadgate.retention.snapshot import Snapshot, UnreadableSnapshot
from threadgate.retention.tables import archived_columns

# A guest who was erased while the thread lay in the archive has no pause there any more. This is the second half of
# `withdraw_requests`, which needs the rows to be in the database.
_CLOSE_WITHDRAWN = """
    SELECT close_approvals(member, NULL) FROM unnest(family_of(%(thread_id)s)) AS member
    WHERE NOT EXISTS (SELECT FROM pauses WHERE thread_id = member)
      AND EXISTS (SELECT FROM approvals WHERE thread_id = member AND open AND requested_by <> owner_id)
"""


class NotRestored(Exception):
    pass


async def restore(db: Database, archive: Archive, name: str) -> str:
    """Restores an object, and removes it so that no copy outlives the thread. Returns a line for the operator."""
    schema = await archived_columns(db)
    try:
        snapshot = await archive.read(name)
        key = snapshot.key()
        async with db.connection() as conn, conn.transaction():
            await conn.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")  # in case we freeze
            await _claim(conn, name, snapshot)
            note = await _give_up_taken_task(conn, snapshot)
            snapshot.thread.update(marked_at=None, marked_for=None, mark_reason=None, arrived_at="now")
            kept = [approval["approval_id"] for approval in snapshot.tables.get("approvals", ())]
            await conn.execute(
                "DELETE FROM approvals WHERE approval_id = ANY (%s::uuid[]) AND thread_id IS NULL", [kept]
            )
            await snapshot.insert(conn, schema)
            if snapshot.format == 1:
                await conn.execute(versioned("SELECT upgrade_threads_of_0_1(family_of(%(thread_id)s))"), key)
            defaults = [default_assistant_id(str(pause["graph_id"])) for pause in snapshot.tables.get("pauses", ())]
            await conn.execute(
                versioned("SELECT withdraw_restored_values(family_of(%(thread_id)s), %(defaults)s::uuid[])"),
                key | {"defaults": defaults},
            )
            await conn.execute(versioned(_CLOSE_WITHDRAWN), key)
            # Inserting an open approval announces it, and these were announced when they were made.
            await conn.execute(
                versioned("DELETE FROM webhook_deliveries WHERE thread_id = ANY (family_of(%(thread_id)s))"), key
            )
            entry = audit.entry("thread_restored", owner_id=key["user_id"])
            entry = dataclasses.replace(entry, tenant_id=key["tenant_id"], thread_id=key["thread_id"], user_id=None)
            await conn.execute(versioned("SELECT record_audit(%s::jsonb)"), [dumps([entry]).decode()])
    except UnreadableSnapshot as error:
        raise NotRestored(f"{name} cannot be restored: {error}.") from None
    except psycopg.IntegrityError as error:
        raise NotRestored(f"{name} conflicts with the database: {error.diag.message_primary}.") from None
    await archive.remove([name])
    return f"Restored {key['thread_id']}.{note}"


async def _claim(conn: Connection, name: str, snapshot: Snapshot) -> None:
    """Marks the object for removal, adding a row if it has none, so that it is removed even after a kill."""
    cursor = await conn.execute(
        versioned("""
        INSERT INTO archives AS old (object, thread_id, tenant_id, user_id, guests)
        VALUES (%(object)s, %(thread_id)s, %(tenant_id)s, %(user_id)s, '{}')
        ON CONFLICT (object) DO UPDATE SET kept = false WHERE old.kept
        RETURNING has_checkpoints(thread_id) OR EXISTS (SELECT FROM threads WHERE thread_id = old.thread_id) AS taken
        """),
        snapshot.key() | {"object": name},
    )
    row, thread_id = await cursor.fetchone(), snapshot.thread["thread_id"]
    if row is None:
        raise NotRestored(f"{thread_id} has been erased or restored, or its archiving was never finished.")
    if row["taken"]:
        raise NotRestored(f"{thread_id} stays in the archive: a thread with that id is in the database.")


async def _give_up_taken_task(conn: Connection, snapshot: Snapshot) -> str:
    cursor = await conn.execute(
        """
        SELECT thread_id FROM threads WHERE (tenant_id, user_id, business_type, task_id)
            = (%(tenant_id)s, %(user_id)s, %(business_type)s, %(task_id)s)
        """,
        snapshot.thread,
    )
    if newer := await cursor.fetchone():
        snapshot.thread.update(business_type=None, task_id=None)
        return f" Its task keeps the newer thread {newer['thread_id']}."
    return ""
