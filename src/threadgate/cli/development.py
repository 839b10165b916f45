"""`threadgate dev`."""

import json
import shlex
import sys
from pathlib import Path

import click

from threadgate.auth.caller import THREAD_PERMISSIONS
from threadgate.auth.signing import sign
from threadgate.cli import dev_state, reloading
from threadgate.cli.serving import listen
from threadgate.console.demo_link import demo_link
from threadgate.db.local import LocalPostgres
from threadgate.project.manifest import load_manifest
from threadgate.project.policy import load_policy
from threadgate.settings import load_settings

DEMO = Path(__file__).parents[1] / "demo/langgraph.json"


def run_dev(config: Path | None, port: int) -> None:
    config = config or (Path("langgraph.json") if Path("langgraph.json").exists() else DEMO)
    manifest = load_manifest(config)
    configured = load_settings()
    listener = listen("127.0.0.1", port)
    dev_state.claim_folder()
    issuer = dev_state.dev_issuer()
    reloading.warm_up()
    # store.index needs pgvector, which an installed PostgreSQL may lack.
    with LocalPostgres(dev_state.database_home(), vectors=bool(manifest.store.index)) as postgres:
        settings = dev_state.for_dev(configured, postgres.url())
        dev_state.announce_database(postgres.url())
        token = sign(issuer, user="alice", tenant="demo", scopes=THREAD_PERMISSIONS, lifetime=12 * 3600)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        click.echo(_welcome(url, token, list(manifest.graphs), postgres.home))
        if not manifest.http.disable_ui:
            link = demo_link(url, issuer, load_policy(manifest.folder, manifest.graphs))
            click.echo(f"The console, signed in as five demo users:\n\n  {link}\n")
        if manifest.auth.path:
            click.echo(f"Any other credential goes to {manifest.auth.path}, whose handlers apply to these users too.\n")
        if configured.jwt_secret:
            click.echo("THREADGATE_JWT_SECRET is set. `dev` ignores it, so unset it for `threadgate token`.\n")
        sys.exit(reloading.serve_reloading(listener, settings, config, manifest.source_folders()))


def _welcome(url: str, token: str, graph_ids: list[str], data: Path) -> str:
    graph_id = "chat" if "chat" in graph_ids else graph_ids[0]
    body = json.dumps({"assistant_id": graph_id, "input": {"messages": [{"type": "human", "content": "Hello"}]}})
    return f"""
Threadgate is starting at {url}, with the graphs: {", ".join(graph_ids)}
API reference: {url}/docs
Data: {data}

A token for the user alice of the tenant demo (`threadgate token` makes others):

  export TOKEN={token}

  curl {url}/runs/wait -H "Authorization: Bearer $TOKEN" -H 'Content-Type: application/json' -d {shlex.quote(body)}
"""
