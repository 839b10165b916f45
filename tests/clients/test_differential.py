"""Plays the same scripts against `langgraph dev` and against Threadgate. Every difference has to be a chosen one."""

import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.auth.support import AUTH_PROJECT
from tests.clients import auth_scripts
from tests.clients.comparison import differences
from tests.clients.player import Player
from tests.clients.project_scripts import SCRIPTS
from tests.clients.reference import langgraph_dev
from tests.helpers import Effects
from threadgate.db.local import LocalPostgres

GRAPHS = ["chat", "tokens", "nested_chat", "steps", "nested_steps", "odd", "payment", "parallel", "nested", "whoami"]
GRAPHS += ["calls_api", "shaped", "labelled", "discreet", "strict_context", "plain_context", "model_events"]
GRAPHS += ["careless", "ranged", "own_mail", "collector", "caches", "token_after_pause"]
GRAPHS += ["factory_with_store"]
WEBAPP = """
from langgraph_sdk import get_client
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

async def ask(request):
    return JSONResponse(await get_client().runs.wait(None, "chat", input=await request.json()))

app = Starlette(routes=[Route("/ask", ask, methods=["POST"])])
"""
MANIFEST = {
    "http": {"app": "./webapp.py:app", "configurable_headers": {"includes": ["x-org"]}},
    "store": {"index": {"dims": 3, "embed": "./embedding.py:embed", "fields": ["text"]}},
}
FILES = {"webapp.py": WEBAPP, "embedding.py": "from parity import embed"}
# The rows of the table in docs/compatibility.md, and the lines of `differences` that each one explains.
DELIBERATE = {
    "Error bodies": [r"/refusal(/detail|/code|/request_id)?: "],
    "A graph's exception": [
        r'^failure/.*error(__)?/message: "internal detail.* -> "The graph failed',
        r"^failure/.*error(__)?/(code|request_id): absent",
        r'^failure/.*/tasks/0/error: .* -> "ValueError"',
    ],
    "Input that does not fit": [r"^(refused_runs|pydantic_state)/unfit input: status 200 -> 422"],
    "A node's output that does not fit": [r"^pydantic_state/later turn fails: true -> false"],
    "An answer that fits no interrupt": [r"/(resume nothing|unknown id|bare value): status 200 -> 409"],
    "A partial answer": [r"^parallel_interrupts/one/body/log/0: absent"],
    "Joining a run that has ended": [r"^output_schema/late join/body/(question|scratch): .* -> absent"],
    "`get_client()` and approvals": [r"^client_in_a_node/approves: 200 -> 403"],
    "The user": [r'/(user_id|approved_by): (""|null|absent) -> "alice"'],
    "Config is not echoed": [
        r"/(parent_)?config/configurable/(langgraph_\w+|__\w+__|(run|graph|assistant|user)_id): .* -> absent",
        r"^(?!assistants).*/body(/\d+)?/config/(configurable|tags): .* -> absent",
        r"/kwargs/(config|context|webhook|feedback_keys|checkpoint_during): .* -> absent",
        r"^crons/.*/payload/(config|schedule|metadata|timezone|end_time|enabled): .* -> absent",
    ],
    "Metadata": [
        r"/(metadata|messages(\|child:<id>)?/1)/(created_by|run_attempt|langgraph_\w+): .* -> absent",
        r"/metadata/(thread_id|checkpoint_(id|ns|map)): .* -> absent",
        r"^(?!thread)[^/]*/(create|get|second|batch)/body(/\d+)?/metadata/(graph|assistant)_id: .* -> absent",
        r"/langsmith_session_name: null -> absent",
        r"^copies/.*state/body/metadata/a: 1 -> absent",
    ],
    "More fields": [
        r"/(error|last_error|response_schema|kwargs/checkpoint): absent -> null",
        r"/interrupts: absent -> \{\}",
        r"/(metadata/approved|shared|metadata/graph_id|checkpoint/checkpoint_ns): absent",
        r"^assistants/.*/(data/id|child/graph_id): absent",
        r"^rejoining/one mode opens with metadata: false -> true",
    ],
    "Durability": [r'/kwargs/durability: "async" -> "sync"'],
    "A cancel is not an error": [r'^cancel_\w+/.*/error: \{"error": "User(Interrupt|Rollback)".* -> null'],
    "Missing things": [
        r"^runs/missing run (join|stream): status 200 -> 404",
        r"^threads/missing POST copy: status 409 -> 404",
        r"^history/unknown checkpoint/body/checkpoint(_id)?: .* -> null",
    ],
    "Copying a busy thread": [r"^busy_thread/copy: status 200 -> 409"],
    "Copying a paused thread": [r'^copies/copy/body/(status: "idle" -> "interrupted"|(values|interrupts): absent)'],
    "Stateless runs' addresses": [r"^stateless_runs/\w+/(content-)?location: "],
    "More is accepted": [
        r"^(mode_tools/stream|history/before id): status 422 -> 200",
        r"^refused_runs/context twice: status 400 -> 200",
        r"^thread_search/values( among new threads)?: status 500 -> 200",
    ],
    "Order of store items": [r'^store/order: "one two three" -> "three two one"'],
    "An assistant's earlier version": [r'^assistants/latest/body/context/model: "huge" -> "big"'],
    "Default assistants' dates": [r"^assistants/default/body/0/\w+_at: "],
    "Schemas": [r"^assistants/.*/state_schema/title: "],
    "Cron schedules": [r"^crons/six fields: status 200 -> 422"],
}
PATTERNS = [pattern for patterns in DELIBERATE.values() for pattern in patterns]


