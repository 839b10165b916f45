"""What the differential test does to each server. A script names what it sees, and asserts nothing itself."""

import uuid

from tests.helpers import said

SCRIPTS = {}
NOBODY = "00000000-0000-4000-8000-000000000000"


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@script
def threads(p):
    chosen = str(uuid.uuid4())
    path = f"/threads/{chosen}"
    p.post("create", "/threads", thread_id=chosen.upper(), metadata={"a": 1, "b": {"c": 1}})
    p.post("create again", "/threads", thread_id=chosen)
    p.post("create if new", "/threads", thread_id=chosen, if_exists="do_nothing", metadata={"a": 2})
    p.post("bad id", "/threads", thread_id="1")
    p.see("patch", "PATCH", path, {"metadata": {"b": {"d": 2}}})
    p.see("patch quietly", "PATCH", path, {"metadata": {"e": None}}, headers={"Prefer": "return=minimal"})
    p.look("new", path)
    p.post("history", f"{path}/history", limit=10)
    p.post("edit without graph", f"{path}/state", values={"log": ["x"]})
    p.see("delete", "DELETE", path)
    for method, suffix in (("GET", ""), ("DELETE", ""), ("GET", "/state"), ("GET", "/runs"), ("POST", "/copy")):
        p.see(f"missing {method} {suffix[1:]}", method, path + suffix)


@script
def thread_search(p):
    mine = {"script": p.tag}
    ids = [f"{digit}{NOBODY[1:]}" for digit in "213"]
    paths = [p.thread(thread_id=one, metadata=mine | {"n": n, "deep": {"n": n, "x": 1}}) for n, one in enumerate(ids)]
    p.run(None, paths[1], "payment", p.job)
    p.run(None, paths[0], "chat", said("hi"))

    def search(step, **body):
        defaults = {"metadata": mine, "select": ["metadata", "status"], "sort_by": "created_at"}
        p.post(step, "/threads/search", **defaults | body)

    p.seen["default order"] = "".join(one["thread_id"][0] for one in p.post(None, "/threads/search", metadata=mine))
    p.post("whole", "/threads/search", metadata=mine, status="interrupted")
    for column in ("thread_id", "created_at", "updated_at", "state_updated_at"):
        for order in ("asc", "desc"):
            search(f"by {column} {order}", sort_by=column, sort_order=order)
    for offset in range(4):
        search(f"page at {offset}", limit=2, offset=offset, sort_order="asc")
    search("nested metadata", metadata=mine | {"deep": {"n": 1}})
    search("values among new threads", values=p.job)
    p.run(None, paths[2], "chat", said("hi"))
    search("values", values=p.job)
    search("ids", ids=ids[:1])
    search("extract", ids=ids[:1], extract={"last": "values.messages[-1].content", "none": "metadata.x"})
    for name, value in {"sort_by": "x", "status": "x", "select": ["x"], "limit": 0, "offset": -1}.items():
        search(f"bad {name}", **{name: value})
    p.post("count", "/threads/count", metadata=mine, status="idle")


@script
def runs(p):
    thread = p.thread()
    p.run("wait", thread, "chat", said("one"))
    run = p.start("create", thread, "chat", said("two"), metadata={"why": "test"}, config={"tags": ["t"]})
    p.get("join", f"{run}/join")
    p.look("after", thread)
    p.get("get", run)
    p.get("page", f"{thread}/runs", limit=1, offset=1, status="success", select=["status"])
    p.get("bad select", f"{thread}/runs", select=["x"])
    p.post("cancel ended", f"{run}/cancel")
    p.see("delete", "DELETE", run)
    for suffix in ("", "/join", "/stream"):
        p.get(f"missing run {suffix[1:]}", run + suffix)


