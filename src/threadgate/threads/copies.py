"""Copying a thread with its whole history."""

from threadgate.db.idempotency import IdempotencyKey
from threadgate.db.pool import Database
from threadgate.encoding import dumps
from threadgate.errors import NotAllowed, ThreadBusy, ThreadNotFound
from threadgate.observability import audit
from threadgate.project.invocation import user_of
from threadgate.threads.access import ThreadAccess


async def copy_thread(db: Database, original: ThreadAccess, copy: ThreadAccess, key: IdempotencyKey | None) -> None:
    entry = audit.entry("thread_copied", copy_id=copy.thread_id) | {"thread_id": original.thread_id}
    (row,) = await db.fetch(
        """
        WITH attempt AS MATERIALIZED (
            SELECT copy_thread(%(thread_id)s, %(tenant_id)s, %(owner_id)s, %(user_id)s, %(copy_id)s, %(pin)s::jsonb)
                AS refusal
        ), remembered AS (
            INSERT INTO idempotency_keys
            SELECT %(tenant_id)s, %(user_id)s, %(key)s, %(digest)s, %(copy_id)s, %(copy_id)s
            FROM attempt WHERE refusal IS NULL AND %(key)s::text IS NOT NULL
        )
        SELECT refusal, CASE WHEN refusal IS NULL THEN record_audit(%(audit)s::jsonb) END FROM attempt
        """,
        original.key()
        | (key.fields() if key else {"key": None, "digest": None})
        | {
            "user_id": copy.owner_id,
            "copy_id": copy.thread_id,
            "pin": dumps({"actor": user_of(copy.caller), "values": {}, "config": {}}).decode(),
            "audit": dumps([entry]).decode(),
        },
    )
    match row["refusal"]:
        case "no_thread":
            raise ThreadNotFound
        case "reviewer":
            raise NotAllowed("A reviewer may read the thread while it waits, but not keep a copy.")
        case "busy":
            raise ThreadBusy