def play_all(http, effects):
    def play(name):
        player = Player(http, effects, name)
        SCRIPTS[name](player)
        return player.seen

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(SCRIPTS, pool.map(play, SCRIPTS), strict=True))


@pytest.mark.timeout(400)  # the first time, it installs the reference server
def test_every_difference_is_deliberate(project, launch, effects, tmp_path):
    config, their_effects = project(*GRAPHS, files=FILES, **MANIFEST), Effects(tmp_path)
    with tempfile.TemporaryDirectory() as home, LocalPostgres(Path(home), vectors=True, durable=False) as postgres:
        gateway = launch(config=config, url=postgres.url(), wait=False)
        with langgraph_dev(config, EFFECTS=str(their_effects.folder)) as reference:
            theirs = play_all(reference, their_effects)
        ours = play_all(gateway.wait_until_listening().client("alice"), effects)
        gateway.kill()
    found = [line for name in SCRIPTS for line in differences(theirs[name], ours[name], name)]
    unexplained = [line[:300] for line in found if not any(re.search(pattern, line) for pattern in PATTERNS)]
    assert not unexplained, "\n".join(unexplained)
    outdated = [pattern for pattern in PATTERNS if not any(re.search(pattern, line) for line in found)]
    assert not outdated


@pytest.mark.timeout(400)
def test_a_projects_auth_works_as_on_the_reference(guarded, tmp_path):
    manifest = json.loads((AUTH_PROJECT / "langgraph.json").read_text())
    del manifest["http"]["app"]  # it imports Threadgate
    (tmp_path / "langgraph.json").write_text(
        json.dumps(manifest | {"dependencies": ["."], "graphs": {"use": manifest["graphs"]["use"]}})
    )
    for name in ("security.py", "callers.py"):
        (tmp_path / name).write_text((AUTH_PROJECT / name).read_text())
    with langgraph_dev(tmp_path / "langgraph.json", EFFECTS=str(tmp_path)) as reference:
        theirs = auth_scripts.play(reference)
    found = list(differences(theirs, auth_scripts.play(guarded.client()), ""))
    patterns = [pattern for patterns in auth_scripts.DELIBERATE.values() for pattern in patterns]
    unexplained = [line for line in found if not any(re.search(pattern, line) for pattern in patterns)]
    assert not unexplained, "\n".join(unexplained)
    assert not [pattern for pattern in patterns if not any(re.search(pattern, line) for line in found)]


def test_the_docs_list_the_same_differences():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    table = page.partition("## Differences")[2].partition("\n## ")[0]
    assert re.findall(r"^\| ([^|]+) \|", table, re.MULTILINE)[1:] == list(DELIBERATE)


def test_ids_and_times_are_all_that_is_overlooked():
    one, two, three = (digit * 32 for digit in "123")
    theirs = {"id": one, "same": one, "at": "2030-01-01T00:00:00.1Z", "n": 1, "list": [None]}
    ours = {"id": two, "same": three, "at": "2031-01-01T00:00:00.2+00:00", "n": True, "list": []}
    assert list(differences(theirs, ours, "")) == [
        "/same: one id -> another id",
        "/n: 1 -> true",
        "/list/0: null -> absent",
    ]