@script
def refused_runs(p):
    thread, new = p.thread(), f"/threads/{uuid.uuid4()}"
    p.run("unknown graph", thread, "nothing", {})
    p.run("unknown assistant", thread, NOBODY, {})
    p.run("unknown thread", new, "chat", said("hi"), "")
    p.run("bad thread id", "/threads/1", "chat", said("hi"), "", if_not_exists="create")
    p.run("bad mode", thread, "chat", said("hi"), "/stream", stream_mode="loud")
    p.run("bad strategy", thread, "chat", said("hi"), multitask_strategy="x")
    p.run("context twice", thread, "chat", said("hi"), context={"a": 1}, config={"configurable": {"b": 1}})
    p.run("thread on demand", new, "chat", said("hi"), if_not_exists="create")
    p.look("on demand", new)
    p.run("unfit input", p.thread(), "steps", {"tag": p.tag, "log": "text"})


@script
def stateless_runs(p):
    p.run("wait", "", "chat", said("hi"))
    p.run("stream", "", "chat", said("hi"), "/stream")
    kept = p.run("create", "", "chat", said("hi"), "", on_completion="keep")
    p.get("join", f"/threads/{kept['thread_id']}/runs/{kept['run_id']}/join")
    p.look("kept", f"/threads/{kept['thread_id']}")
    p.see("batch", "POST", "/runs/batch", [{"assistant_id": "chat", "input": said(text)} for text in "ab"])


def stream_script(name, graph, **options):
    def play(p):
        p.run("stream", p.thread(), graph, p.job if "steps" in graph else said(p.tag), "/stream", **options)

    SCRIPTS[name] = play


for mode in ("values", "updates", "custom", "tasks", "checkpoints", "debug", "tools"):
    stream_script(f"mode_{mode}", "steps", stream_mode=mode)
for mode in ("messages", "messages-tuple"):
    stream_script(f"mode_{mode}", "tokens", stream_mode=mode)
    stream_script(f"mode_{mode}_whole", "chat", stream_mode=mode)
    stream_script(f"subgraph_{mode}", "nested_chat", stream_mode=mode, stream_subgraphs=True)
stream_script("mode_events", "chat", stream_mode="events")
stream_script("subgraph", "nested_steps", stream_mode=["values", "updates", "custom"], stream_subgraphs=True)
stream_script("subgraph_hidden", "nested_steps", stream_mode=["values", "updates", "custom"])
stream_script("subgraph_hidden_tokens", "nested_chat", stream_mode="messages-tuple")


@script
def rejoining(p):
    thread = p.thread()
    run = p.start(None, thread, "steps", p.job, stream_mode=["values", "updates"], stream_resumable=True)
    p.get(None, f"{run}/join")
    p.get("after the end", f"{run}/stream")
    p.see("replay", "GET", f"{run}/stream", headers={"Last-Event-ID": "-1"})
    p.see("from an id", "GET", f"{run}/stream", headers={"Last-Event-ID": p.event_ids[-3]})
    p.see("one mode", "GET", f"{run}/stream", headers={"Last-Event-ID": "-1"}, params={"stream_mode": "updates"})
    p.seen["one mode opens with metadata"] = "metadata" in p.seen["one mode"]["body"][0]
    p.seen["one mode"]["body"] = [event for event in p.seen["one mode"]["body"] if "metadata" not in event]


@script
def interrupt(p):
    thread = p.thread()
    p.run("pause", thread, "payment", p.job, "/stream", stream_mode=["values", "updates"])
    p.look("paused", thread)
    p.run("abandon", thread, "payment", p.job | {"amount": 5})
    p.run("resume", thread, "payment", None, "/stream", command={"resume": False}, stream_mode="updates")
    p.look("resumed", thread)
    p.run("resume nothing", thread, "payment", command={"resume": True})


