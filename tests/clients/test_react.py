"""examples/react in Chromium, on the demo graphs and from another origin. The cases are in react.test.mjs."""

import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.clients.node import HERE, install, run, run_tests
from tests.helpers import unique
from threadgate.cli.development import DEMO
from threadgate.testing import GatewayProcess

EXAMPLE = HERE.parents[1] / "examples/react"


@pytest.fixture(scope="module")
def site(tmp_path_factory, new_database):
    """The address of the built example, and the gateway behind it."""
    built = tmp_path_factory.mktemp("site")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=built)) as server:
        origin = f"http://127.0.0.1:{server.server_port}"
        with GatewayProcess(DEMO, new_database(), {"THREADGATE_CORS_ORIGINS": origin}) as gateway:
            install(EXAMPLE)
            run("npm", "run", "build", "--", "--outDir", built, folder=EXAMPLE, VITE_THREADGATE_URL=gateway.url)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield origin, gateway
            server.shutdown()


@pytest.mark.parametrize("hook", ["run-scoped", "thread-scoped"])
def test_the_react_example(site, hook):
    origin, gateway = site
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or set CHROMIUM to the path of its program."
    token = gateway.token(unique())
    run_tests("react.test.mjs", SITE=origin, API_URL=gateway.url, TOKEN=token, HOOK=hook, CHROMIUM=chromium)
    assert not gateway.logs(level="error")
