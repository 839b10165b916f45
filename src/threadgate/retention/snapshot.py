"""Every row of a thread and its children, as an archive stores them: JSON under zstd.

Values are in PostgreSQL's text form, beside their column names, so a later schema's new columns get their defaults.
"""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import orjson
import zstandard
from psycopg import sql

from threadgate.content.reading import joined
from threadgate.content.writing import digest_in
from threadgate.db.pool import Connection, Database
from threadgate.retention.tables import archived_columns, declaration_of

FORMAT = 2
Record = dict[str, str | None]


class UnreadableSnapshot(Exception):
    pass


@dataclass(slots=True)
class Snapshot:
    # The first record of "threads" is the thread itself, and a child comes after its parent.
    tables: dict[str, list[Record]]
    # In format 1, which 0.1 wrote, approvals are not labelled as they are now. Restoring it does that.
    format: int = FORMAT

    @property
    def thread(self) -> Record:
        return self.tables["threads"][0]

    def key(self) -> dict[str, str]:
        return {name: str(self.thread[name]) for name in ("thread_id", "tenant_id", "user_id")}

    @property
    def children(self) -> list[str]:
        return [str(thread["thread_id"]) for thread in self.tables["threads"][1:]]

    def values_of(self, thread: Record) -> bytes | None:
        """The JSON of a record of "threads", as the SQL function `whole_json` would give it."""
        pieces = {
            uuid.UUID(one["digest"]).bytes: (_bytes(one["data"]), _digests(one["parts"]))
            for one in self.tables.get("pieces", ())
            if one["thread_id"] == thread["thread_id"]
        }
        stored = _bytes(thread["state_values"])
        return joined(pieces, bytes.fromhex(root)) if (root := digest_in(stored)) else stored or None

    def remove_children(self, thread_ids: Sequence[str]) -> set[str]:
        """Removes the rows of these children and of their descendants, and returns the ids of both."""
        removed = set(thread_ids)
        for thread in self.tables["threads"][1:]:
            if thread["parent_id"] in removed:
                removed.add(str(thread["thread_id"]))
        runs = {run["run_id"] for run in self.tables.get("runs", ()) if run["thread_id"] in removed}
        for name, records in self.tables.items():
            column, gone = ("run_id", runs) if declaration_of(name).belongs_to_run else ("thread_id", removed)
            records[:] = [record for record in records if record[column] not in gone]
        return removed

    def encode(self) -> bytes:
        document = orjson.dumps({"format": self.format, "tables": self.tables})
        return zstandard.ZstdCompressor(write_checksum=True).compress(document)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            document = orjson.loads(zstandard.decompress(data))
        except (zstandard.ZstdError, ValueError) as error:
            raise UnreadableSnapshot(f"it is damaged ({error})") from None
        if document["format"] not in range(1, FORMAT + 1):
            raise UnreadableSnapshot(f"it has format {document['format']}, and this version reads up to {FORMAT}")
        if document["format"] == 1:
            _move_columns_of_format_1(document["tables"])
        for thread in document["tables"]["threads"]:
            thread.pop("state_version", None)  # a dropped column, which older archives have
        return cls(document["tables"], document["format"])

    async def insert(self, conn: Connection, schema: dict[str, list[str]]) -> None:
        for name, records in self.tables.items():
            for column in {column for record in records for column, value in record.items() if value is not None}:
                if column not in schema.get(name, ()):
                    raise UnreadableSnapshot(f"this database has no column {name}.{column}. Run `threadgate migrate`")
        for name, present in schema.items():
            if records := self.tables.get(name, []):
                columns = [column for column in present if column in records[0]]
                statement = sql.SQL("COPY {} ({}) FROM STDIN").format(
                    sql.Identifier(name), sql.SQL(", ").join(map(sql.Identifier, columns))
                )
                async with conn.cursor() as cursor, cursor.copy(statement) as copy:
                    for record in records:
                        await copy.write_row([record[column] for column in columns])


def _digests(array: str | None) -> bytes:
    return b"".join(uuid.UUID(one).bytes for one in re.findall("[0-9a-f-]+", array or ""))


def _bytes(text: str | None) -> bytes:
    return bytes.fromhex((text or "").removeprefix("\\x"))


def _move_columns_of_format_1(tables: dict[str, list[Record]]) -> None:
    for run in tables.get("runs", ()):
        run.pop("approved", None)
    pauses: dict[str | None, Record] = {}
    for approval in tables.get("approvals", ()):
        approval.pop("carries", None)
        if request := approval.pop("pinned", None):
            shared = {
                name: approval[name] for name in ("thread_id", "tenant_id", "graph_id", "assistant_id", "checkpoint_id")
            }
            pauses[approval["thread_id"]] = shared | {
                "user_id": approval["requested_by"],
                "request": request,
                "sealed": "true",
            }
    if pauses:
        tables["pauses"] = list(pauses.values())


async def take_snapshots(db: Database, thread_ids: Sequence[str]) -> list[Snapshot]:
    """Reads these threads in one statement, so that each is of one moment. One that no longer exists is left out."""
    schema = await archived_columns(db)
    selects = []
    for name, columns in schema.items():
        values = sql.SQL(", ").join(sql.SQL("{}::text").format(sql.Identifier(name, column)) for column in columns)
        table = declaration_of(name)
        source = sql.SQL(table.source) if table.belongs_to_run else sql.Identifier(name)
        select = sql.SQL("SELECT {} AS name, ARRAY[{}] AS fields FROM {} WHERE thread_id = member.id")
        selects.append(select.format(name, values, source).as_string())
    rows = await db.fetch(
        f"""
        SELECT root, number, name, fields
        FROM unnest(%(roots)s::text[]) AS root, unnest(family_of(root)) WITH ORDINALITY AS member (id, number),
            LATERAL ({" UNION ALL ".join(selects)} OFFSET 0) AS stored
        """,
        {"roots": list(thread_ids)},
    )
    snapshots: dict[str, Snapshot] = {}
    for row in sorted(rows, key=lambda row: row["number"]):
        tables = snapshots.setdefault(row["root"], Snapshot({})).tables
        tables.setdefault(row["name"], []).append(dict(zip(schema[row["name"]], row["fields"], strict=True)))
    return [snapshot for snapshot in snapshots.values() if "threads" in snapshot.tables]