@script
def parallel_interrupts(p):
    thread = p.thread()
    p.run(None, thread, "parallel", p.job)
    left, right = (task["interrupts"][0]["id"] for task in p.get("state", f"{thread}/state")["tasks"])
    p.run("unknown id", thread, "parallel", None, "/stream", command={"resume": {"0" * 32: 1}}, stream_mode="custom")
    p.run("one", thread, "parallel", command={"resume": {left: 1}})
    p.run("other", thread, "parallel", command={"resume": {right: 2}})
    p.run(None, thread, "parallel", p.job)
    p.run("bare value", thread, "parallel", command={"resume": 1})


@script
def subgraph_interrupt(p):
    thread = p.thread()
    p.run("pause", thread, "nested", p.job, "/stream", stream_mode="updates", stream_subgraphs=True)
    (task,) = p.look("paused", thread)["tasks"]
    p.get("deep state", f"{thread}/state", subgraphs=True)
    p.post("child state", f"{thread}/state/checkpoint", checkpoint=task["checkpoint"])
    p.post("child history", f"{thread}/history", checkpoint=task["checkpoint"], limit=10)
    p.run("resume", thread, "nested", command={"resume": "yes"})


@script
def breakpoints(p):
    thread = p.thread()
    p.run("before", thread, "steps", p.job, "/stream", interrupt_before=["second"], stream_mode=["values", "updates"])
    p.look("paused", thread)
    p.run("after", thread, "steps", interrupt_after=["second"])
    p.run("go on", thread, "steps")
    p.run("goto", thread, "steps", command={"goto": "third", "update": {"log": ["steered"]}})


@script
def failure(p):
    thread = p.thread()
    p.run("stream", thread, "odd", {"how": "raise"}, "/stream")
    p.look("failed", thread)
    p.run("wait", thread, "odd", {"how": "raise"})
    p.run("recover", thread, "odd", {"how": "fine"})
    p.look("recovered", thread)


def cancel_script(action):
    def play(p):
        thread = p.thread()
        run = p.held_run(thread)
        p.get("busy", thread)
        p.see("cancel", "POST", f"{run}/cancel", params={"wait": 1, "action": action})
        p.look("cancelled", thread)
        p.release()

    SCRIPTS[f"cancel_{action}"] = play


def multitask_script(strategy):
    def play(p):
        thread = p.thread()
        p.held_run(thread)
        second = p.run("second", thread, "steps", {"tag": f"{p.tag}-2"}, "", multitask_strategy=strategy)
        if strategy in ("enqueue", "reject"):
            p.release()
        if strategy != "reject":
            p.get("join", f"{thread}/runs/{second['run_id']}/join")
        p.look("after", thread)
        p.release()

    SCRIPTS[f"multitask_{strategy}"] = play


for action in ("interrupt", "rollback"):
    cancel_script(action)
for strategy in ("enqueue", "reject", "interrupt", "rollback"):
    multitask_script(strategy)


@script
def busy_thread(p):
    thread = p.thread()
    run = p.held_run(thread)
    p.post("edit", f"{thread}/state", values={"log": ["x"]})
    copy = p.http.post(f"{thread}/copy")
    p.seen["copy"] = {"http status": copy.status_code}
    later = p.run(None, thread, "steps", p.job, "", after_seconds=600)
    p.post("cancel many", "/runs/cancel", thread_id=later["thread_id"], run_ids=[later["run_id"]])
    p.release()
    p.get(None, f"{run}/join")
    p.look("after", thread)


@script
def history(p):
    thread = p.thread()
    p.run(None, thread, "steps", p.job, metadata={"why": "test"})
    states = p.post("all", f"{thread}/history", limit=10)
    middle = states[2]["checkpoint"]
    p.post("default limit", f"{thread}/history")
    p.get("get", f"{thread}/history", limit=1)
    p.post("filter", f"{thread}/history", limit=10, metadata={"step": 1})
    p.post("before config", f"{thread}/history", limit=1, before={"configurable": middle})
    p.post("before id", f"{thread}/history", limit=1, before=middle["checkpoint_id"])
    p.get("at id", f"{thread}/state/{middle['checkpoint_id']}")
    p.post("at checkpoint", f"{thread}/state/checkpoint", checkpoint=middle)
    p.get("unknown checkpoint", f"{thread}/state/{NOBODY}")


