"""Archived threads: their objects, and the `archives` table that lists them."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager

from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import ArchiveUnavailable
from threadgate.logs.faults import Fault, report_fault
from threadgate.memory.store import scope_label
from threadgate.retention.snapshot import Snapshot
from threadgate.retention.storage import Storage, open_storage
from threadgate.retention.tables import labels_of
from threadgate.retention.user_erasure import erase_from_snapshot, guests_of

# An object whose writer has not been heard of for this long is removed.
_WRITING_MINUTES = 15
_WRITES_AT_ONCE = 16
_PAGE = 500
_NOT_SET = "Threads have been archived, but THREADGATE_ARCHIVE_URL is not set."


def _folder_of(tenant_id: str, user_id: str | None) -> str:
    return "/".join(labels_of(tenant_id, user_id))


class Archive:
    def __init__(self, db: Database, url: str | None) -> None:
        self._db, self._storage = db, open_storage(url)

    @property
    def enabled(self) -> bool:
        return self._storage is not None

    async def write(self, snapshots: Sequence[Snapshot]) -> list[str]:
        """Stores and verifies snapshots. The caller sets `kept` on those that it needs, then calls `finish_writing`."""
        names, entries = [], []
        for snapshot in snapshots:
            key = snapshot.key()
            # Never the same name twice: a sweeper that wakes late must not overwrite a newer object.
            folder, thread = _folder_of(key["tenant_id"], key["user_id"]), scope_label(key["thread_id"])
            names.append(f"{folder}/{thread}-{uuid.uuid4().hex}.json.zst")
            entries.append(key | {"object": names[-1], "guests": guests_of(snapshot), "children": snapshot.children})
        await self._db.fetch(
            """
            INSERT INTO archives (object, thread_id, tenant_id, user_id, guests, children, writing_until)
            SELECT object, thread_id, tenant_id, user_id, guests, children, now() + make_interval(mins => %(minutes)s)
            FROM jsonb_populate_recordset(NULL::archives, %(entries)s::jsonb)
            """,
            {"entries": dumps(entries).decode(), "minutes": _WRITING_MINUTES},
        )
        turns = asyncio.Semaphore(_WRITES_AT_ONCE)

        async def write_one(name: str, snapshot: Snapshot) -> None:
            async with turns:
                await self._put_and_verify(name, await asyncio.to_thread(snapshot.encode))

        outcomes = await asyncio.gather(*map(write_one, names, snapshots, strict=True), return_exceptions=True)
        if failure := next(filter(None, outcomes), None):
            await self._stop_writing(names)
            with self._reaching():
                raise failure
        return names

    async def finish_writing(self, names: list[str]) -> None:
        await self.remove(await self._stop_writing(names))

    async def read(self, name: str) -> Snapshot:
        with self._reaching() as storage:
            data = await storage.get(name)
        return await asyncio.to_thread(Snapshot.decode, data)

    async def kept(self, *, guest: str | None = None, **wanted: str | None) -> list[Row]:
        """Lists archived threads, newest first. `wanted` has any of thread_id, tenant_id and user_id."""
        conditions = [f"AND {column} = %({column})s" for column, value in wanted.items() if value is not None]
        return await self._db.fetch(
            f"""
            SELECT object, thread_id, tenant_id, user_id, archived_at FROM archives
            WHERE kept {" ".join(conditions)} {"AND %(guest)s = ANY (guests)" if guest else ""}
            ORDER BY archived_at DESC
            """,
            wanted | {"guest": guest},
        )

    async def remove(self, names: list[str]) -> None:
        """Removes objects that are no longer kept. One still being written keeps its row, to be removed again."""
        if not names:
            return
        with self._reaching() as storage:
            await storage.remove(names)
        await self._db.fetch(
            """
            DELETE FROM archives
            WHERE object = ANY (%(names)s) AND NOT kept AND coalesce(writing_until < now(), true)
            """,
            {"names": names},
        )

    async def remove_leftovers_once(self) -> int:
        """Removes a page of the objects that a kill, or an outage of the archive, left behind."""
        rows = await self._db.fetch(
            """
            UPDATE archives SET writing_until = NULL WHERE NOT kept AND object = ANY (ARRAY(
                SELECT object FROM archives WHERE NOT kept AND coalesce(writing_until < now(), true)
                LIMIT %(page)s FOR UPDATE SKIP LOCKED
            )) RETURNING object
            """,
            {"page": _PAGE},
        )
        await self.remove([row["object"] for row in rows])
        return len(rows)

    async def remove_unlisted(self, tenant_id: str, user_id: str | None) -> None:
        """Removes a user's or tenant's objects that the table does not list, as after restoring a backup."""
        if self.enabled:
            async for names in self._names_under(_folder_of(tenant_id, user_id)):
                listed = await self._db.fetch(
                    "SELECT object FROM archives WHERE object = ANY (%(names)s)", {"names": names}
                )
                await self.remove(list(set(names) - {row["object"] for row in listed}))

    async def erase_guest(self, tenant_id: str, user_id: str) -> None:
        """Rewrites, without this user's rows, the archived threads of others that they wrote in."""
        await self._db.fetch(  # a sweep that is writing one just now will find that it may not keep it
            "UPDATE archives SET writing_until = NULL"
            " WHERE NOT kept AND tenant_id = %(tenant)s AND %(user)s = ANY (guests)",
            {"tenant": tenant_id, "user": user_id},
        )
        while holding := await self.kept(tenant_id=tenant_id, guest=user_id):  # another erasure may come between
            for old in holding:
                await self.rewrite(old["object"], lambda snapshot: erase_from_snapshot(snapshot, user_id), user_id)

    async def rewrite(self, old: str, change: Callable[[Snapshot], None], erased_guest: str | None = None) -> None:
        """Replaces an object with a changed copy, unless it has been replaced, restored or erased meanwhile."""
        try:
            snapshot = await self.read(old)
        except ArchiveUnavailable:
            if await self._db.fetch("SELECT 1 FROM archives WHERE object = %(old)s AND kept", {"old": old}):
                raise
            return
        change(snapshot)
        (name,) = await self.write([snapshot])
        replaced = await self._db.fetch(
            """
            WITH old AS (
                UPDATE archives SET kept = false WHERE object = %(old)s AND kept AND EXISTS (
                    SELECT FROM archives WHERE object = %(new)s AND writing_until > now() FOR UPDATE
                ) RETURNING archived_at, guests
            )
            UPDATE archives SET kept = true, archived_at = old.archived_at, guests = array_remove(old.guests, %(guest)s)
            FROM old WHERE object = %(new)s RETURNING 1
            """,
            {"old": old, "new": name, "guest": erased_guest},
        )
        await self.finish_writing([name, old] if replaced else [name])

    async def require_if_used(self) -> None:
        """Raises if the archive is in use but not configured here, since a sweep would delete without archiving."""
        if not self.enabled and await self._db.fetch("SELECT 1 FROM archives LIMIT 1"):
            raise ArchiveUnavailable(_NOT_SET)

    async def check(self) -> None:
        name = f"check-{uuid.uuid4().hex}"
        with self._reaching() as storage:
            await self._put_and_verify(name, b"threadgate")
            await storage.remove([name])

    async def _put_and_verify(self, name: str, data: bytes) -> None:
        assert self._storage
        await self._storage.put(name, data)
        if await self._storage.get(name) != data:
            raise OSError(f"{name} came back different from what was written")

    async def _stop_writing(self, names: list[str]) -> list[str]:
        rows = await self._db.fetch(
            "UPDATE archives SET writing_until = NULL WHERE object = ANY (%(names)s) RETURNING object, kept",
            {"names": names},
        )
        return list(set(names) - {row["object"] for row in rows if row["kept"]})

    async def _names_under(self, prefix: str) -> AsyncIterator[list[str]]:
        with self._reaching() as storage:
            async for names in storage.names_under(prefix):
                yield names

    @contextmanager
    def _reaching(self) -> Iterator[Storage]:
        if self._storage is None:
            raise ArchiveUnavailable(_NOT_SET)
        try:
            yield self._storage
        except OSError as error:
            report_fault(Fault.ARCHIVE_UNAVAILABLE, error=str(error))
            raise ArchiveUnavailable from error


def explain(error: Exception) -> str:
    """Describes an error for an operator, who unlike a client may see its cause."""
    if isinstance(error, ArchiveUnavailable) and error.__cause__:
        return f"The archive at THREADGATE_ARCHIVE_URL cannot be used: {error.__cause__}"
    return str(error)
