"""A replica that stops lets tracing libraries send what they still hold."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers import User, said

GRAPH = """
import atexit, threading
from chats import chat
from effects import record
from langchain_core.tracers import LangChainTracer
from langsmith import Client

atexit.register(threading.Event().wait)  # an exporter whose collector never answers
atexit.register(record, "{tag}", "flushed")  # how Langfuse and OpenTelemetry send their last spans
traced = chat.with_config(callbacks=[LangChainTracer(client=Client(api_url="{url}", api_key="none"))])
"""


@contextmanager
def slow_langsmith():
    """Keeps the client waiting for its settings, and so every trace in its queue, until `answer` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.answer.wait(30)
            self.do_POST()

        def do_POST(self):
            server.received += self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.answer = b"", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.answer.set()
            server.shutdown()


def test_the_last_traces_leave_and_a_stuck_exporter_does_not_hold_the_exit(launch, project, effects, tag):
    with slow_langsmith() as langsmith:
        source = GRAPH.format(tag=tag, url=f"http://127.0.0.1:{langsmith.server_port}")
        gateway = launch(config=project(graphs={"traced": "./traced.py:traced"}, files={"traced.py": source}))
        User(gateway).thread("traced").wait(said(tag))
        threading.Thread(target=lambda: (effects.reach(tag, "flushed"), langsmith.answer.set()), daemon=True).start()
        assert gateway.stop() == 0
        assert effects.of(tag) == ["flushed"]
        assert tag.encode() in langsmith.received