@script
def edits_and_forks(p):
    thread = p.thread()
    p.run(None, thread, "steps", p.job)
    middle = p.post(None, f"{thread}/history", limit=10)[2]["checkpoint"]
    p.post("edit", f"{thread}/state", values={"log": ["edited"]}, as_node="second")
    p.look("edited", thread)
    p.post("unknown node", f"{thread}/state", values={"log": []}, as_node="nowhere")
    p.run("go on", thread, "steps")
    p.run("replay", thread, "steps", checkpoint=middle)
    fork = p.post("fork", f"{thread}/state", values={"log": ["forked"]}, checkpoint=middle)["checkpoint"]
    p.run("run fork", thread, "steps", checkpoint_id=fork["checkpoint_id"])
    p.post("history", f"{thread}/history", limit=20)


@script
def copies(p):
    thread = p.thread(metadata={"a": 1})
    p.run(None, thread, "payment", p.job)
    copy = "/threads/" + p.post("copy", f"{thread}/copy")["thread_id"]
    p.get("state", f"{copy}/state")
    p.run("resume", copy, "payment", command={"resume": True})
    p.look("original", thread)


@script
def supersteps(p):
    steps = [{"updates": [{"values": p.job, "as_node": "__start__"}]}]
    steps.append({"updates": [{"values": {"log": ["given"]}, "as_node": "first"}]})
    thread = "/threads/" + p.post("create", "/threads", metadata={"graph_id": "steps"}, supersteps=steps)["thread_id"]
    p.look("filled", thread)
    p.run("go on", thread, "steps")


@script
def assistants(p):
    mine = {"script": p.tag}
    (default,) = p.post("default", "/assistants/search", graph_id="nested_steps")
    for part in ("graph", "graph?xray=true", "schemas", "subgraphs", "subgraphs/child"):
        p.see(part.replace("/", " "), "GET", f"/assistants/{default['assistant_id']}/{part}")
    made = p.post("create", "/assistants", graph_id="whoami", name="b", context={"model": "big"}, metadata=mine)
    path = f"/assistants/{made['assistant_id']}"
    p.post("create again", "/assistants", graph_id="chat", assistant_id=made["assistant_id"])
    p.post("create if new", "/assistants", graph_id="chat", assistant_id=made["assistant_id"], if_exists="do_nothing")
    p.post("unnamed", "/assistants", graph_id="chat", config={"configurable": {"a": 1}}, metadata=mine)
    p.post("unknown graph", "/assistants", graph_id="nothing")
    p.see("patch", "PATCH", path, {"description": "d", "context": {"model": "huge"}, "metadata": {"a": 1}})
    p.get("context schema", f"{path}/schemas")
    p.post("versions", f"{path}/versions")
    p.post("latest", f"{path}/latest", version=1)
    p.post("unknown version", f"{path}/latest", version=9)
    p.post("default order", "/assistants/search", metadata=mine, select=["name"])
    p.post("page", "/assistants/search", metadata=mine, select=["name"], sort_by="graph_id", sort_order="asc", limit=1)
    p.post("by name", "/assistants/search", metadata=mine, name="TITLE", select=["name"])
    p.post("bad select", "/assistants/search", select=["x"])
    p.post("count", "/assistants/count", metadata=mine)
    p.see("delete", "DELETE", path)
    p.get("missing", path)


