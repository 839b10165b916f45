"""Users and sessions that an administrator has shut out."""

import asyncio
import time
from collections.abc import Sequence

from threadgate.auth.caller import Caller
from threadgate.db.batch import Batcher
from threadgate.db.pool import Database, Row
from threadgate.errors import Blocked

# No replica answers from a copy that is older than this, and a change waits this long before it is confirmed.
MAX_STALENESS_SECONDS = 0.5


class BlockList:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._entries: set[tuple[str, str, str]] = set()
        self._version: str | None = None
        self._read_at = float("-inf")
        self._refresh: Batcher[None, None] = Batcher(self._read)

    async def check(self, caller: Caller) -> None:
        if await self.is_blocked(caller.tenant_id, caller.user_id, caller.session_id):
            raise Blocked

    async def is_blocked(self, tenant_id: str, user_id: str, session_id: str | None) -> bool:
        if time.monotonic() - self._read_at > MAX_STALENESS_SECONDS:
            await self._refresh.submit(None)
        return (tenant_id, "user", user_id) in self._entries or (tenant_id, "session", session_id) in self._entries

    async def change(self, admin: Caller, kind: str, name: str, blocked: bool, audit_entries: str) -> None:
        """Returns once every replica has to know."""
        change = (
            "INSERT INTO blocks (tenant_id, kind, name, blocked_by)"
            " VALUES (%(tenant_id)s, %(kind)s, %(name)s, %(user_id)s) ON CONFLICT DO NOTHING"
            if blocked
            else "DELETE FROM blocks WHERE (tenant_id, kind, name) = (%(tenant_id)s, %(kind)s, %(name)s)"
        )
        await self._db.fetch(
            f"WITH changed AS ({change} RETURNING 1) SELECT record_audit(%(audit)s::jsonb) FROM changed",
            admin.key() | {"kind": kind, "name": name, "audit": audit_entries},
        )
        await asyncio.sleep(MAX_STALENESS_SECONDS)

    async def of_tenant(self, admin: Caller) -> list[Row]:
        return await self._db.fetch(
            "SELECT kind, name, blocked_by, created_at FROM blocks WHERE tenant_id = %(tenant_id)s ORDER BY block_id",
            admin.key(),
        )

    async def _read(self, waiters: Sequence[None]) -> Sequence[None]:
        started = time.monotonic()
        if started - self._read_at > MAX_STALENESS_SECONDS:
            (row,) = await self._db.fetch(
                """
                SELECT version, CASE WHEN version IS DISTINCT FROM %(known)s THEN
                    (SELECT jsonb_agg(ARRAY[tenant_id, kind, name]) FROM blocks) END AS entries
                FROM (SELECT count(*) || ':' || coalesce(sum(block_id), 0) AS version FROM blocks) AS latest
                """,
                {"known": self._version},
            )
            if row["version"] != self._version:
                self._entries, self._version = set(map(tuple, row["entries"] or ())), row["version"]
            self._read_at = started
        return waiters
