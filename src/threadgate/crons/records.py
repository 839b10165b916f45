"""A caller's own crons. Nobody else sees them: they hold a config."""

import dataclasses
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import orjson
from pydantic import ValidationError

from threadgate.auth.caller import PERSONAL_PERMISSIONS, Caller
from threadgate.auth.filters import condition
from threadgate.crons.models import CronFilter, CronPatch, CronRequest, CronSearch, Timing
from threadgate.db.idempotency import IdempotencyKey, key_parameter
from threadgate.db.listings import ListedColumns, Listing, read_listing
from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps
from threadgate.errors import CronNotFound, InvalidRequest
from threadgate.fields import canonical_uuid, check_size, describe
from threadgate.runs.submission import RunSubmitter
from threadgate.settings import Settings

_SMALL = """
    cron_id::text, assistant_id::text, thread_id, user_id, schedule, timezone, end_time, enabled, next_run_date,
    last_error, created_at, updated_at
"""
COLUMNS = f"{_SMALL}, payload, metadata"
LISTED = ListedColumns(_SMALL, ("metadata",), ("payload",), "crons WHERE cron_id = %(row_cron_id)s")
_OWN = "tenant_id = %(tenant_id)s AND user_id = %(user_id)s"
_MATCHING = f"""
    crons WHERE {_OWN} AND metadata @> %(metadata)s::jsonb AND coalesce(enabled = %(enabled)s, true)
    AND coalesce(%(assistant_id)s IN (assistant_id::text, graph_id), true)
    AND (%(thread_id)s::text IS NULL OR thread_id = %(thread_id)s)
"""
_PAYLOAD = "The cron's payload (its input, config and context)"
_SAVED = ("assistant_id", "graph_id", *Timing.model_fields, "metadata", "payload", "caller", "next_run_date")
_VALUES = ", ".join(f"%({column})s" for column in _SAVED)


def cron_json(row: Row, select: Sequence[str] | None = None) -> dict[str, Any]:
    payload = orjson.loads(row["payload"]) | {"assistant_id": row["assistant_id"]}
    ending = None if row["thread_id"] else payload.get("on_run_completed", "delete")
    cron = row | {"payload": payload, "on_run_completed": ending}
    return {name: datetime.now(UTC) if name == "now" else cron.get(name) for name in select} if select else cron


def request_fields(row: Row) -> dict[str, Any]:
    return {name: row[name] for name in (*Timing.model_fields, "metadata")} | dict(orjson.loads(row["payload"]))


