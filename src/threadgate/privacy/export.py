"""A thread, or all that a user has, as JSON lines for people to keep. The last line is {"type": "end"}."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from threadgate.approvals.inbox import Inbox, InboxFilter, approval_json
from threadgate.assistants.records import all_own_versions
from threadgate.auth.caller import Caller, Permission
from threadgate.crons import records as crons
from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Database, Row
from threadgate.db.table_rules import ApiExport, Export
from threadgate.db.thread_tables import THREAD_TABLES
from threadgate.encoding import dumps, raw
from threadgate.errors import GatewayError, InvalidRequest, ThreadNotFound, Unavailable
from threadgate.logs import log
from threadgate.retention.archive import Archive
from threadgate.retention.tables import IN_SCOPE, THEIRS, memory_scope
from threadgate.runs.models import RunList
from threadgate.runs.queries import Runs, run_json
from threadgate.threads.access import AccessControl, ThreadAccess
from threadgate.threads.models import HistoryQuery
from threadgate.threads.queries import THIS_THREAD, Threads, thread_json
from threadgate.threads.state import States, state_json

Line = dict[str, Any]
_PAGE = 100
_STATES_AT_ONCE = 20
_MEMORY = ListedColumns(
    "prefix, key, created_at, updated_at", ("value",), (), "store WHERE prefix = %(row_prefix)s AND key = %(row_key)s"
)


async def as_json_lines(lines: AsyncIterator[Line]) -> AsyncGenerator[bytes]:
    """An empty chunk follows each line, so that those who pass it on let go of it before the next is read."""
    async for line in lines:
        yield dumps(line, newline=True)
        line.clear()  # each generator that it came through still refers to it
        yield b""
    yield b'{"type":"end"}\n'


class Exporter:
    def __init__(
        self,
        db: Database,
        access: AccessControl,
        threads: Threads,
        states: States,
        inbox: Inbox,
        archive: Archive,
    ) -> None:
        self._db, self._access, self._threads, self._states = db, access, threads, states
        self._inbox, self._archive, self._runs = inbox, archive, Runs(db)

    async def thread(self, access: ThreadAccess) -> AsyncIterator[Line]:
        """Yields the lines of each table that is declared as exported. Raises ThreadNotFound once access ends."""
        for table in THREAD_TABLES:
            if table.export:
                part = "history" if table.export == "state" else table.name
                async for line in _or_named(part, access.thread_id, self._lines(access, table.name, table.export)):
                    await self._confirm(access)
                    yield line

    async def user(self, caller: Caller) -> AsyncIterator[Line]:
        caller.require(Permission.READ)
        owned = f"SELECT thread_id FROM threads WHERE {THEIRS} AND NOT temporary ORDER BY created_at"
        for row in await self._db.fetch(owned, caller.key()):
            try:
                if access := await self._access.find(caller, row["thread_id"]):
                    async for line in self.thread(access):
                        yield line
            except ThreadNotFound, InvalidRequest:  # the second for an adopted id that is no UUID
                continue  # deleted meanwhile
        for entry in await self._archive.kept(**caller.key()):
            async for line in _or_named("archive", entry["thread_id"], self._archived_lines(entry)):
                yield line
        async for item in self._memory(caller):
            yield {"type": "memory", **item}
        async for row in all_own_versions(self._db, caller):
            yield {"type": "assistant", **row}
        async for row in await read_listing(
            self._db, crons.LISTED, f"SELECT * FROM crons WHERE {THEIRS}", caller.key()
        ):
            yield {"type": "cron", **crons.cron_json(row)}

    async def _archived_lines(self, entry: Row) -> AsyncIterator[Line]:
        snapshot = await self._archive.read(entry["object"])
        for thread in snapshot.tables["threads"]:
            yield {
                "type": "archived_thread",
                "thread_id": thread["thread_id"],
                "archived_at": entry["archived_at"],
                "metadata": raw(thread["metadata"]),
                "values": raw(snapshot.values_of(thread)),
            }

    async def _confirm(self, access: ThreadAccess) -> None:
        """A client sets the pace, so any time may lie between two lines. By then the id may be another owner's."""
        current = None
        with suppress(InvalidRequest):
            current = await self._access.find(access.caller, access.thread_id)
        if not (current and current.owner_id == access.owner_id and current.may(Permission.READ)):
            raise ThreadNotFound("The thread has been deleted, or is no longer shared with you.")

    def _lines(self, access: ThreadAccess, table: str, export: Export | ApiExport) -> AsyncIterator[Line]:
        match export:
            case Export():
                return self._row_lines(access, table, export)
            case "thread":
                return self._thread_line(access)
            case "state":
                return self._state_lines(access)
            case "run":
                return self._run_lines(access)
            case "approval":
                return self._approval_lines(access)

    async def _row_lines(self, access: ThreadAccess, table: str, export: Export) -> AsyncIterator[Line]:
        query = f"""
            SELECT {", ".join(export.columns.split())} FROM {table}
            WHERE thread_id = %(thread_id)s AND EXISTS (SELECT FROM threads WHERE {THIS_THREAD})
            ORDER BY {export.order_by} LIMIT {_PAGE} OFFSET %(offset)s
        """
        async for row in _paged(lambda offset: self._db.fetch(query, access.key() | {"offset": offset})):
            values = {name: raw(value) if isinstance(value, bytes) else value for name, value in row.items()}
            yield values | {"type": export.line_type, "thread_id": access.thread_id}

    async def _thread_line(self, access: ThreadAccess) -> AsyncIterator[Line]:
        yield {"type": "thread", **thread_json(await self._threads.get(access))}

    async def _state_lines(self, access: ThreadAccess) -> AsyncIterator[Line]:
        query = HistoryQuery(limit=_STATES_AT_ONCE)
        while states := [state_json(snapshot) for snapshot in await self._states.history(access, query)]:
            query.before = states[-1]["checkpoint_id"]
            for state in states:
                # Encoded here, where a value that cannot be is this thread's failure alone.
                yield {
                    "type": "state",
                    "thread_id": access.thread_id,
                    "values": raw(dumps(state.pop("values"))),
                    **state,
                }
                state.clear()

    async def _run_lines(self, access: ThreadAccess) -> AsyncIterator[Line]:
        async for run in _paged(lambda offset: self._runs.of_thread(access, RunList(limit=_PAGE, offset=offset))):
            yield {"type": "run", **run_json(run)}

    async def _approval_lines(self, access: ThreadAccess) -> AsyncIterator[Line]:
        for kind in (None, "question"):
            wanted = InboxFilter(thread_id=access.thread_id, kind=kind, limit=_PAGE)
            async for approval in self._approvals_in(access.caller, wanted):
                yield {"type": "approval", **approval_json(approval)}

    def _approvals_in(self, caller: Caller, wanted: InboxFilter) -> AsyncIterator[Row]:
        return _paged(lambda offset: self._inbox.search(caller, wanted.model_copy(update={"offset": offset})))

    async def _memory(self, caller: Caller) -> AsyncIterator[Row]:
        after = {"prefix": "", "key": ""}
        while rows := await read_listing(
            self._db,
            _MEMORY,
            f"""
            SELECT * FROM store
            WHERE {IN_SCOPE} AND (prefix, key) > (%(prefix)s, %(key)s) ORDER BY prefix, key LIMIT %(limit)s
            """,
            memory_scope(caller.tenant_id, caller.user_id) | after | {"limit": _PAGE},
        ):
            after = {name: rows.rows[-1][name] for name in after}
            async for row in rows:
                yield {"namespace": row.pop("prefix").split(".")[2:], **row}


async def _or_named(part: str, thread_id: str, lines: AsyncIterator[Line]) -> AsyncIterator[Line]:
    """Ends with a line that names this part of a thread if it cannot be read, so that the export goes on."""
    try:
        async for line in lines:
            yield line
    except ThreadNotFound, Unavailable:
        raise
    except Exception as error:
        log.warning("export_incomplete", part=part, thread_ids=[thread_id], exc_info=error)
        detail = (
            error.detail if isinstance(error, GatewayError) else "It cannot be read. The server's log has the cause."
        )
        yield {"type": f"{part}_unavailable", "thread_id": thread_id, "detail": detail}


async def _paged(read: Callable[[int], Awaitable[Listing | list[Row]]]) -> AsyncIterator[Row]:
    offset = 0
    while rows := await read(offset):
        for position in range(len(rows)):
            if row := rows[position] if isinstance(rows, list) else await rows.whole(position):
                yield row
        offset += len(rows)
