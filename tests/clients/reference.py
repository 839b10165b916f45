"""`langgraph dev` as a black box. It has a restrictive licence, so it lives in a venv of its own and is only run."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import httpx

from tests.helpers import eventually, free_port

TOOLS = Path(__file__).parents[2] / ".tools"
PINS = [
    "langgraph-cli[inmem]==0.4.40",
    "langgraph-api==0.16.7",
    "langgraph-runtime-inmem==0.36.7",
    # The same libraries on both sides, so that a difference is the server's.
    *(f"{name}=={version(name)}" for name in ("langgraph", "langgraph-checkpoint", "langchain", "langchain-core")),
]
OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}
ONE_USE = {"Connection": "close"}  # it drops a connection that it answered with 500


def installed():
    venv = TOOLS / "reference"
    marker = venv / hashlib.sha256(repr([sys.version, PINS]).encode()).hexdigest()
    if not marker.exists():
        for command in (
            ["venv", "--clear", "--python", sys.executable, venv],
            ["pip", "install", "--compile-bytecode", "--python", venv / "bin/python", *PINS],
        ):
            subprocess.run([TOOLS / "bin/uv", "--quiet", *command], check=True, timeout=170)
        marker.touch()
    return venv / "bin/langgraph"


@contextlib.contextmanager
def langgraph_dev(config, **variables):
    """Yields a client. The server keeps its files beside `config`, and inherits no key from the environment."""
    port, log = free_port(), config.with_name("langgraph-dev.log")
    command = [installed(), "dev", "--config", config, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--no-browser", "--no-reload", "--allow-blocking", "--n-jobs-per-worker", "30"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(config.parent), **OFFLINE, **variables}
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, cwd=config.parent, env=environment, stdout=output, stderr=output, start_new_session=True
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, headers=ONE_USE) as client,
    ):

        def is_up():
            assert process.poll() is None, log.read_text()[-4000:]
            with contextlib.suppress(httpx.TransportError):
                return client.get("/ok").is_success

        try:
            eventually(is_up, seconds=120)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
