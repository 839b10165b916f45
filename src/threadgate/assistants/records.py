"""An assistant is a graph with a config. A user's own are private until an admin shares them."""

import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from threadgate.assistants.defaults import default_assistant_id
from threadgate.assistants.models import (
    AssistantCreate,
    AssistantFilter,
    AssistantPatch,
    AssistantSearch,
    VersionSearch,
)
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.filters import condition, passes
from threadgate.db.idempotency import IdempotencyKey, key_parameter
from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import AssistantExists, AssistantNotFound, InvalidRequest, NotAllowed
from threadgate.fields import canonical_uuid, check_size, require_uuid
from threadgate.http.limits import RequestLimits
from threadgate.observability import audit
from threadgate.project.graphs import Graphs
from threadgate.project.invocation import Loan, client_keys
from threadgate.project.policy import Policy

_COLUMNS = """
    assistant_id::text, graph_id, name, description, config, context, metadata, version, created_at, updated_at,
    user_id, shared
"""
_CURRENT = "assistants JOIN assistant_versions USING (assistant_id, version)"
VISIBLE = "tenant_id = %(tenant_id)s AND (user_id = %(user_id)s OR shared)"
# A deleted assistant's id may be taken by someone else, so its owner is part of the key.
_ONE_VERSION = """
    assistants JOIN assistant_versions AS saved USING (assistant_id)
    WHERE assistant_id = %(row_assistant_id)s AND saved.version = %(row_version)s AND user_id = %(row_user_id)s
      AND tenant_id = %(tenant_id)s AND (user_id = %(user_id)s OR shared)
"""
_LARGE = ("config", "context", "metadata")
_OF_VERSION = "assistant_id::text, graph_id, name, description, version, user_id"
_LISTED = ListedColumns(f"{_OF_VERSION}, created_at, updated_at, shared", _LARGE, (), _ONE_VERSION)
_LISTED_VERSIONS = ListedColumns(f"{_OF_VERSION}, saved_at AS created_at", _LARGE, (), _ONE_VERSION)
_EXPORTED = ListedColumns(f"{_OF_VERSION}, saved_at", _LARGE, (), _ONE_VERSION)
_VERSIONS = "SELECT saved.*, user_id FROM assistants JOIN assistant_versions AS saved USING (assistant_id)"
# Default assistants have no row, and every replica must say the same of them.
_ALWAYS = datetime(2024, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class ResolvedAssistant:
    """What a run takes from an assistant: its graph, and the config of its current version."""

    assistant_id: str
    graph_id: str
    values: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    # Set if someone other than the caller has supplied the values, options or metadata.
    loan: Loan | None = None
    # Empty if it is in the loan.
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def open_keys(self) -> list[str] | None:
        """The keys that the caller may send, or None if nothing of another person's is at stake."""
        if self.loan is None or not (client_keys(self.values).keys() - {"model"} or self.options.get("metadata")):
            return None
        listed = (self.loan.metadata or {}).get("open_keys")
        return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


def resolved(row: Row, user_id: str) -> ResolvedAssistant:
    """An assistant's current version, for this user's run."""
    values, options, metadata, loan = values_of(row), options_of(row), row["metadata"] if row["user_id"] else {}, None
    if (values or options or metadata) and row["user_id"] != user_id:
        loan = Loan(row["assistant_id"], row["created_at"].isoformat(), row["version"], True, values, options, metadata)
    return ResolvedAssistant(row["assistant_id"], row["graph_id"], values, options, loan, {} if loan else metadata)


def assistant_json(row: Row, caller: Caller) -> dict[str, Any]:
    shown = {name: value for name, value in row.items() if name != "user_id"}
    if row["user_id"] != caller.user_id:  # sharing lets others run with its values, which stay its creator's
        return shown | {"config": {}, "context": {}}
    if values := values_of(row):
        shown |= {"config": row["config"] | {"configurable": values}, "context": values}
    return shown


def values_of(row: Row) -> dict[str, Any]:
    return {**row["config"].get("configurable", {}), **row["context"]}


def options_of(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row["config"].items() if key != "configurable"}


async def all_own_versions(db: Database, caller: Caller) -> AsyncIterator[Row]:
    query = f"{_VERSIONS} WHERE tenant_id = %(tenant_id)s AND user_id = %(user_id)s ORDER BY 1, 2"
    async for row in await read_listing(db, _EXPORTED, query, caller.key()):
        yield {name: value for name, value in row.items() if name != "user_id"}


def check_sizes(limits: RequestLimits, wanted: AssistantPatch, current: Row | None = None) -> None:
    """Every run stores a copy of its assistant's config and context."""
    kept = current or {"config": {}, "context": {}, "metadata": {}}
    if wanted.metadata:
        check_size("metadata", kept["metadata"] | wanted.metadata, limits.metadata_bytes)
    if wanted.config or wanted.context:
        both = [kept[name] if (given := getattr(wanted, name)) is None else given for name in ("config", "context")]
        check_size("config, together with context,", both, limits.config_bytes)


class Assistants:
    def __init__(self, db: Database, graphs: Graphs, policy: Policy) -> None:
        self._db, self._graphs, self._policy = db, graphs, policy
        self._defaults = {default_assistant_id(graph_id): graph_id for graph_id in graphs.ids}

    async def resolve(self, caller: Caller, name: str) -> ResolvedAssistant:
        """By a graph's name or an assistant's id. Whether the caller may use its graph is checked with the run."""
        if name in self._graphs:
            return ResolvedAssistant(default_assistant_id(name), name)
        row = await self._find(caller, name)
        self._require_graph(row["graph_id"])
        return resolved(row, caller.user_id)

    async def get(self, caller: Caller, name: str) -> Row:
        row = await self._find(caller, name)
        if row["user_id"] is None and not await passes(self._db, caller, "assistants", row["metadata"]):
            raise AssistantNotFound  # a default one, which can still be run and described
        self._policy.require_use(caller, row["graph_id"])
        return row

    async def create(self, caller: Caller, wanted: AssistantCreate, key: IdempotencyKey | None) -> Row:
        self._require_graph(wanted.graph_id)
        self._policy.require_use(caller, wanted.graph_id)
        assistant_id = require_uuid("assistant_id", wanted.assistant_id) if wanted.assistant_id else str(uuid.uuid4())
        created = assistant_id not in self._defaults and await self._db.fetch(
            """
            WITH created AS (
                INSERT INTO assistants (assistant_id, tenant_id, user_id)
                VALUES (%(assistant_id)s, %(tenant_id)s, %(user_id)s) ON CONFLICT DO NOTHING RETURNING assistant_id
            )
            INSERT INTO assistant_versions
            SELECT assistant_id, 1, %(graph_id)s, coalesce(%(name)s, 'Untitled'), %(description)s,
                coalesce(%(config)s::jsonb, '{}'), coalesce(%(context)s::jsonb, '{}'),
                coalesce(%(metadata)s::jsonb, '{}')
            FROM created RETURNING remember_key(%(key)s::jsonb, NULL)
            """,
            _fields(wanted) | caller.key() | {"assistant_id": assistant_id, "key": key_parameter(key, assistant_id)},
        )
        if not created and wanted.if_exists == "raise":
            raise AssistantExists
        try:
            return await self.get(caller.unfiltered() if created else caller, assistant_id)
        except AssistantNotFound:
            raise AssistantExists from None

    async def update(self, caller: Caller, name: str, patch: AssistantPatch, limits: RequestLimits) -> Row:
        current = await self._own(caller, name)
        assistant_id = current["assistant_id"]
        if patch.graph_id:
            self._require_graph(patch.graph_id)
        self._policy.require_use(caller, patch.graph_id or current["graph_id"])
        check_sizes(limits, patch, current)
        await self._db.fetch(
            """
            WITH previous AS (
                SELECT version FROM assistants WHERE assistant_id = %(assistant_id)s FOR NO KEY UPDATE
            ), raised AS (
                UPDATE assistants SET version = last_version + 1, last_version = last_version + 1, updated_at = now()
                WHERE assistant_id = %(assistant_id)s AND EXISTS (SELECT FROM previous) RETURNING version
            )
            SELECT add_assistant_version(%(assistant_id)s, previous.version, raised.version, %(patch)s::jsonb)
            FROM previous, raised
            """,
            {"assistant_id": assistant_id, "patch": dumps(patch.model_dump(exclude_none=True)).decode()},
        )
        return await self.get(caller.unfiltered(), assistant_id)

    async def choose_version(self, caller: Caller, name: str, version: int) -> Row:
        params = {"assistant_id": (await self._own(caller, name))["assistant_id"], "version": version}
        chosen = await self._db.fetch_one(
            "SELECT graph_id FROM assistant_versions WHERE (assistant_id, version) = (%(assistant_id)s, %(version)s)",
            params,
        )
        if chosen is None:
            raise AssistantNotFound(f"The assistant has no version {version}.")
        self._policy.require_use(caller, chosen["graph_id"])
        await self._db.fetch(
            "UPDATE assistants SET version = %(version)s, updated_at = now() WHERE assistant_id = %(assistant_id)s",
            params,
        )
        return await self.get(caller.unfiltered(), name)

    async def versions(self, caller: Caller, name: str, search: VersionSearch) -> Listing | list[Row]:
        current = await self.get(caller, name)
        if current["user_id"] != caller.user_id:  # what was shared is the current version
            (row,) = await self._db.fetch(
                "SELECT %(metadata)s::jsonb @> %(wanted)s::jsonb AS matches",
                {"metadata": dumps(current["metadata"]).decode(), "wanted": dumps(search.metadata or {}).decode()},
            )
            return [current][search.offset :] if row["matches"] else []
        return await read_listing(
            self._db,
            _LISTED_VERSIONS,
            f"""
            {_VERSIONS} WHERE assistant_id = %(assistant_id)s AND metadata @> %(metadata)s::jsonb
            ORDER BY saved.version DESC LIMIT %(limit)s OFFSET %(offset)s
            """,
            search.model_dump()
            | caller.key()
            | {"assistant_id": current["assistant_id"], "metadata": dumps(search.metadata or {}).decode()},
        )

    async def own_id(self, caller: Caller, name: str) -> str:
        """The id of an assistant that the caller may change or delete."""
        return str((await self._own(caller, name))["assistant_id"])

    async def delete(self, caller: Caller, name: str) -> None:
        assistant_id = await self.own_id(caller, name)
        await self._db.fetch("SELECT withdraw_copied_values(%(assistant_id)s)", {"assistant_id": assistant_id})
        await self._db.fetch(
            """
            WITH deleted AS (DELETE FROM assistants WHERE assistant_id = %(assistant_id)s RETURNING 1)
            SELECT record_audit(%(audit)s::jsonb) FROM deleted
            """,
            {"assistant_id": assistant_id, "audit": audit.entries("assistant_deleted", assistant_id=assistant_id)},
        )

    async def set_shared(self, admin: Caller, name: str, shared: bool) -> None:
        assistant_id = require_uuid("assistant_id", name)
        action = "assistant_shared" if shared else "assistant_unshared"
        if not await self._db.fetch(
            """
            WITH changed AS (
                UPDATE assistants SET shared = %(shared)s
                WHERE assistant_id = %(assistant_id)s AND tenant_id = %(tenant_id)s RETURNING 1
            )
            SELECT record_audit(%(audit)s::jsonb),
                CASE WHEN NOT %(shared)s THEN withdraw_copied_values(%(assistant_id)s) END
            FROM changed
            """,
            admin.key()
            | {
                "assistant_id": assistant_id,
                "shared": shared,
                "audit": audit.entries(action, assistant_id=assistant_id),
            },
        ):
            raise AssistantNotFound

    async def search(self, caller: Caller, search: AssistantSearch) -> Listing:
        """List a page of the matching assistants, with one row more than `limit` if there is a next page."""
        tail = f"ORDER BY {search.sort_by} {search.sort_order}, name, assistant_id LIMIT %(limit)s OFFSET %(offset)s"
        query, params = self._matching(caller, search, "*", tail)
        params |= {"limit": search.limit + 1, "offset": search.offset}
        return await read_listing(self._db, _LISTED, query, params, search.select)

    async def count(self, caller: Caller, wanted: AssistantFilter) -> int:
        return int((await self._db.fetch(*self._matching(caller, wanted, "count(*)", "")))[0]["count"])

    def _matching(self, caller: Caller, wanted: AssistantFilter, columns: str, tail: str) -> tuple[str, dict[str, Any]]:
        usable = [graph_id for graph_id in self._graphs.ids if self._policy.may_use(caller, graph_id)]
        allowed, operands = condition(caller, "assistants")
        return (
            f"""
            SELECT {columns} FROM (
                SELECT {_COLUMNS} FROM {_CURRENT} WHERE {VISIBLE}
                UNION ALL SELECT * FROM jsonb_to_recordset(%(defaults)s::jsonb) AS defaults (
                    assistant_id text, graph_id text, name text, description text, config jsonb, context jsonb,
                    metadata jsonb, version integer, created_at timestamptz, updated_at timestamptz, user_id text,
                    shared boolean
                )
            ) AS visible
            WHERE graph_id = ANY (%(graphs)s) AND strpos(lower(name), lower(%(name)s)) > 0
              AND metadata @> %(metadata)s::jsonb AND {allowed} {tail}
            """,
            operands
            | caller.key()
            | {
                "defaults": dumps([self._default(graph_id) for graph_id in usable]).decode(),
                "graphs": [graph_id for graph_id in usable if wanted.graph_id in (None, graph_id)],
                "name": wanted.name or "",
                "metadata": dumps(wanted.metadata or {}).decode(),
            },
        )

    async def _find(self, caller: Caller, name: str) -> Row:
        if name in self._graphs:
            return self._default(name)
        assistant_id = canonical_uuid(name)
        if assistant_id is None:
            usable = [graph_id for graph_id in self._graphs.ids if self._policy.may_use(caller, graph_id)]
            raise InvalidRequest(f"assistant_id must be a UUID, or one of the graphs: {', '.join(usable)}.")
        if assistant_id in self._defaults:
            return self._default(self._defaults[assistant_id])
        allowed, operands = condition(caller, "assistants")
        row = await self._db.fetch_one(
            f"SELECT {_COLUMNS} FROM {_CURRENT} WHERE assistant_id = %(assistant_id)s AND {VISIBLE} AND {allowed}",
            caller.key() | operands | {"assistant_id": assistant_id},
        )
        if row is None:
            raise AssistantNotFound
        return row

    async def _own(self, caller: Caller, name: str) -> Row:
        row = await self._find(caller, name)
        if row["user_id"] != caller.user_id:
            raise NotAllowed("Only its creator can change an assistant, and nobody a graph's default one.")
        if row["shared"] and Permission.ADMIN not in caller.permissions:
            raise NotAllowed("The whole tenant uses this assistant. An administrator must stop sharing it first.")
        return row

    def _default(self, graph_id: str) -> Row:
        return {
            "assistant_id": default_assistant_id(graph_id),
            "graph_id": graph_id,
            "name": graph_id,
            "description": self._graphs.descriptions[graph_id],
            "config": {},
            "context": {},
            "metadata": {"created_by": "system"},
            "version": 1,
            "created_at": _ALWAYS,
            "updated_at": _ALWAYS,
            "user_id": None,
            "shared": True,
        }

    def _require_graph(self, graph_id: str) -> None:
        if graph_id not in self._graphs:
            raise AssistantNotFound(f"There is no graph named {graph_id}.")


def _fields(wanted: AssistantPatch) -> dict[str, Any]:
    return {name: dumps(value).decode() if isinstance(value, dict) else value for name, value in vars(wanted).items()}
