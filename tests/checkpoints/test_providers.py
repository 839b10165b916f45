"""Two turns with each provider's real LangChain client. Only the provider's server is a mock."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import User, said

GRAPH = """
from langchain.chat_models import init_chat_model
from langgraph.graph import START, MessagesState, StateGraph

def reply(state, config):
    given = config["configurable"]
    model = init_chat_model(given["model"], base_url=given["url"], api_key="none", max_retries=1)
    return {"messages": model.invoke(state["messages"])}

graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
"""


def openai(text, streams):
    head = {"id": text, "model": "m", "created": 1, "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    part = {"delta" if streams else "message": {"role": "assistant", "content": text}}
    return [head | {"choices": [{"index": 0, "finish_reason": "stop", **part}]}]


def anthropic(text, streams):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": text, "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not streams:
        return [message | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}]
    return [
        {"type": "message_start", "message": message | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def gemini(text, streams):
    ratings = [{"category": "HARM_CATEGORY_HARASSMENT", "probability": "NEGLIGIBLE"}]
    content = {"role": "model", "parts": [{"text": text}]}
    return [{"candidates": [{"content": content, "finishReason": "STOP", "safetyRatings": ratings}]}]


class Provider(BaseHTTPRequestHandler):
    """Says how many messages it was sent."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        streams = body.get("stream") or "stream" in self.path
        answer = gemini if "contents" in body else openai if "completions" in self.path else anthropic
        parts = answer(f"heard {len(body.get('messages') or body['contents'])}", streams)
        events = [f"event: {one['type']}\n" if "type" in one else "" for one in parts]
        stream = "".join(f"{event}data: {json.dumps(one)}\n\n" for event, one in zip(events, parts, strict=True))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write((stream if streams else json.dumps(parts[0])).encode())


@pytest.fixture
def provider_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_two_turns_with_each_provider(launch, project, provider_url):
    first, second = launch(2, config=project(graphs={"chat": "./agent.py:graph"}, files={"agent.py": GRAPH}))
    alice = User(first)
    for model in ("google_genai:gemini-2.5-flash", "openai:gpt-4.1", "anthropic:claude-sonnet-4-5"):
        for mode in ("values", "messages-tuple"):
            thread, config = alice.thread(), {"configurable": {"model": model, "url": provider_url}}
            # The last turn is on a replica that may not have imported the provider's package yet.
            for user in (alice, alice, alice.but(second)):
                events = thread.by(user).stream(said("hello"), config=config, stream_mode=mode)
                assert [event.data for event in events if event.name == "error"] == [], (model, mode)
            replies = thread.state()["values"]["messages"][1::2]
            assert [f"heard {n}" in str(one["content"]) for n, one in zip((1, 3, 5), replies, strict=True)] == [
                True
            ] * 3
            if model.startswith("google"):
                assert replies[0]["response_metadata"]["safety_ratings"][0]["probability"] == "NEGLIGIBLE"
