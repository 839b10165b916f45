"""Delivers webhooks at least once, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import binascii
import hmac
import os
import re
import time
from collections import Counter
from contextlib import suppress

import httpx

from threadgate.db.pool import Database, Row
from threadgate.encoding import dumps, raw
from threadgate.errors import StartupError, Unavailable
from threadgate.logs import Ids
from threadgate.observability import report
from threadgate.project.manifest import Manifest
from threadgate.project.outputs import json_without_keys
from threadgate.settings import PREFIX, Settings
from threadgate.waiting import detached, stop
from threadgate.webhooks.allowlist import Allowlist

_TIMEOUT_SECONDS = 10
# After this, a delivery whose replica died is due again.
_CLAIM_SECONDS = 15
_MAX_IN_FLIGHT = 100
# The wait doubles from a second to an hour, so this is about a day.
_MAX_ATTEMPTS = 36
_VARIABLE = re.compile(r"\$\{\{\s*env\.(\w+)\s*\}\}")
# The tenant with the fewest deliveries in flight goes first, and takes a slot only while it holds fewer than are free.
# So a slow receiver ties up at most half of what the other tenants leave.
_CLAIM = """
    WITH RECURSIVE tenants (tenant_id) AS (
        SELECT min(tenant_id) FROM webhook_deliveries
        UNION ALL
        SELECT (SELECT min(tenant_id) FROM webhook_deliveries WHERE tenant_id > tenants.tenant_id)
        FROM tenants WHERE tenant_id IS NOT NULL
    ), due AS (
        SELECT delivery_id, due_at, coalesce((%(in_flight)s::jsonb ->> tenant_id)::integer, 0)
            + row_number() OVER (PARTITION BY tenant_id ORDER BY due_at) - 1 AS held
        FROM tenants, LATERAL (
            SELECT delivery_id, due_at FROM webhook_deliveries
            WHERE tenant_id = tenants.tenant_id AND due_at <= now() ORDER BY due_at LIMIT %(room)s
        ) AS oldest
    ), turns AS (
        SELECT delivery_id, held, %(room)s + 1 - row_number() OVER (ORDER BY held, due_at) AS free FROM due
    )
    UPDATE webhook_deliveries SET attempts = attempts + 1, due_at = now() + make_interval(secs => %(claim)s)
    WHERE delivery_id = ANY (ARRAY(
        SELECT delivery_id FROM webhook_deliveries
        WHERE delivery_id = ANY (ARRAY(SELECT delivery_id FROM turns WHERE held < free))
          AND due_at <= now()  -- another replica may have claimed it meanwhile
        FOR NO KEY UPDATE SKIP LOCKED
    )) RETURNING *
"""


class WebhookSender:
    def __init__(self, db: Database, allowlist: Allowlist, settings: Settings, manifest: Manifest) -> None:
        self._db, self._allowlist = db, allowlist
        self._key = _signing_key(settings) if allowlist else b""
        self._http = httpx.AsyncClient(headers=_headers(manifest), timeout=None) if allowlist else None
        # The deliveries in flight, and the tenant of each.
        self._tasks: dict[asyncio.Task[None], str] = {}

    async def dispatch_once(self) -> int:
        if self._http is None:
            return 0
        in_flight, room = dumps(dict(Counter(self._tasks.values()))).decode(), _MAX_IN_FLIGHT - len(self._tasks)
        rows = await self._db.fetch(_CLAIM, {"claim": _CLAIM_SECONDS, "room": room, "in_flight": in_flight})
        for row in rows:
            task = detached(self._deliver(self._http, row))
            self._tasks[task] = row["tenant_id"]
            task.add_done_callback(self._tasks.pop)
        return len(rows)

    async def close(self) -> None:
        await stop(*self._tasks)
        if self._http:
            await self._http.aclose()

    async def _deliver(self, http: httpx.AsyncClient, delivery: Row) -> None:
        body, attempts = delivery["body"], delivery["attempts"]
        Ids(
            body["tenant_id"], body["user_id"], None, body["thread_id"], body["run_id"], str(delivery["delivery_id"])
        ).bind()
        try:
            allowed = self._allowlist.allows(delivery["url"])  # the list may have changed since
            failure = await self._send(http, delivery) if allowed else "not on the allowlist"
        except Exception as error:  # whatever it is, the delivery must back off, and in the end be given up
            failure = type(error).__name__  # its text may have the URL, which may hold a secret
        change = "DELETE FROM webhook_deliveries"
        if failure is None:
            report.webhook_attempted("delivered", body["type"], attempts, None)
        elif attempts >= _MAX_ATTEMPTS:
            report.webhook_attempted("abandoned", body["type"], attempts, failure)
        else:
            report.webhook_attempted("failed", body["type"], attempts, failure)
            change = (
                "UPDATE webhook_deliveries SET due_at = now() + make_interval(secs => least(2 ^ (attempts - 1), 3600))"
            )
        with suppress(Unavailable):
            await self._db.fetch(f"{change} WHERE delivery_id = %(id)s", {"id": delivery["delivery_id"]})

    async def _send(self, http: httpx.AsyncClient, delivery: Row) -> str | None:
        """Posts a delivery. Returns None, or the status with which the receiver refused it."""
        body, values = dict(delivery["body"]), delivery["state_values"]
        private_keys = body.pop("private_keys", None)
        if body["type"] == "run.finished":
            body["values"] = raw(values and json_without_keys(values, private_keys))
        content, name, sent_at = dumps(body), str(delivery["delivery_id"]), str(int(time.time()))
        signature = hmac.digest(self._key, f"{name}.{sent_at}.".encode() + content, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": sent_at,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                http.stream("POST", delivery["url"], content=content, headers=headers) as response,
            ):
                return None if response.is_success else f"status {response.status_code}"
        finally:
            http.cookies.clear()  # one delivery's answer must not travel with another's


def _signing_key(settings: Settings) -> bytes:
    secret = settings.webhook_secret.get_secret_value() if settings.webhook_secret else ""
    with suppress(binascii.Error, ValueError):
        if len(key := base64.b64decode(secret.removeprefix("whsec_"), validate=True)) >= 24:
            return key
    raise StartupError(f"Set {PREFIX}WEBHOOK_SECRET to at least 24 bytes in base64: `openssl rand -base64 32`.")


def _headers(manifest: Manifest) -> dict[str, str]:
    def variable(match: re.Match[str]) -> str:
        prefix = manifest.webhooks.env_prefix
        if not match[1].startswith(prefix) or match[1] not in os.environ:
            raise StartupError(f"webhooks.headers: the variable {match[1]} must be set, and start with {prefix}.")
        return os.environ[match[1]]

    return {name: _VARIABLE.sub(variable, value) for name, value in manifest.webhooks.headers.items()}
