"""Deletes threads, users and tenants from every table and from the archive. Each step can be repeated."""

import asyncio
import time
from collections.abc import Callable, Sequence

import psycopg

from threadgate.auth.caller import Caller, Permission
from threadgate.auth.handlers import Handlers, as_id
from threadgate.checkpoints.pruning import keep_latest
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import ArchiveUnavailable, ThreadBusy, ThreadNotFound, ThreadOnHold
from threadgate.fields import canonical_uuid
from threadgate.logs import log
from threadgate.observability import audit
from threadgate.privacy.stock_store import erase_stock_items
from threadgate.retention.archive import Archive
from threadgate.retention.archived_children import ArchivedChildren
from threadgate.retention.tables import IN_SCOPE, THEIRS, USER_TABLES, memory_scope
from threadgate.retention.user_erasure import erasure_statements
from threadgate.threads.access import AccessControl, ThreadAccess

# A thread's id and its owner, once the caller's right to delete it has been checked.
_OwnedThread = tuple[str, str]
_BATCH = 100
_CANCEL_WAIT_SECONDS = 20
# Bounded, because a user who is not blocked can go on making threads.
_PASSES = 10
_UNFINISHED = """
    SELECT thread_id, run_id FROM runs
    WHERE tenant_id = %(tenant_id)s AND %(user_id)s IN (user_id, on_behalf_of)
      AND (status = 'pending' OR status = 'running')
"""
_STREAMED_ON = f"SELECT DISTINCT thread_id FROM runs WHERE {THEIRS} AND events_kept"
_KEPT_RECORDS = "approvals WHERE deleted_thread_id IS NOT NULL AND tenant_id = %(tenant_id)s"


