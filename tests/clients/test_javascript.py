"""@langchain/langgraph-sdk under Node. The cases are in sdk.test.mjs."""

import secrets

from tests.clients.node import run_tests
from tests.helpers import free_port


def test_the_javascript_sdk(launch, effects):
    webhook = f"http://127.0.0.1:{free_port()}/finished"
    gateway = launch(webhook_allowlist=webhook, webhook_secret=secrets.token_hex(32))
    run_tests(
        "sdk.test.mjs",
        API_URL=gateway.url,
        TOKEN=gateway.token("alice"),
        STRANGERS_TOKEN=gateway.token("bob"),
        JWT_SECRET=gateway.environment["THREADGATE_JWT_SECRET"],
        WEBHOOK_URL=webhook,
        EFFECTS=str(effects.folder),
    )
