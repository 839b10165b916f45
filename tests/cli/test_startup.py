"""A wrong setting or file stops `threadgate serve`, with one log line that names the cause."""

import json
import re
import socket

import pytest
from psycopg.conninfo import make_conninfo

from tests import commands
from tests.helpers import free_port, sql
from tests.identity_provider import key

LISTENING = '"event":"listening"'
GRAPH = """
from langgraph.graph import START, MessagesState, StateGraph
graph = StateGraph(MessagesState).add_node("reply", lambda state: {}).add_edge(START, "reply").compile()
number = 1
def factory(one, two): ...
"""
IDENTITY = {"jwt_issuer": "test", "jwt_audience": "api", "jwt_secret": "hunter2-" * 4}
NO_IDENTITY = dict.fromkeys(IDENTITY)
DOTENV = "".join(f"THREADGATE_{name.upper()}={value}\n" for name, value in IDENTITY.items())


def manifest(path="./agent.py:graph", **keys):
    return json.dumps({"dependencies": ["."], "graphs": {"agent": path}, **keys}, indent=2)


def extra_issuers(*changes):
    return json.dumps([IDENTITY | {"jwt_issuer": f"other-{number}"} | one for number, one in enumerate(changes)])


@pytest.fixture(scope="module")
def database(new_database):
    return new_database()


@pytest.fixture
def serve(tmp_path, database):
    """The log of a start on a working project, but for these files and settings."""

    def start(files=None, arguments=(), **settings):
        for name, content in ({"langgraph.json": manifest(), "agent.py": GRAPH} | (files or {})).items():
            if content is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = IDENTITY | {"database_url": database} | settings
        status, output = commands.run(tmp_path, "serve", "--port", "0", *arguments, until=LISTENING, **settings)
        assert "hunter2" not in output
        return status, [json.loads(line) for line in output.splitlines()]

    return start


def assert_stopped(result, cause):
    status, lines = result
    assert (status, lines[-1]["event"]) == (1, "cannot_start"), lines
    assert re.search(cause, lines[-1]["reason"], re.DOTALL), lines[-1]["reason"]