class Eraser:
    def __init__(
        self, db: Database, access: AccessControl, archive: Archive, wake: Callable[[], None], handlers: Handlers
    ) -> None:
        self._handlers = handlers
        self._db, self._access, self._archive, self._wake = db, access, archive, wake
        self._children = ArchivedChildren(db, archive)

    async def erase_one(self, caller: Caller, thread_id: str) -> None:
        threads = await self._find_all(caller, [thread_id])
        if not threads and not await self._erase_kept_records(caller, [thread_id]):
            raise ThreadNotFound
        await self._erase(caller, threads)

    async def erase_listed(self, caller: Caller, thread_ids: Sequence[str]) -> int:
        """Erases these threads. It passes over those that the caller is unrelated to, like ids that do not exist."""
        return await self._erase_unless_held(caller, await self._find_all(caller, thread_ids))

    async def erase_own(self, caller: Caller, thread_ids: Sequence[str]) -> int:
        caller.require(Permission.DELETE)
        if self._handlers.active:
            thread_ids = [one for one in thread_ids if await self._passes_handler(caller, one)]
        return await self._erase_unless_held(caller, [(thread_id, caller.user_id) for thread_id in thread_ids])

    async def prune_history(self, caller: Caller, thread_ids: Sequence[str]) -> int:
        found = await asyncio.gather(*(self._open(caller, thread_id) for thread_id in set(thread_ids)))
        live = sorted({access.thread_id for access in found if access})
        await self._refuse_held(live)
        return sum([await keep_latest(self._db, thread_id) for thread_id in live])

    async def erase_user_or_tenant(self, admin: Caller, user_id: str | None) -> int:
        """Erases one user of the administrator's tenant, or without `user_id` the whole tenant."""
        admin.require(Permission.ADMIN)
        people = {"tenant_id": admin.tenant_id, "user_id": user_id}
        theirs = THEIRS if user_id else "tenant_id = %(tenant_id)s"
        for held in await self._db.fetch(
            f"SELECT thread_id FROM threads WHERE {theirs} AND held_at IS NOT NULL LIMIT 1", people
        ):
            raise _on_hold(held["thread_id"])
        await self._db.fetch(f"DELETE FROM crons WHERE {theirs}", people)  # first, or they would start new runs
        rows = await self._db.fetch(
            f"SELECT thread_id, user_id FROM threads WHERE {theirs}"
            f" UNION SELECT thread_id, user_id FROM archives WHERE {theirs} ORDER BY 1",
            people,
        )
        try:
            erased = 0
            for _ in range(_PASSES):
                threads = [(row["thread_id"], row["user_id"]) for row in rows]
                # Records go below, by whose they are. Under the same ids may be those of others' deleted threads.
                erased += await self._erase(admin, threads, leave_records=True)
                if user_id:
                    await self._erase_from_others_threads(people)
                # Their graphs may have started threads and runs meanwhile, with `get_client()`.
                await self._db.fetch("SELECT await_run_requests(%(tenant_id)s)", people)
                rows = await self._db.fetch(f"SELECT thread_id, user_id FROM threads WHERE {theirs} ORDER BY 1", people)
                if not rows and not await self._db.fetch(_UNFINISHED, people):
                    break
            if user_id:
                await self._archive.erase_guest(admin.tenant_id, user_id)
            await self._archive.remove_unlisted(admin.tenant_id, user_id)
        finally:
            whose = "AND %(user_id)s IN (owner_id, requested_by)" if user_id else ""
            await self._db.fetch(f"DELETE FROM {_KEPT_RECORDS} {whose}", people)
            for statement in erasure_statements(despite_hold=True, whole_tenant=not user_id):
                await self._db.fetch(statement, people)
            await self._db.fetch(f"SELECT withdraw_copied_values(assistant_id) FROM assistants WHERE {theirs}", people)
            for table in USER_TABLES:
                await self._db.fetch(f"DELETE FROM {table} WHERE {theirs}", people)
            # Last: their runs have lost their fences by now, so nothing writes to it again.
            await self._db.fetch(f"DELETE FROM store WHERE {IN_SCOPE}", memory_scope(admin.tenant_id, user_id))
            await erase_stock_items(self._db, admin.tenant_id, user_id)
        entry = audit.entries("user_erased", erased=user_id) if user_id else audit.entries("tenant_erased")
        await self._db.fetch("SELECT record_audit(%(entry)s::jsonb)", {"entry": entry})
        if user_id:
            log.info("user_erased", erased_user_id=user_id)
        else:
            log.info("tenant_erased")
        return erased

    async def _passes_handler(self, caller: Caller, thread_id: str) -> bool:
        narrowed = await self._handlers.ask(caller, "threads", "delete", {"thread_id": as_id(thread_id)})
        return await self._access.passes_filters(narrowed, thread_id)

    async def _erase_kept_records(self, caller: Caller, thread_ids: list[str]) -> bool:
        """Erases, for an administrator only, the reviewers' records that outlived these deleted threads."""
        if Permission.ADMIN not in caller.permissions:
            return False
        rows = await self._db.fetch(
            f"""
            WITH erased AS (DELETE FROM {_KEPT_RECORDS} AND deleted_thread_id = ANY (%(ids)s) RETURNING 1)
            SELECT record_audit(%(audit)s::jsonb) WHERE EXISTS (SELECT FROM erased)
            """,
            caller.key()
            | {"ids": [canonical_uuid(one) or one for one in thread_ids], "audit": audit.entries("approvals_erased")},
        )
        return bool(rows)

    async def _open(self, caller: Caller, thread_id: str) -> ThreadAccess | None:
        access = await self._access.find(caller, thread_id, erasing=True)
        if access:
            access.require(Permission.DELETE, Permission.ADMIN)
        return access

    async def _find_all(self, caller: Caller, thread_ids: Sequence[str]) -> list[_OwnedThread]:
        wanted = list(set(thread_ids))
        found = await asyncio.gather(*(self._find(caller, thread_id) for thread_id in wanted))
        threads = {thread for some in found for thread in some}
        # The id of a child is always a UUID.
        if missing := [
            one for name, some in zip(wanted, found, strict=True) if not some and (one := canonical_uuid(name))
        ]:
            whose = caller.tenant_id, None if Permission.ADMIN in caller.permissions else caller.user_id
            await self._children.list_older(*whose)
            threads.update(await self._children.find(*whose, missing))
        return sorted(threads)

    async def _find(self, caller: Caller, thread_id: str) -> list[_OwnedThread]:
        """Finds the live thread, or else archived ones with this id, which only their owner or an admin may erase."""
        archived: list[Row] = []
        if canonical_uuid(thread_id) is None and thread_id.isprintable():  # an adopted id, which `find` would refuse
            archived = await self._archived(caller, thread_id)
        if not archived and (access := await self._open(caller, thread_id)):
            return [(access.thread_id, access.owner_id)]
        archived = archived or await self._archived(caller, canonical_uuid(thread_id) or thread_id)
        return [(row["thread_id"], row["user_id"]) for row in archived]

    async def _archived(self, caller: Caller, thread_id: str) -> list[Row]:
        return await self._db.fetch(
            """
            SELECT DISTINCT thread_id, user_id FROM archives
            WHERE thread_id = %(thread_id)s AND tenant_id || '' = %(tenant_id)s AND (%(admin)s OR user_id = %(user_id)s)
            """,
            caller.key() | {"thread_id": thread_id, "admin": Permission.ADMIN in caller.permissions},
        )

    async def _erase_unless_held(self, caller: Caller, threads: list[_OwnedThread]) -> int:
        if len(threads) > _BATCH:  # one batch is refused whole by the database
            await self._refuse_held([thread_id for thread_id, _ in threads])
        return await self._erase(caller, threads)

    async def _refuse_held(self, thread_ids: list[str]) -> None:
        for held in await self._db.fetch(
            "SELECT id FROM unnest(%(ids)s::text[]) AS id WHERE is_held(id) LIMIT 1", {"ids": thread_ids}
        ):
            raise _on_hold(held["id"])

    async def _erase(self, caller: Caller, threads: list[_OwnedThread], *, leave_records: bool = False) -> int:
        with_records = Permission.ADMIN in caller.permissions and not leave_records
        erased, objects = 0, []
        for start in range(0, len(threads), _BATCH):
            batch = threads[start : start + _BATCH]
            try:
                (row,) = await self._db.fetch(
                    "SELECT * FROM erase_threads(%(tenant_id)s, %(threads)s::jsonb, %(entry)s::jsonb, %(records)s)",
                    {
                        "records": with_records,
                        "tenant_id": caller.tenant_id,
                        "threads": dumps(batch).decode(),
                        "entry": dumps(audit.entry("thread_deleted")).decode(),
                    },
                )
            except psycopg.errors.RestrictViolation as error:
                raise _on_hold(error.diag.message_detail) from None
            # The audit has them too, but a restored backup loses that.
            log.info("threads_erased", thread_ids=[thread_id for thread_id, _ in batch])
            erased += row["erased"]
            objects += row["objects"]
            if row["busy"]:
                self._wake()
        try:
            await self._archive.remove(objects)
            children = await self._children.erase(caller.tenant_id, threads)
            if children and with_records:
                await self._erase_kept_records(caller, children)
        except ArchiveUnavailable as error:
            raise ArchiveUnavailable(f"Archived copies are not erased yet: send this again. {error.detail}") from error
        return erased

    async def _erase_from_others_threads(self, user: Row) -> None:
        """Takes a user's requests, votes, runs and comments off shared threads. One on hold keeps the last two."""
        deadline = time.monotonic() + _CANCEL_WAIT_SECONDS
        while True:
            # First, so that no more of their work is decided.
            await self._db.fetch("SELECT withdraw_requests(%(tenant_id)s, %(user_id)s)", user)
            if not (unfinished := await self._db.fetch(_UNFINISHED, user)):
                break
            if time.monotonic() > deadline:
                raise ThreadBusy("A run of this user has not stopped yet. Block the user, and send this again.")
            for run in unfinished:
                await self._db.fetch("SELECT cancel_runs(%(thread_id)s, ARRAY[%(run_id)s], 'interrupt')", run)
            self._wake()
            await asyncio.sleep(0.1)
        await self._db.fetch("SELECT withdraw_requests(%(tenant_id)s, %(user_id)s)", user)  # a cancel leaves a pause
        await self._db.fetch("SELECT withdraw_votes(%(tenant_id)s, %(user_id)s)", user)
        streamed_on = await self._db.fetch(_STREAMED_ON, user)
        for statement in erasure_statements(despite_hold=False):
            await self._db.fetch(statement, user)
        for thread in streamed_on:
            await self._db.fetch("SELECT release_pieces(%(thread_id)s, 0)", thread)


def _on_hold(thread_id: str | None) -> ThreadOnHold:
    return ThreadOnHold(f"The thread {thread_id} is on legal hold. An administrator must lift the hold first.")
