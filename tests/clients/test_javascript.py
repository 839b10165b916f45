"""@langchain/langgraph-sdk under Node. The cases are in sdk.test.mjs."""

import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.clients.node import HERE, install, run, run_tests
from tests.faults.support import Wire
from tests.helpers import eventually, free_port, unique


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


def test_waiting_through_a_deploy(launch, project, effects):
    """The SDK's own `runs.wait` lasts for the grace period, and the function in the docs for as long as it takes."""
    install(HERE)
    page = (Path(__file__).parents[2] / "docs/frontends.md").read_text()
    recipe = re.search(r"```js\n(async function waitForRun.*?)```", page, re.DOTALL)[1]
    config, plain, patient = project("steps"), unique(), unique()
    old = launch(config=config, shutdown_grace_seconds=10, max_runs_per_process=0)
    new = launch(config=config)

    def wait(url, tag, call):
        script = f"""
            import {{ Client }} from "@langchain/langgraph-sdk";
            {recipe}
            const client = new Client({{ apiUrl: "{url}", apiKey: "{old.token()}" }});
            const {{ thread_id }} = await client.threads.create();
            console.log((await {call}thread_id, "steps", {{ input: {{ tag: "{tag}" }} }})).log.join());
        """
        return run("node", "--input-type=module", "--eval", script).strip()

    with Wire(old.port) as balancer, ThreadPoolExecutor() as pool, effects.holding(plain), effects.holding(patient):
        url = f"http://127.0.0.1:{balancer.port}"
        first = pool.submit(wait, url, plain, "client.runs.wait(")
        second = pool.submit(wait, url, patient, "waitForRun(client, ")
        effects.reach(plain, "second")
        effects.reach(patient, "second")
        balancer.target = new.port
        old.process.send_signal(signal.SIGTERM)
        eventually(lambda: old.logs(event="draining"))
        time.sleep(6.5)  # the replica has had nothing left to hand over for all this time
        effects.release(plain)
        assert first.result() == f"first:{plain},second:{plain},third:{plain}"
        eventually(lambda: old.logs(event="connection_broken_for_reconnect"))
        effects.release(patient)
        assert second.result() == f"first:{patient},second:{patient},third:{patient}"