@script
def store(p):
    for labels, key, number in (("a", "one", 1), ("ab", "two", 2), ("cb", "three", 3)):
        p.see(f"put {key}", "PUT", "/store/items", {"namespace": [p.tag, *labels], "key": key, "value": {"n": number}})
    p.see("dot", "PUT", "/store/items", {"namespace": ["a.b"], "key": "k", "value": {}})
    p.get("get", "/store/items", namespace=f"{p.tag}.a", key="one")
    p.get("missing", "/store/items", namespace=f"{p.tag}.a", key="none")
    p.post("search", "/store/items/search", namespace_prefix=[p.tag, "c"])
    p.post("filter", "/store/items/search", namespace_prefix=[p.tag, "a"], filter={"n": {"$gt": 1}})
    everything = p.post(None, "/store/items/search", namespace_prefix=[p.tag])["items"]
    p.seen["order"] = " ".join(item["key"] for item in everything)
    p.post("namespaces", "/store/namespaces", prefix=[p.tag], max_depth=2)
    p.post("suffix", "/store/namespaces", prefix=[p.tag], suffix=["b"], offset=1)
    for step in ("delete", "delete again"):
        p.see(step, "DELETE", "/store/items", {"namespace": [p.tag, "a"], "key": "one"})


@script
def store_filters(p):
    values = [{"n": n, "in": {"n": n, "odd": n % 2 == 1}, "list": [n]} for n in (2, 9, 10, 100)]
    for value in values:
        p.see(None, "PUT", "/store/items", {"namespace": [p.tag], "key": str(value["n"]), "value": value})
    filters = [{"n": {operator: 10}} for operator in ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")]
    filters += [{"n": {"$gt": 2, "$lt": 10.5}}, {"n": {"$gte": "10"}}, {"n": "10"}, {"n": 10.0}, {"list": [9]}]
    filters += [{"in": {"odd": True}}, {"in": {"n": {"$gt": 9}}}, {"in.n": 9}, {"no": None}, {"no": {"$ne": 1}}]
    for wanted in filters:
        items = p.post(None, "/store/items/search", namespace_prefix=[p.tag], filter=wanted)["items"]
        p.seen[str(wanted)] = sorted(item["key"] for item in items)


@script
def store_index(p):
    def put(key, text):
        p.see(None, "PUT", "/store/items", {"namespace": [p.tag], "key": key, "value": {"text": text}})

    def search(step):
        items = p.post(None, "/store/items/search", namespace_prefix=[p.tag], query="cat")["items"]
        p.seen[step] = [[item["key"], round(item["score"], 3)] for item in items]

    put("one", "cat")
    put("two", "cat and dog")
    search("first")
    put("one", "dog")
    search("replaced")
    p.see(None, "DELETE", "/store/items", {"namespace": [p.tag], "key": "two"})
    search("deleted")


@script
def crons(p):
    cron = {"assistant_id": "chat", "schedule": "0 3 29 2 *", "input": said("hi"), "metadata": {"a": 1}}
    thread = p.thread()
    path = "/runs/crons/" + p.post("create", "/runs/crons", **cron)["cron_id"]
    p.post("on a thread", f"{thread}/runs/crons", **cron, timezone="Europe/Oslo", end_time="2200-01-01T00:00:00Z")
    p.post("bad schedule", "/runs/crons", **cron | {"schedule": "often"})
    p.see("patch", "PATCH", path, {"schedule": "0 4 29 2 *", "enabled": False, "metadata": {"b": 2}})
    p.get("get", path)
    p.post("default order", "/runs/crons/search", select=["schedule"])
    p.post("page", "/runs/crons/search", select=["schedule"], sort_by="created_at", sort_order="asc", limit=1)
    p.post("enabled", "/runs/crons/search", enabled=True, select=["schedule"])
    p.post("bad select", "/runs/crons/search", select=["x"])
    p.post("count", "/runs/crons/count", thread_id=thread.removeprefix("/threads/"))
    p.see("delete", "DELETE", path)
    p.see("delete again", "DELETE", path)
    p.seen["six fields"] = {
        "http status": p.http.post("/runs/crons", json=cron | {"schedule": "0 3 29 2 * 0"}).status_code
    }
