"""Copying a thread with its whole history."""

import dataclasses

from threadgate.db.idempotency import IdempotencyKey, key_parameter
from threadgate.db.pool import Database
from threadgate.encoding import dumps
from threadgate.errors import NotAllowed, ThreadBusy, ThreadNotFound
from threadgate.observability import audit
from threadgate.project.invocation import GraphRequest
from threadgate.threads.access import ThreadAccess


async def copy_thread(db: Database, original: ThreadAccess, copy: ThreadAccess, key: IdempotencyKey | None) -> None:
    entry = dataclasses.replace(audit.entry("thread_copied", copy_id=copy.thread_id), thread_id=original.thread_id)
    (row,) = await db.fetch(
        """
        WITH attempt AS MATERIALIZED (
            SELECT copy_thread(%(thread_id)s, %(tenant_id)s, %(owner_id)s, %(user_id)s, %(copy_id)s, %(request)s)
                AS refusal
        )
        SELECT refusal, CASE WHEN refusal IS NULL THEN record_audit(%(audit)s::jsonb) END,
            CASE WHEN refusal IS NULL THEN remember_key(%(key)s::jsonb, %(copy_id)s) END
        FROM attempt
        """,
        original.key()
        | {
            "user_id": copy.owner_id,
            "copy_id": copy.thread_id,
            "request": GraphRequest.blank(copy.caller, "", "").encoded(),
            "key": key_parameter(key, copy.thread_id),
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
