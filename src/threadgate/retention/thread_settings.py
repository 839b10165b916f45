"""What owners and administrators decide about one thread's life: closing it, and legal hold."""

from threadgate.auth.caller import Caller
from threadgate.db.pool import Database, Row
from threadgate.errors import InvalidRequest, ThreadBusy, ThreadNotFound
from threadgate.observability import audit
from threadgate.retention.rules import CLOSED, RULE, Rules
from threadgate.threads.access import ThreadAccess
from threadgate.threads.queries import THIS_THREAD, UNMARK


class ThreadRetention:
    def __init__(self, db: Database, rules: Rules) -> None:
        self._db, self._rules = db, rules

    async def show(self, access: ThreadAccess) -> Row:
        row = await self._db.fetch_one(
            f"""
            SELECT CASE WHEN parent_id IS NULL AND rule.idle < 1e10 THEN jsonb_build_object(
                    'strategy', rule.strategy, 'ttl_minutes', rule.idle / 60,
                    'expires_at', active_at + make_interval(secs => rule.idle)
                ) END AS ttl,
                CASE WHEN {CLOSED} THEN closed_at END AS closed_at,
                CASE WHEN marked_for = active_at THEN marked_at END AS marked_at, kept_for
            FROM threads, {RULE}, activity_of(thread_id) WHERE {THIS_THREAD}
            """,
            access.key() | self._rules.parameter,
        )
        if row is None:
            raise ThreadNotFound
        return row

    async def close(self, access: ThreadAccess) -> None:
        """Closes the thread, unless it has a run: any activity opens it again, and the end of a run is activity."""
        row = await self._db.fetch_one(
            f"UPDATE threads SET updated_at = now(), closed_at = now()"
            f" WHERE {THIS_THREAD} AND open_runs = 0 RETURNING 1",
            access.key(),
        )
        if row is None:
            raise ThreadBusy

    async def reopen(self, access: ThreadAccess) -> None:
        await self._db.fetch(
            f"UPDATE threads SET updated_at = now(), closed_at = NULL WHERE {THIS_THREAD} AND {CLOSED}", access.key()
        )

    async def set_hold(self, access: ThreadAccess, held: bool) -> None:
        if held and access.temporary:
            raise InvalidRequest("This is the thread of a stateless run, which keeps nothing to hold.")
        row = await self._db.fetch_one(
            f"""
            WITH changed AS (
                UPDATE threads SET held_at = CASE WHEN %(held)s THEN coalesce(held_at, now()) END, {UNMARK}
                WHERE {THIS_THREAD} RETURNING 1
            )
            SELECT record_audit(%(audit)s::jsonb) FROM changed
            """,
            access.key() | {"held": held, "audit": audit.entries("hold_placed" if held else "hold_lifted")},
        )
        if row is None:
            raise ThreadNotFound

    async def holds(self, admin: Caller, limit: int, offset: int) -> list[Row]:
        return await self._db.fetch(
            """
            SELECT thread_id, user_id, held_at FROM threads WHERE tenant_id = %(tenant_id)s AND held_at IS NOT NULL
            ORDER BY held_at, thread_id LIMIT %(limit)s OFFSET %(offset)s
            """,
            admin.key() | {"limit": limit, "offset": offset},
        )
