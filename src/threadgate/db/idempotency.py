"""Idempotency-Key. The statement that creates something stores the key; a repeat finds it here."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import orjson
import psycopg

from threadgate.db.changes import KeyRow
from threadgate.db.pool import Database, Row
from threadgate.errors import GatewayError, IdempotencyConflict


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    tenant_id: str
    user_id: str
    key: str
    digest: str

    def fields(self) -> dict[str, Any]:
        return {"tenant_id": self.tenant_id, "user_id": self.user_id, "key": self.key, "digest": self.digest}

    def row(self, created_id: str) -> KeyRow:
        """Makes the row that `remember_key` stores, in the statement that creates `created_id`."""
        return KeyRow(self.tenant_id, self.user_id, self.key, self.digest, created_id)


def key_parameter(key: IdempotencyKey | None, created_id: str) -> str | None:
    """The first argument of `remember_key`."""
    return orjson.dumps(key.row(created_id)).decode() if key else None


async def at_most_once[T](
    db: Database, key: IdempotencyKey | None, create: Callable[[], Awaitable[T]], recall: Callable[[Row], Awaitable[T]]
) -> T:
    """`recall` gets the `thread_id` and `created_id` that the first request stored."""
    if key is None:
        return await create()
    earlier = await find_earlier(db, key)
    if earlier is None:
        try:
            return await create()
        except GatewayError, psycopg.errors.UniqueViolation:
            earlier = await find_earlier(db, key)  # its twin may have got in first, and be the reason for the refusal
            if earlier is None:
                raise
    return await recall(earlier)


async def find_earlier(db: Database, key: IdempotencyKey) -> Row | None:
    row = await db.fetch_one(
        "SELECT digest, thread_id, created_id FROM idempotency_keys"
        " WHERE tenant_id = %(tenant_id)s AND user_id = %(user_id)s AND key = %(key)s",
        key.fields(),
    )
    if row and row["digest"] != key.digest:
        raise IdempotencyConflict
    return row


async def forget_keys_once(db: Database, keep_seconds: float, batch: int = 1000) -> int:
    rows = await db.fetch(
        """
        DELETE FROM idempotency_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM idempotency_keys WHERE created_at < now() - make_interval(secs => %(keep)s)
            LIMIT %(batch)s FOR UPDATE SKIP LOCKED
        )) RETURNING 1
        """,
        {"keep": keep_seconds, "batch": batch},
    )
    return len(rows)
