"""Ways to break things, and to watch a run through them."""

import os
import selectors
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.helpers import eventually, sql


def whole_log(tag):
    return [f"{node}:{tag}" for node in ("first", "second", "third")]


@contextmanager
def frozen(gateway):
    gateway.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        gateway.process.send_signal(signal.SIGCONT)


def rows_of(url, thread_id):
    """Every row of the thread, as text."""
    queries = [
        f"SELECT t::text AS row FROM {table} AS t WHERE thread_id = %s"
        for table in ("threads", "runs", "checkpoints", "checkpoint_blobs", "checkpoint_writes")
    ]
    queries.append("SELECT e::text FROM run_events AS e JOIN runs USING (run_id) WHERE thread_id = %s")
    return {found["row"] for found in sql(url, " UNION ALL ".join(queries), *[thread_id] * len(queries))}


def follow(doors, run_id, seen):
    """Goes on from the events in `seen` until the run is over, as a client behind a load balancer would."""

    def step():
        doors.append(doors.pop(0))
        with suppress(httpx.TransportError):
            over = doors[0].run(run_id)["status"] not in ("pending", "running")
            with doors[0].rejoining(run_id, seen[-1].id if seen else -1) as events:
                seen.extend(events)
            return over

    eventually(step, 60)
    return seen


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def installed(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    if path is None:
        assert not os.environ.get("CI"), f"{name} is not installed"
        pytest.skip(f"{name} is not installed")
    return path


@contextmanager
def program(name, *arguments, port):
    """Runs a server from the system's packages, as `nobody` if we are root."""
    path = installed(name)
    with subprocess.Popen([path, *map(str, arguments)], user="nobody" if os.geteuid() == 0 else None) as process:
        try:
            eventually(lambda: is_listening(port))
            yield
        finally:
            process.terminate()


class Wire(threading.Thread):
    """Carries loopback connections to a port, as a network or a load balancer does."""

    def __init__(self, port):
        super().__init__(daemon=True)
        self.target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._flowing, self._closed = threading.Event(), False
        self._flowing.set()
        # The connection that next carries these bytes to the server is cut before its answer gets back.
        self.lose_answer_to, self._doomed = None, None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._closed = True
        self.join()

    @contextmanager
    def stalled(self):
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def run(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._closed:
                ready = selector.select(0.05)
                self._flowing.wait()
                for key, _ in ready:
                    if key.fileobj is self._listener:
                        near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.target))
                        selector.register(near, selectors.EVENT_READ, far)
                        selector.register(far, selectors.EVENT_READ, near)
                    elif key.fileobj.fileno() >= 0 and not self._carry(key.fileobj, key.data):
                        for end in (key.fileobj, key.data):
                            selector.unregister(end)
                            end.close()
            for key in list(selector.get_map().values()):
                key.fileobj.close()

    def _carry(self, source, destination):
        with suppress(OSError):
            data = source.recv(1 << 16)
            if source is self._doomed:
                return b"SELECT 1" not in data and self._forward(destination, data)  # the statement's last message
            if self.lose_answer_to and self.lose_answer_to in data:
                self.lose_answer_to, self._doomed = None, destination
            return self._forward(destination, data)

    def _forward(self, destination, data):
        destination.sendall(data)
        return bool(data)
