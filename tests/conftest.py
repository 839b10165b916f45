import contextlib
import json

import pytest

from tests.approvals.support import Office
from tests.auth.support import AUTH_PROJECT
from tests.commands import ForkedGateway
from tests.helpers import PROJECT, Effects, User, unique
from threadgate.cli.serving import allow_many_connections

pytest_plugins = ["threadgate.testing", "tests.lifecycle"]
allow_many_connections()


def pytest_itemcollected(item):
    """A test is slow if it injects faults, or starts processes of its own."""
    if item.path.parent.name in ("faults", "cli") or "launch" in item.fixturenames:
        item.add_marker("slow")


@pytest.fixture(scope="session")
def effects(tmp_path_factory):
    return Effects(tmp_path_factory.mktemp("effects"))


@pytest.fixture(scope="session")
def threadgate_config():
    return PROJECT / "langgraph.json"


@pytest.fixture(scope="session")
def threadgate_environment(effects):
    return {"EFFECTS": str(effects.folder), "LANGSMITH_TRACING": "false"}


@pytest.fixture(scope="session")
def replica(gateway, threadgate_environment):
    """A second process on the database of `gateway`."""
    with ForkedGateway(gateway.config, gateway.database_url, threadgate_environment) as process:
        yield process


@pytest.fixture(scope="session")
def guarded(new_database, threadgate_environment):
    """A gateway whose project has `auth`."""
    variables = threadgate_environment | {"THREADGATE_AUTH_RECHECK_SECONDS": "0.2"}
    with ForkedGateway(AUTH_PROJECT / "langgraph.json", new_database(), variables) as process:
        yield process


@pytest.fixture
def alice(gateway):
    return User(gateway, unique("alice"))


@pytest.fixture
def bob(gateway):
    return User(gateway, unique("bob"))


@pytest.fixture
def office(gateway):
    return Office(gateway)


@pytest.fixture
def tag():
    return unique("tag")


@pytest.fixture
def launch(new_database, threadgate_config, threadgate_environment):
    """Starts gateways of the test's own, on one new database unless told another. Keywords are settings."""
    databases = []
    with contextlib.ExitStack() as stack:

        def start(count=1, *, config=threadgate_config, url=None, arguments=(), wait=True, **settings):
            if url is None and not databases:
                databases.append(new_database())
            variables = threadgate_environment | {f"THREADGATE_{k.upper()}": str(v) for k, v in settings.items()}
            processes = [ForkedGateway(config, url or databases[0], variables, arguments) for _ in range(count)]
            for process in processes:
                stack.callback(process.start(wait=False).close)
            for process in processes if wait else ():
                process.wait_until_listening()
            return processes[0] if count == 1 else processes

        yield start


@pytest.fixture
def project(tmp_path):
    """Writes a langgraph.json with some graphs of tests/project, or with the test's own files."""

    def write(*graph_ids, files=None, **keys):
        known = json.loads((PROJECT / "langgraph.json").read_text())["graphs"]
        graphs = {graph_id: f"{PROJECT}/{known[graph_id]}" for graph_id in graph_ids} | keys.pop("graphs", {})
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        config = tmp_path / "langgraph.json"
        config.write_text(json.dumps({"dependencies": [".", str(PROJECT)], "graphs": graphs, **keys}))
        return config

    return write