class Crons:
    def __init__(self, db: Database, submitter: RunSubmitter, settings: Settings) -> None:
        self._db, self._submitter, self._limit = db, submitter, settings.max_crons_per_user
        self._max_payload_bytes = settings.max_config_bytes

    async def create(
        self, caller: Caller, thread_id: str | None, wanted: CronRequest, key: IdempotencyKey | None
    ) -> Row:
        check_size(_PAYLOAD, wanted.payload(), self._max_payload_bytes)
        cron_id = str(uuid.uuid4())
        row = await self._db.fetch_one(
            f"""
            WITH created AS (
                INSERT INTO crons (cron_id, tenant_id, user_id, thread_id, {", ".join(_SAVED)})
                SELECT %(cron_id)s, %(tenant_id)s, %(user_id)s, %(thread_id)s, {_VALUES}
                WHERE (SELECT count(*) FROM crons WHERE {_OWN}) < %(limit)s RETURNING *
            )
            SELECT {COLUMNS} FROM created, remember_key(%(key)s::jsonb, thread_id)
            """,
            await self._checked(caller, cron_id, thread_id, wanted)
            | {"key": key_parameter(key, cron_id)}
            | {"limit": self._limit},
        )
        if row is None:
            raise InvalidRequest(f"You have the limit of {self._limit} crons. Delete one first.")
        return row

    async def get(self, caller: Caller, cron_id: str) -> Row:
        return await self._one(caller, f"SELECT {COLUMNS} FROM crons", caller.key() | {"cron_id": cron_id})

    async def update(self, caller: Caller, cron_id: str, patch: CronPatch) -> Row:
        row, changes = await self.get(caller, cron_id), patch.model_dump(exclude_unset=True)
        if (patch.metadata or {}).items() <= row["metadata"].items():  # an auth handler labels every request anew
            changes.pop("metadata", None)
        if changes == {"enabled": False}:  # always possible, even if its runs no longer are
            change = "UPDATE crons SET enabled = false, updated_at = now()"
            return await self._one(caller, change, caller.key() | {"cron_id": cron_id}, f"RETURNING {COLUMNS}")
        for key in ("enabled", "on_run_completed"):  # their defaults would start a stopped cron, or delete its threads
            if changes.get(key) is None:
                changes.pop(key, None)
        try:
            merged = {"metadata": row["metadata"] | (patch.metadata or {})}
            wanted = CronRequest.model_validate(request_fields(row) | changes | merged)
        except ValidationError as error:
            raise InvalidRequest(f"{describe(error.errors())}.") from None
        # One that was saved under a higher limit can still be changed.
        check_size(_PAYLOAD, wanted.payload(), max(self._max_payload_bytes, len(row["payload"])))
        change = f"UPDATE crons SET ({', '.join(_SAVED)}, updated_at) = ({_VALUES}, now())"
        return await self._one(
            caller, change, await self._checked(caller, cron_id, row["thread_id"], wanted), f"RETURNING {COLUMNS}"
        )

    async def delete(self, caller: Caller, cron_id: str) -> None:
        await self._one(caller, "DELETE FROM crons", caller.key() | {"cron_id": cron_id}, "RETURNING 1")

    async def search(self, caller: Caller, search: CronSearch) -> Listing:
        """List a page of the matching crons, with one row more than `limit` if there is a next page."""
        order = f"ORDER BY {search.sort_by} {search.sort_order}, cron_id"
        query = f"SELECT * FROM {_matching(caller)} {order} LIMIT %(limit)s::integer + 1 OFFSET %(offset)s"
        wanted = ["payload" if name == "on_run_completed" else name for name in search.select or ()]
        return await read_listing(self._db, LISTED, query, _filter(caller, search), wanted)

    async def count(self, caller: Caller, wanted: CronFilter) -> int:
        (row,) = await self._db.fetch(f"SELECT count(*) FROM {_matching(caller)}", _filter(caller, wanted))
        return int(row["count"])

    async def _checked(
        self, caller: Caller, cron_id: str, thread_id: str | None, wanted: CronRequest
    ) -> dict[str, Any]:
        """The columns, once a run like the cron's would be accepted now."""
        if wanted.command or wanted.checkpoint or wanted.checkpoint_id or wanted.after_seconds:
            raise InvalidRequest("A cron sends input. It takes no command, checkpoint or after_seconds.")
        if wanted.input is None:
            wanted.input = {}
        # A schedule never decides or steers anything.
        caller = dataclasses.replace(caller, permissions=caller.permissions - PERSONAL_PERMISSIONS)
        spec = (await self._submitter.check(caller, thread_id, wanted.run_request(cron_id))).spec
        return (
            caller.key()
            | {name: getattr(wanted, name) for name in Timing.model_fields}
            | {
                "cron_id": cron_id,
                "thread_id": thread_id and spec.thread_id,
                "assistant_id": spec.request.assistant_id,
                "graph_id": spec.graph_id,
                "metadata": dumps(wanted.metadata).decode(),
                "payload": dumps(wanted.payload()),
                "caller": dumps(caller.to_json(with_private=True)).decode(),
                "next_run_date": wanted.first_after(datetime.now(UTC)),
            }
        )

    async def _one(self, caller: Caller, statement: str, params: dict[str, Any], tail: str = "") -> Row:
        allowed, operands = condition(caller, "crons")
        query = f"{statement} WHERE cron_id = %(cron_id)s AND {_OWN} AND {allowed} {tail}"
        row = await self._db.fetch_one(query, params | operands)
        if row is None:
            raise CronNotFound
        return row


def _matching(caller: Caller) -> str:
    return f"{_MATCHING} AND {condition(caller, 'crons')[0]}"


def _filter(caller: Caller, wanted: CronFilter) -> dict[str, Any]:
    ids = {name: canonical_uuid(one) or one for name in ("assistant_id", "thread_id") if (one := getattr(wanted, name))}
    return (
        wanted.model_dump()
        | ids
        | condition(caller, "crons")[1]
        | caller.key()
        | {"metadata": dumps(wanted.metadata).decode()}
    )
