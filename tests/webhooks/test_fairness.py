"""One tenant's receiver, slow or failing, does not use up the sender."""

import asyncio
import json
import socket

import pytest

from tests import commands
from tests.helpers import sql
from tests.webhooks.support import SECRET
from threadgate.db.pool import Database
from threadgate.project.manifest import Manifest
from threadgate.project.policy import load_policy
from threadgate.settings import Settings
from threadgate.webhooks.allowlist import Allowlist
from threadgate.webhooks.sender import WebhookSender


@pytest.fixture
def silent():
    """The address of a receiver that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=200) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def url(new_database, tmp_path):
    url = new_database()
    assert commands.run(tmp_path, "migrate", database_url=url)[0] == 0
    return url


@pytest.fixture
async def sender(url, receiver, silent, tmp_path):
    allowed = f"{receiver.url},{silent}"
    settings = Settings(database_url=url, webhook_allowlist=allowed, webhook_secret=SECRET, _env_file=None)
    manifest, db = Manifest(folder=tmp_path, graphs={"chat": "./chat.py:graph"}), Database(settings)
    await db.open()
    sender = WebhookSender(
        db, Allowlist(settings, manifest, load_policy(tmp_path, manifest.graphs)), settings, manifest
    )
    yield sender
    await sender.close()
    await db.close()


def queue(url, tenant, address, count=1, attempts=0):
    body = {"type": "approval.pending", "tenant_id": tenant, "user_id": "u", "thread_id": "t", "run_id": "r"}
    query = (
        "INSERT INTO webhook_deliveries (tenant_id, user_id, thread_id, url, body, attempts)"
        " SELECT %s, 'u', 't', %s, %s, %s FROM generate_series(1, %s)"
    )
    sql(url, query, tenant, address, json.dumps(body), attempts, count)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


async def test_slow_receivers_leave_slots_for_other_tenants(url, sender, receiver, silent):
    taken = []
    for tenant in ("slow", "slower", "slowest"):
        queue(url, tenant, silent, 200)
        taken += [await sender.dispatch_once(), await sender.dispatch_once()]
    assert taken == [50, 0, 25, 0, 13, 0]
    queue(url, "prompt", receiver.url, 2)
    assert await sender.dispatch_once() == 2
    await until(lambda: len(receiver.received) == 2)


async def test_the_wait_doubles_up_to_an_hour_and_then_the_delivery_is_given_up(url, sender, receiver):
    receiver.status = 500
    waits = {1: 1, 2: 2, 3: 4, 12: 2048, 13: 3600, 35: 3600}
    for attempt in (*waits, 36):
        queue(url, "failing", receiver.url, attempts=attempt - 1)
    # Taken in the statement that sets it, a wait does not depend on how fast the test runs.
    sql(
        url,
        "ALTER TABLE webhook_deliveries ADD wait float8;"
        "CREATE FUNCTION note_wait() RETURNS trigger LANGUAGE plpgsql AS $$"
        " BEGIN NEW.wait := extract(epoch FROM NEW.due_at - now()); RETURN NEW; END $$;"
        "CREATE TRIGGER note_wait BEFORE UPDATE ON webhook_deliveries FOR EACH ROW"
        " WHEN (OLD.attempts = NEW.attempts) EXECUTE FUNCTION note_wait()",
    )
    assert await sender.dispatch_once() == 7
    await until(lambda: not sql(url, "SELECT FROM webhook_deliveries WHERE wait IS NULL"))
    assert {row["attempts"]: row["wait"] for row in sql(url, "SELECT * FROM webhook_deliveries")} == waits
