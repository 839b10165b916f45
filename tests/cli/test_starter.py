"""`threadgate init` and `threadgate.testing`, as a new user meets them."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.commands import environment_with
from threadgate.cli import main
from threadgate.project.manifest import load_manifest

MANUAL = Path(__file__).parents[2] / "docs" / "testing.md"


def init(folder, model="openai:some-model"):
    return CliRunner().invoke(main, ["init", str(folder), "--model", model])


def pytest_in(folder, postgres, *arguments):
    environment = environment_with({"test_database_url": postgres}) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120).stdout


@pytest.mark.slow
def test_the_starters_own_tests_pass_without_a_key(tmp_path, threadgate_postgres):
    folder = tmp_path / "new" / "my agent"
    assert init(folder).exit_code == 0
    assert re.search(r"^2 passed", output := pytest_in(folder, threadgate_postgres), re.MULTILINE), output
    assert (folder / "requirements.txt").read_text().split() == ["langchain>=1.0", "langchain-openai", "pytest"]
    assert ".env" in (folder / ".gitignore").read_text().split()


@pytest.mark.parametrize(
    ("model", "options"), [("openai:org/model-1.5", {"stream_usage": True}), ("ollama:name:8b", {})]
)
def test_the_real_graph_is_built_on_the_chosen_model(tmp_path, monkeypatch, model, options):
    init(tmp_path, model)
    monkeypatch.syspath_prepend(tmp_path)
    scripted = runpy.run_path(tmp_path / "tests" / "scripted.py")["ScriptedModel"]
    calls = []
    monkeypatch.setattr("langchain.chat_models.init_chat_model", lambda *a, **k: calls.append((*a, k)) or scripted())
    file, name = load_manifest(tmp_path / "langgraph.json").graphs["agent"].path.split(":")
    try:
        assert "tools" in runpy.run_path(tmp_path / file)[name].nodes
    finally:
        del sys.modules["agent"]
    assert calls == [(model, options)]


@pytest.mark.parametrize("name", ["threadgate.toml", "tests"])
def test_nothing_is_written_if_a_file_is_in_the_way(tmp_path, name):
    (tmp_path / name).write_text("mine")
    result = init(tmp_path)
    assert result.exit_code == 1 and name in result.output
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


@pytest.mark.parametrize("model", ["some-model", "opnai:model", "openai:", 'openai:a"b', "openai:a\n"])
def test_a_malformed_model_is_refused(tmp_path, model):
    result = init(tmp_path, model)
    assert result.exit_code == 2 and "provider:name" in result.output
    assert not list(tmp_path.iterdir())


BROKEN = """
from langgraph.graph import MessagesState, StateGraph

def fail(state):
    print("about to fail")
    raise ValueError("the real " + "cause")

graph = StateGraph(MessagesState).add_node(fail).set_entry_point("fail")
"""
MORE_TESTS = """
def test_that_fails(gateway):
    body = {"assistant_id": "broken", "input": {"messages": []}}
    assert "__error__" not in gateway.client().post("/runs/wait", json=body).json()

def test_closing_one_client_leaves_anothers_stream_open(gateway):
    body = {"assistant_id": "chat", "input": {"messages": ["Hello"]}}
    with gateway.client().stream("POST", "/runs/stream", json=body) as response:
        gateway.client("bob").close()
        assert b"You said" in response.read()
"""


@pytest.mark.slow
def test_the_manuals_examples_pass_and_a_failure_shows_its_cause(tmp_path, threadgate_postgres):
    files = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    graphs = {"chat": "threadgate.demo.graphs:chat", "broken": "./broken.py:graph"}
    files |= {
        "langgraph.json": json.dumps({"graphs": graphs, "env": ".env"}),
        ".env": "THREADGATE_DATABASE_URL=not-for-tests\nTHREADGATE_CLAIM_USER=email\n",
        "broken.py": BROKEN,
        "test_more.py": MORE_TESTS,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    output = pytest_in(tmp_path, threadgate_postgres, "-p", "pytest_asyncio.plugin")
    assert "1 failed, 4 passed" in output and "FAILED test_more.py::test_that_fails" in output, output
    shown = output.partition("Captured gateway log")[2]
    assert "ValueError: the real cause" in shown and "about to fail" in shown
