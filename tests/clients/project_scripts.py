"""The differential test's scripts about what a project's own code is given."""

import json

from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk.client import SyncLangGraphClient

from tests.clients.scripts import SCRIPTS, script
from tests.helpers import said

__all__ = ["SCRIPTS"]  # with these added


@script
def client_in_a_node(p):
    thread, chat = p.thread(metadata={"a": 1}), {"assistant_id": "chat", "input": said("hi")}
    calls = [["POST", "/runs/wait", chat], ["GET", "/threads/SELF"], ["POST", "/threads/SELF/runs", chat]]
    waited, own, queued = (body for _, body in p.run(None, thread, "calls_api", {"calls": calls})["answers"])
    p.seen |= {"waited": waited, "own": [own["status"], own["metadata"]["a"]]}
    p.seen["queued"] = p.get(None, f"{thread}/runs/{queued['run_id']}/join")["messages"]
    paused, edited = p.thread(), p.thread()
    p.run(None, paused, "payment", p.job)
    p.run(None, edited, "chat", said("hi"))
    resume = {"assistant_id": "payment", "command": {"resume": True}}
    calls = [["POST", f"{paused}/runs/wait", resume], ["POST", f"{edited}/state", {"values": said("note")}]]
    answers = p.run(None, p.thread(), "calls_api", {"calls": calls})["answers"]
    p.seen["approves"], p.seen["edits"] = (status for status, _ in answers)
    p.seen["edited"] = p.get(None, f"{edited}/state")["values"]


@script
def client_in_a_route(p):
    p.post("ask", "/ask", **said("hi"))


@script
def server_cache(p):
    for note in ("first", "second"):
        p.run(note, p.thread(), "caches", {"note": note})


@script
def renewed_credential(p):
    thread = p.thread()
    p.run(None, thread, "token_after_pause", {}, context={"github_token": "expired"})
    p.run("resume", thread, "token_after_pause", command={"resume": True}, context={"github_token": "fresh"})


@script
def factories(p):
    config = {"tags": ["t"], "recursion_limit": 7}
    p.run("told", p.thread(metadata={"of_thread": 1}), "shaped", {}, config=config, metadata={"of_run": 2})
    careful = p.post(None, "/assistants", graph_id="shaped", config={"configurable": {"careful": True}})["assistant_id"]
    thread = p.thread()
    p.run("pause", thread, careful, {})
    state = p.get(None, f"{thread}/state")
    p.seen["paused"] = [state["next"], [one["value"] for one in state["interrupts"]]]
    p.post(None, f"{thread}/state", values={"checked": False}, as_node="check")
    p.seen["edited"] = p.get(None, thread)["values"]
    p.see(None, "DELETE", f"/assistants/{careful}")
    p.seen["get_store"] = p.run(None, p.thread(), "factory_with_store", {}, context={"token": "a"})["seen"]
    p.see(None, "DELETE", "/store/items", {"namespace": ["tokens"], "key": "first"})


@script
def config_of_nodes(p):
    thread = p.thread(metadata=dict.fromkeys("bcd", "thread"))
    p.run("metadata", thread, "labelled", {}, config={"metadata": dict.fromkeys("cd", "config")}, metadata={"d": "run"})
    p.run("strict context", p.thread(), "strict_context", {}, config={"configurable": {"model": "big", "other": "x"}})
    p.run("no context", p.thread(), "plain_context", {})
    p.run("context with no schema", p.thread(), "plain_context", {}, context={"model": "big"})
    for step, context in (("header", {}), ("header and context", {"model": "big", "x-org": "sent"})):
        body = {"assistant_id": "plain_context", "input": {}, "context": context}
        p.see(step, "POST", f"{p.thread()}/runs/wait", body, headers={"X-Org": "acme"})


@script
def output_schema(p):
    thread, modes = p.thread(), ["values", "updates"]
    p.run("wait", thread, "discreet", {"question": "q"})
    p.run("stream", thread, "discreet", {"question": "q"}, "/stream", stream_mode=modes)
    p.run("output in the input", thread, "discreet", {"question": "q", "answer": "?"}, "/stream", stream_mode=modes)
    p.run("pause", thread, "discreet", {"question": "ask"})
    p.run("resume", thread, "discreet", None, "/stream", command={"resume": True}, stream_mode=modes)
    p.seen["state"] = p.get(None, f"{thread}/state")["values"]
    run_id = p.get(None, f"{thread}/runs")[0]["run_id"]
    p.get("late join", f"{thread}/runs/{run_id}/join")
    p.seen["remote graph"] = RemoteGraph("discreet", sync_client=SyncLangGraphClient(p.http)).invoke({"question": "q"})


@script
def model_events(p):
    """The deltas of text that the thread-scoped `messages` channel carries."""
    thread, deltas = p.thread(), []
    start = {"assistant_id": "model_events", "input": said("quietly")}
    p.post(None, f"{thread}/commands", id=1, method="run.start", params=start)
    wanted = {"channels": ["messages", "lifecycle"], "since": 0}
    with p.http.stream("POST", f"{thread}/stream/events", json=wanted) as response:
        for line in response.iter_lines():
            data = json.loads(line.removeprefix("data:"))["params"]["data"] if line.startswith("data:") else {}
            deltas += [data["delta"]["text"]] if "text" in data.get("delta", {}) else []
            if data.get("event") in ("completed", "failed"):
                break
    p.seen["deltas"] = deltas


@script
def pydantic_state(p):
    p.run("converted", p.thread(), "ranged", {"low": "1", "high": 2, "words": "a b"})
    p.run("unfit input", p.thread(), "careless", {"tags": [{"a": 1}]})
    thread = p.thread()
    p.run("bad last output", thread, "careless", {"late": {"name": None}})
    p.seen["values"] = p.get(None, f"{thread}/state")["values"]
    p.seen["history"] = [state["values"] for state in p.post(None, f"{thread}/history", limit=10)]
    p.seen["later turn fails"] = "__error__" in p.run(None, thread, "careless", {"late": {}})


@script
def foreign_objects(p):
    thread = p.thread()
    for turn in range(2):
        p.seen[f"turn {turn}"] = p.run(None, thread, "collector", {"kinds": []})["kinds"]


@script
def agent_inbox(p):
    for answer in ({"type": "accept", "args": None}, {"type": "response", "args": "Shorter"}, {"type": "ignore"}):
        thread = p.thread()
        p.run(None, thread, "own_mail", p.job | {"to": "ann"})
        waiting = p.post(None, "/threads/search", status="interrupted", ids=[thread.removeprefix("/threads/")])
        p.seen[f"found for {answer['type']}"] = [one["interrupts"].popitem()[1][0]["value"] for one in waiting]
        p.run(answer["type"], thread, "own_mail", command={"resume": [answer]})
