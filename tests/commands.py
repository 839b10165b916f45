"""Runs `threadgate` commands in processes that are forked from one that has the imports done, which take seconds."""

import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

from threadgate.cli import main
from threadgate.testing import GatewayProcess

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pytest", "threadgate.cli.serving", "threadgate.demo.graphs", "langchain.agents", __name__]
)


def environment_with(settings):
    """This process's variables, with these settings and no others."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("THREADGATE_")}
    return inherited | {f"THREADGATE_{name.upper()}": value for name, value in settings.items() if value is not None}


def run(folder, *arguments, until=None, **settings):
    """The exit status and the output. Once the output has `until`, the command gets SIGTERM."""
    with tempfile.NamedTemporaryFile() as file:
        output = Path(file.name)
        process = _FORKS.Process(target=_run, args=(folder, arguments, environment_with(settings), output))
        process.start()
        deadline = time.monotonic() + 60
        while process.is_alive() and time.monotonic() < deadline and not (until and until in output.read_text()):
            process.join(0.02)
        if process.is_alive():
            process.terminate()
            process.join()
        return process.exitcode, output.read_text()


def _run(folder, arguments, environment, output):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with output.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments, prog_name="threadgate")


class ForkedGateway(GatewayProcess):
    def _spawn(self, arguments):
        if self._arguments:  # --workers starts interpreters of its own
            return super()._spawn(arguments)
        return _LikePopen(
            _FORKS.Process(target=_run, args=(self.config.parent, arguments, self.environment, self.log_file))
        )


class _LikePopen:
    def __init__(self, process):
        process.start()
        self._process, self.pid = process, process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "the gateway has not stopped"
        return self.poll()
