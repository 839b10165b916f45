"""Finds and erases a child thread in the archive, where it is part of its root's object."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from threadgate.db.pool import Database
from threadgate.retention.archive import Archive
from threadgate.retention.snapshot import Snapshot, UnreadableSnapshot

_WHOSE = "tenant_id = %(tenant_id)s AND user_id = coalesce(%(user_id)s, user_id)"
_HOLDING = """
    SELECT object, kept, child FROM unnest(%(ids)s::text[], %(owners)s::text[]) AS wanted (child, owner)
    JOIN archives ON children @> ARRAY[child] AND tenant_id || '' = %(tenant_id)s AND user_id || '' = owner
    WHERE kept OR writing_until IS NULL
"""


class ArchivedChildren:
    def __init__(self, db: Database, archive: Archive) -> None:
        self._db, self._archive = db, archive

    async def list_older(self, tenant_id: str, user_id: str | None) -> None:
        """Reads, once, the objects of this user or tenant that were archived without a list of their children."""
        for row in await self._db.fetch(
            f"SELECT object FROM archives WHERE children IS NULL AND kept AND {_WHOSE}",
            {"tenant_id": tenant_id, "user_id": user_id},
        ):
            with suppress(UnreadableSnapshot):  # it must not stop the erasure of other threads
                await self._db.fetch(
                    "UPDATE archives SET children = %(children)s WHERE object = %(object)s",
                    row | {"children": (await self._archive.read(row["object"])).children},
                )

    async def find(self, tenant_id: str, user_id: str | None, thread_ids: list[str]) -> list[tuple[str, str]]:
        """Returns those of these ids that are archived children, each with its owner."""
        rows = await self._db.fetch(
            "SELECT DISTINCT child, user_id FROM unnest(%(ids)s::text[]) AS child"
            f" JOIN archives ON children @> ARRAY[child] AND {_WHOSE}",
            {"tenant_id": tenant_id, "user_id": user_id, "ids": thread_ids},
        )
        return [(row["child"], row["user_id"]) for row in rows]

    async def erase(self, tenant_id: str, threads: Sequence[tuple[str, str]]) -> list[str]:
        """Erases those of these (id, owner) pairs that are archived children. Returns them and their descendants."""
        wanted = {"tenant_id": tenant_id, "ids": [one for one, _ in threads], "owners": [one for _, one in threads]}
        erased: list[str] = []
        while rows := await self._db.fetch(_HOLDING, wanted):  # again, since another erasure may have come between
            children: dict[str, list[str]] = {}
            for row in rows:
                if row["kept"]:
                    children.setdefault(row["object"], []).append(row["child"])
            await self._archive.remove([row["object"] for row in rows if not row["kept"]])
            for name, ids in children.items():
                await self._archive.rewrite(name, partial(_remove, ids, erased))
        return erased


def _remove(thread_ids: list[str], erased: list[str], snapshot: Snapshot) -> None:
    erased += snapshot.remove_children(thread_ids)