def assert_started(result):
    _, lines = result
    assert "listening" in [line["event"] for line in lines], lines


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"database_url": None}, "Set THREADGATE_DATABASE_URL"),
        ({"database_url": "mysql://root:hunter2@127.0.0.1/db"}, "THREADGATE_DATABASE_URL is not a PostgreSQL URL"),
        ({"jwt_issuer": None}, "Set THREADGATE_JWT_ISSUER"),
        ({"jwt_audience": " "}, "Set THREADGATE_JWT_AUDIENCE"),
        ({"jwt_secret": ""}, "Set THREADGATE_JWT_SECRET or THREADGATE_JWKS_URL"),
        ({"jwt_secret": "hunter2"}, "THREADGATE_JWT_SECRET must be at least 32 bytes"),
        ({"jwt_secret": key().pem().decode()}, "THREADGATE_JWT_SECRET holds a key"),
        ({"jwks_url": "http://127.0.0.1/keys"}, "not both"),
        ({"jwt_secret": None, "jwks_url": "keys.json"}, "THREADGATE_JWKS_URL gave no signing keys"),
        ({"jwt_algorithms": "HS256,RS256"}, "THREADGATE_JWT_ALGORITHMS takes HS256"),
        ({"jwt_algorithms": "none"}, "THREADGATE_JWT_ALGORITHMS takes"),
        ({"jwt_audience": None, "jwt_without_audience": "true"}, "needs THREADGATE_JWT_REQUIRED_CLAIMS"),
        ({"jwt_required_claims": "{azp: web}"}, "(?i)JSON.*jwt_required_claims"),
        ({"claim_tenant": "user_metadata.tenant"}, "THREADGATE_CLAIM_TENANT .* users can edit"),
        ({"fixed_tenant": "a", "allowed_tenants": "b"}, "THREADGATE_ALLOWED_TENANTS, not both"),
        ({"extra_issuers": extra_issuers({})}, "other-0 a fixed_tenant or its allowed_tenants"),
        ({"extra_issuers": extra_issuers({"fixed_tenant": "a"}, {"allowed_tenants": ["a"]})}, "a belongs to two"),
        ({"extra_issuers": extra_issuers({"fixed_tenant": "a", "jwt_issuer": "test"})}, "test is listed twice"),
        ({"extra_issuers": extra_issuers({"tenant": "a"})}, "THREADGATE_EXTRA_ISSUERS.0.tenant: unknown key"),
        ({"archive_dir": "old"}, "THREADGATE_ARCHIVE_DIR is not a setting. Did you mean THREADGATE_ARCHIVE_URL"),
        ({"env_file": "prod.env"}, "THREADGATE_ENV_FILE names prod.env, which does not exist"),
        ({"max_steps": "many"}, "THREADGATE_MAX_STEPS"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_wrong_setting(settings, cause, serve):
    assert_stopped(serve(**settings), cause)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("langgraph.json", None, "There is no langgraph.json"),
        ("langgraph.json", '{"graphs": {"agent": "./agent.py:graph",}}', "langgraph.json .* line 1 column 40"),
        ("langgraph.json", '{"graphs": {"a": "./agent.py:graph", "a": "b:c"}}', "'a' appears twice"),
        ("langgraph.json", "[]", "must hold a JSON object"),
        ("langgraph.json", '{"graphs": {}}', "langgraph.json: graphs"),
        ("langgraph.json", manifest(auth={"file": "./auth.py:auth"}), "but no path"),
        ("langgraph.json", manifest(encryption={"path": "./keys.py:keys"}), "sets `encryption`"),
        ("langgraph.json", manifest(store={"index": {"dims": 3}}), "store.index .* `embed`"),
        ("langgraph.json", manifest("./agent.py"), 'Graph agent: write .* "./file.py:name"'),
        ("langgraph.json", manifest("./agnet.py:graph"), "Graph agent: .*agnet.py is not a Python file"),
        ("langgraph.json", manifest("agnet:graph"), "No module named 'agnet'"),
        ("langgraph.json", manifest("./agent.py:grahp"), "defines no `grahp`"),
        ("langgraph.json", manifest("./agent.py:number"), "not a graph or factory"),
        ("langgraph.json", manifest("./agent.py:factory"), "a factory takes"),
        ("agent.py", "def broken(:", "agent.py failed with SyntaxError.*line 1"),
        ("agent.py", "import no_such_library", "No module named 'no_such_library'"),
        ("agent.py", "import sys; sys.exit()", "agent.py failed with SystemExit"),
        ("threadgate.toml", "[roles\n", "threadgate.toml: .*line 1"),
        ("threadgate.toml", "[graphs.agnet]", "no graph named agnet. There are: agent"),
        ("threadgate.toml", '[graphs.agent]\nquestions = ["replay"]', "agent has no node named replay"),
        ("threadgate.toml", '[graphs.agent]\nreviewer = ["finance"]', "graphs.agent.reviewer: unknown key"),
        ("threadgate.toml", '[graphs.agent]\nreviewers = "finance"', "graphs.agent.reviewers"),
        ("threadgate.toml", '[roles]\nmember = ["thread:write"]', "roles.member.*thread:read"),
        ("threadgate.toml", "[limits]\nruns_per_minute = -1", "limits.runs_per_minute"),
        ("threadgate.toml", '[limits]\nruns_per_minute = "600"', "runs_per_minute: .* integer"),
        ("threadgate.toml", "[limits]\nruns_per_minute =\N{NO-BREAK SPACE}600", "line 2, column 18"),
        ("langgraph.json", f"// our graphs\n{manifest()}", "cannot be read as JSON.* line 1 column 1"),
        ("langgraph.json", "", "cannot be read as JSON"),
        ("threadgate.toml", "[roles]".encode("utf-16"), "threadgate.toml is not UTF-8"),
        (".env", '# ours\n\nTHREADGATE_ALLOWED_TENANTS="acme","globex"', ".env, line 3: "),
        (".env", DOTENV.encode("utf-16"), ".env is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and re.fullmatch(r"[\w.]+", value) else "",
)
def test_a_wrong_file(name, content, cause, serve):
    assert_stopped(serve({name: content}), cause)


def test_a_database_that_cannot_be_used(serve, database, new_database):
    assert_stopped(serve(database_url=make_conninfo(database, dbname="absent")), 'DATABASE_URL.*"absent" does not')
    assert_stopped(serve(database_url=make_conninfo(database, user="nobody", password="hunter2")), "DATABASE_URL")
    assert_stopped(serve(database_url=new_database(), migrate_on_start="false"), "Run `threadgate migrate`")
    taken = new_database()
    sql(taken, "CREATE TABLE threads (id integer)")
    assert_stopped(serve(database_url=taken), '"threads" already exists')
    assert sql(taken, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [{"tablename": "threads"}]


@pytest.mark.slow
def test_a_database_that_does_not_answer(serve):
    url = f"postgresql://user:hunter2@127.0.0.1:{free_port()}/name"
    assert_stopped(serve(database_url=url), "Cannot connect to THREADGATE_DATABASE_URL.*refused")


def test_a_port_that_is_taken(serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert_stopped(serve(arguments=["--port", str(other.getsockname()[1])]), "Cannot listen.*in use")


def test_a_mistake_stops_several_workers_before_they_start(serve):
    policy = {"threadgate.toml": '[graphs.agent]\nquestions = ["replay"]'}
    assert_stopped(serve(policy, ["--workers", "2"]), "no node named replay")


@pytest.mark.parametrize(
    ("path", "more"),
    [
        ("./my-agent/graph.v2.py", {}),
        ("./.agents/graph.py", {}),
        ("./json.py", {}),  # the name of another module
        (".\\agents\\graph.py", {}),
        ("./src/app/graph.py", {"src/app/__init__.py": "", "src/app/parts.py": GRAPH}),
        ("./app/graph.py", {"app/parts.py": GRAPH}),
    ],
)
def test_places_where_a_graph_may_be(path, more, serve):
    source = "from .parts import graph\nimport app.parts\nassert app.parts.graph is graph" if more else GRAPH
    assert_started(serve({"langgraph.json": manifest(f"{path}:graph"), path.replace("\\", "/"): source} | more))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: "\n\n" + text.replace("\n", "  \n\n").rstrip(),
    ],
    ids=["Windows", "loose"],
)
def test_files_as_people_save_them(saved, serve):
    files = {"langgraph.json": saved(manifest()), ".env": saved(DOTENV)}
    assert_started(serve(files | {"threadgate.toml": saved('[graphs.agent]\nquestions = ["reply"]\n')}, **NO_IDENTITY))
    wrong = {"threadgate.toml": saved('[graphs.agent]\nquestions = ["café"]\n')}
    assert_stopped(serve(files | wrong, **NO_IDENTITY), r"no node named café\.")


def test_a_route_of_the_projects_that_would_never_be_called(serve):
    webapp = "import fastapi\napp = fastapi.FastAPI()\napp.get('/threads/recent')(lambda: [])"
    files = {"langgraph.json": manifest(http={"app": "./webapp.py:app"}), "webapp.py": webapp}
    assert_stopped(serve(files), r"GET /threads/recent would never be called.* /threads/\{thread_id\}")


def test_a_projects_own_env_file(serve):
    files = {"langgraph.json": manifest(env="keys.env")}
    assert_stopped(serve(files | {"keys.env": 'KEY="hunter2'}), "keys.env, line 1: ")
    unread = files | {"keys.env": "THREADGATE_ALLOWED_TENANTS=acme"}
    assert_stopped(serve(unread), "THREADGATE_ALLOWED_TENANTS .* THREADGATE_ENV_FILE")
    assert_started(serve(unread, env_file="keys.env"))
