"""`threadgate dev`."""

import sys
from pathlib import Path

import click

from threadgate.auth.caller import THREAD_PERMISSIONS
from threadgate.auth.tokens import sign
from threadgate.cli import dev_state
from threadgate.cli.serving import listen, serve_on
from threadgate.db.local import LocalPostgres
from threadgate.registry.manifest import load_manifest
from threadgate.settings import load_settings

DEMO = Path(__file__).parents[1] / "demo/langgraph.json"


def run_dev(config: Path | None, port: int) -> None:
    config = config or (Path("langgraph.json") if Path("langgraph.json").exists() else DEMO)
    graph_ids = list(load_manifest(config).graphs)
    listener = listen("127.0.0.1", port)
    dev_state.ensure_folder()
    issuer = dev_state.dev_issuer()
    with LocalPostgres(dev_state.database_home()) as postgres:
        # Whatever .env says of production's database and issuers, none of it is used here.
        settings = load_settings(
            **vars(issuer), extra_issuers=[], database_url=postgres.url(), database_schema=None, migrate_on_start=True
        )
        token = sign(issuer, user="alice", tenant="demo", scopes=THREAD_PERMISSIONS, lifetime=12 * 3600)
        click.echo(_welcome(f"http://127.0.0.1:{listener.getsockname()[1]}", token, graph_ids, postgres.home))
        serve_on(listener, settings, config, for_people=sys.stdout.isatty())


def _welcome(url: str, token: str, graph_ids: list[str], data: Path) -> str:
    graph_id = "chat" if "chat" in graph_ids else graph_ids[0]
    body = f'{{"assistant_id": "{graph_id}", "input": {{"messages": [{{"type": "human", "content": "Hello"}}]}}}}'
    return f"""
Threadgate is starting at {url}, with the graphs: {", ".join(graph_ids)}
API reference: {url}/docs
Data: {data}

A token for the user alice of the tenant demo (`threadgate token` makes others):

  export TOKEN={token}

  curl {url}/runs/wait -H "Authorization: Bearer $TOKEN" -H 'Content-Type: application/json' -d '{body}'
"""
