"""Creates, reads and changes rows of `threads`, the table that says who owns each thread."""

import uuid
from collections.abc import Sequence
from typing import Any

import orjson

from threadgate.auth.caller import Caller
from threadgate.db.batch import Batcher, in_order
from threadgate.db.fence import TAKE_WITHOUT_RUN
from threadgate.db.idempotency import IdempotencyKey
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps, raw
from threadgate.errors import InvalidRequest, ThreadNotFound
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import Thread, Ttl

STATUS = "CASE WHEN open_runs > 0 THEN 'busy' ELSE status END"
SUMMARY = f"thread_id, created_at, updated_at, state_updated_at, metadata::text, {STATUS} AS status, error"
COLUMNS = f"{SUMMARY}, whole_json(thread_id, state_values) AS state_values, interrupts"
THIS_THREAD = "thread_id = %(thread_id)s AND tenant_id || '' = %(tenant_id)s AND user_id = %(owner_id)s"
UNMARK = "marked_at = NULL, marked_for = NULL, mark_reason = NULL"
_FIELDS = tuple(Thread.model_fields)


def thread_json(row: Row, *, readable: bool = True) -> dict[str, Any]:
    """Builds a thread's response. Without `readable` it leaves the conversation out."""
    return {name: row.get(name) for name in _FIELDS} | {
        "metadata": raw(row["metadata"]),
        "config": {},
        "values": raw(row.get("state_values")) if readable else None,
        "interrupts": (readable and raw(row.get("interrupts"))) or {},
    }


class Threads:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._creator: Batcher[dict[str, Any], Row | None] = Batcher(self._create_many)

    async def create(
        self, access: ThreadAccess, metadata: dict[str, Any], key: IdempotencyKey | None, ttl: Ttl | None = None
    ) -> Row | None:
        """Creates the thread, or returns None if its id is taken."""
        thread = access.key() | {"metadata": metadata} | (ttl.columns() if ttl else {})
        return await self._creator.write(thread | {"key": key and key.row(access.thread_id)})

    async def for_task(self, caller: Caller, business_type: str, task_id: str) -> Row:
        task = caller.key() | {"business_type": business_type, "task_id": task_id}
        while True:  # a second pass finds the thread that a simultaneous request made
            row = await self._db.fetch_one(
                f"""
                WITH created AS (
                    INSERT INTO threads (thread_id, tenant_id, user_id, business_type, task_id, metadata)
                    VALUES (%(thread_id)s, %(tenant_id)s, %(user_id)s, %(business_type)s, %(task_id)s,
                            %(labels)s::jsonb ||
                            jsonb_build_object('business_type', %(business_type)s::text, 'task_id', %(task_id)s::text))
                    ON CONFLICT DO NOTHING RETURNING {COLUMNS}
                )
                SELECT * FROM created UNION ALL SELECT {COLUMNS} FROM threads
                WHERE (tenant_id, user_id, business_type, task_id)
                    = (%(tenant_id)s, %(user_id)s, %(business_type)s, %(task_id)s)
                """,
                task | {"thread_id": str(uuid.uuid4()), "labels": dumps(caller.labels).decode()},
            )
            if row:
                return row

    async def get(self, access: ThreadAccess) -> Row:
        row = await self._db.fetch_one(f"SELECT {COLUMNS} FROM threads WHERE {THIS_THREAD}", access.key())
        if row is None:
            raise ThreadNotFound
        return row

    async def update(self, access: ThreadAccess, metadata: dict[str, Any], ttl: Ttl | None, max_bytes: int) -> Row:
        row = await self._db.fetch_one(
            f"""
            UPDATE threads SET metadata = metadata || %(metadata)s::jsonb, updated_at = now()
                {", ttl_minutes = %(ttl_minutes)s, ttl_strategy = %(ttl_strategy)s" if ttl else ""}
            WHERE {THIS_THREAD}
              AND octet_length((metadata || %(metadata)s::jsonb)::text)
                  <= greatest(%(max)s, octet_length(metadata::text))
            RETURNING {COLUMNS}
            """,
            access.key() | {"metadata": dumps(metadata).decode(), "max": max_bytes} | (ttl.columns() if ttl else {}),
        )
        if row is None:
            await self.get(access)
            raise InvalidRequest(
                f"With these keys, the thread's metadata would be over the limit of {max_bytes} bytes."
            )
        return row

    async def undo_creation(self, access: ThreadAccess) -> None:
        """Deletes a thread that this request has just created. Any other goes through privacy/erasure.py."""
        await self._db.fetch(f"DELETE FROM threads WHERE {THIS_THREAD}", access.key())

    async def discard(self, access: ThreadAccess) -> None:
        """Delete a stateless run's thread early, once its result has been delivered."""
        query = f"DELETE FROM threads WHERE {THIS_THREAD} AND discard_at IS NOT NULL AND NOT is_held(thread_id)"
        await self._db.fetch(query, access.key())

    async def discard_once(self, batch: int = 200) -> int:
        rows = await self._db.fetch(
            """
            DELETE FROM threads WHERE thread_id = ANY (ARRAY(
                SELECT thread_id FROM threads WHERE discard_at <= now() AND NOT is_held(thread_id)
                LIMIT %(batch)s FOR UPDATE SKIP LOCKED
            )) RETURNING 1
            """,
            {"batch": batch},
        )
        return len(rows)

    async def take_fence(self, access: ThreadAccess) -> int | None:
        """Takes a new fence for a state edit, or returns None if the thread has a run. A later run raises it again."""
        row = await self._db.fetch_one(
            f"""
            UPDATE threads SET {TAKE_WITHOUT_RUN}, {UNMARK}
            WHERE {THIS_THREAD} AND open_runs = 0 RETURNING fence
            """,
            access.key(),
        )
        return row["fence"] if row else None

    async def _create_many(self, batch: Sequence[dict[str, Any]]) -> list[Row | None]:
        rows = await self._db.fetch(
            f"""
            WITH wanted AS (
                SELECT DISTINCT ON (thread_id) * FROM ROWS FROM (
                    jsonb_to_recordset(%(batch)s::jsonb)
                    AS (thread_id text, tenant_id text, owner_id text, metadata jsonb, key jsonb,
                        ttl_minutes float8, ttl_strategy text)
                ) WITH ORDINALITY ORDER BY thread_id, ordinality
            ), created AS (
                INSERT INTO threads (thread_id, tenant_id, user_id, metadata, ttl_minutes, ttl_strategy)
                SELECT thread_id, tenant_id, owner_id, metadata, ttl_minutes, ttl_strategy
                FROM wanted WHERE NOT has_checkpoints(thread_id)
                ON CONFLICT DO NOTHING RETURNING {SUMMARY}
            )
            SELECT created.*, ordinality AS number, CASE WHEN key IS NOT NULL THEN remember_key(key, thread_id) END
            FROM created JOIN wanted USING (thread_id)
            """,
            {"batch": orjson.dumps(batch).decode()},
        )
        return in_order(rows, len(batch))
