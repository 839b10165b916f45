"""What users do to the project in tests/auth/project, whose handlers answer as each user's `rules` say."""

import json
import uuid

from tests.auth.support import ANYTHING, bearer
from threadgate.assistants.defaults import default_assistant_id

# Lines of `differences`, under their reasons. docs/project-auth.md has the same ones.
DELIBERATE = {
    "Ownership": [r"^/ownership/"],
    "A user who is not authenticated": [r"^/identity/not authenticated: 200 -> 401"],
    "More in `value`": [r"/value/\w+: absent -> ", r'/value/context: "NoneType" -> "dict"'],
    "`cron_id`": [r"^/answers/\w+ cron/value/cron_id: "],
    "Order": [r"^/answers/run an assistant/(asks|value)/"],
}
RUN = {"assistant_id": "use", "input": {"fail": False}}
LABELS = ("owner", "team", "tags", "n")


class Actor:
    def __init__(self, http, name=None, rules=None, **fields):
        self.http, self.name = http, name or f"user-{uuid.uuid4()}"
        self.headers = bearer({"identity": self.name, "rules": json.dumps(rules or {}), **fields})

    def but(self, rules):
        return Actor(self.http, self.name, rules, permissions=["write"])

    def send(self, method, path, body=None, headers=None):
        return self.http.request(method, path, json=body, headers=self.headers | (headers or {}))

    def status(self, method, path, body=None):
        return self.send(method, path, body).status_code

    def json(self, method, path, body=None, **options):
        return self.send(method, path, body, **options).raise_for_status().json()


def labels(found):
    if isinstance(found, list):
        return [labels(one) for one in found]
    return {key: value for key, value in found["metadata"].items() if key in LABELS}


def identity(http):
    def status(user):
        return http.post("/threads/search", json={}, headers=bearer(user)).status_code

    ann = Actor(http, email="ann@example.com", api_key="key", org={"name": "acme"}, display_name="Ann")
    headers = {"X-Org": "acme", "X-Org-Secret": "excluded", "X-Other": "not included"}
    stranger = http.post("/threads", json={}, headers={"Authorization": "Bearer nonsense"})
    return {
        "stranger": [stranger.status_code, stranger.json()["detail"]],
        "with scopes": status({"identity": "ann", "scopes": ["write"]}),
        "not authenticated": status({"identity": "ann", "is_authenticated": False}),
        "failing": status({"identity": "ann", "crash": True}),
        "graph": ann.json("POST", "/runs/wait", RUN | {"config": {"configurable": {"x-org": "no"}}}, headers=headers),
    }


def resources(ann):
    """A request for each operation, on things that Ann has made."""
    thread = "/threads/" + ann.json("POST", "/threads", {})["thread_id"]
    run = f"{thread}/runs/" + ann.json("POST", f"{thread}/runs", RUN)["run_id"]
    ann.json("GET", f"{run}/join")
    assistant_id = ann.json("POST", "/assistants", {"graph_id": "use"})["assistant_id"]
    assistant, schedule = f"/assistants/{assistant_id}", RUN | {"schedule": "0 0 1 1 *"}
    cron = "/runs/crons/" + ann.json("POST", "/runs/crons", schedule)["cron_id"]
    item = {"namespace": ["notes"], "key": "k"}
    return {
        "create thread": ("POST", "/threads", {}),
        "get thread": ("GET", thread),
        "state": ("GET", f"{thread}/state"),
        "history": ("POST", f"{thread}/history", {}),
        "patch thread": ("PATCH", thread, {"metadata": {"n": 1}}),
        "edit state": ("POST", f"{thread}/state", {"values": {"fail": False}}),
        "search threads": ("POST", "/threads/search", {}),
        "count threads": ("POST", "/threads/count", {}),
        "run": ("POST", f"{thread}/runs/wait", RUN),
        "run an assistant": ("POST", "/runs/wait", RUN | {"assistant_id": assistant_id}),
        "get run": ("GET", run),
        "list runs": ("GET", f"{thread}/runs"),
        "create assistant": ("POST", "/assistants", {"graph_id": "use"}),
        "get assistant": ("GET", assistant),
        "patch assistant": ("PATCH", assistant, {"name": "new"}),
        "versions": ("POST", f"{assistant}/versions", {}),
        "search assistants": ("POST", "/assistants/search", {}),
        "create cron": ("POST", "/runs/crons", schedule),
        "patch cron": ("PATCH", cron, {"enabled": False}),
        "search crons": ("POST", "/runs/crons/search", {}),
        "put item": ("PUT", "/store/items", item | {"value": {}}),
        "get item": ("GET", "/store/items?namespace=notes&key=k"),
        "search items": ("POST", "/store/items/search", {"namespace_prefix": ["notes"]}),
        "namespaces": ("POST", "/store/namespaces", {}),
        "delete item": ("DELETE", "/store/items", item),
        "delete cron": ("DELETE", cron),
        "delete assistant": ("DELETE", assistant),
        "delete run": ("DELETE", run),
        "delete thread": ("DELETE", thread),
    }


def answers(http):
    """Which handler each operation asks first and with what, and what each kind of answer leads to."""
    ann, seen = Actor(http), {}
    requests = resources(ann)
    for name, request in requests.items():
        resource, action, permissions, types = json.loads(ann.but({"*": "echo"}).send(*request).json()["detail"])
        seen[name] = {"asks": [resource, action, permissions], "value": types}
        seen[name] |= {str(said): ann.but({"*": said}).status(*request) for said in (False, "assert", "pay")}
    for name, request in requests.items():
        seen[name]["filtered out"] = ann.but({"*": {"owner": "another"}}).status(*request)
    for name, request in requests.items():
        seen[name]["allowed"] = ann.status(*request)
    return seen


def labelling(http):
    ann, forged = Actor(http), {"metadata": {"owner": "another", "n": 1}}
    thread, new_id = ann.json("POST", "/threads", forged), str(uuid.uuid4())
    path = f"/threads/{thread['thread_id']}"
    ann.json("POST", f"/threads/{new_id}/runs/wait", RUN | {"if_not_exists": "create"})
    ann.send("PUT", "/store/items", {"namespace": ["notes"], "key": "k", "value": {"a": 1}}).raise_for_status()
    return {
        "thread": labels(thread),
        "patched": labels(ann.json("PATCH", path, forged)),
        "copy": labels(ann.json("POST", f"{path}/copy")),
        "run": labels(ann.json("POST", f"{path}/runs", RUN | forged)),
        "thread of a run": labels(ann.json("GET", f"/threads/{new_id}")),
        "assistant": labels(ann.json("POST", "/assistants", {"graph_id": "use"} | forged)),
        "assistants": labels(ann.json("POST", "/assistants/search", {})),
        "default assistant": ann.status("GET", f"/assistants/{default_assistant_id('use')}"),
        "cron": labels(ann.json("POST", "/runs/crons", RUN | {"schedule": "0 0 1 1 *"} | forged)),
        "crons": ann.json("POST", "/runs/crons/count", {}),
        "item": ann.json("GET", "/store/items?namespace=notes&key=k")["namespace"],
        "items": [one["key"] for one in ann.json("POST", "/store/items/search", {"namespace_prefix": []})["items"]],
        "namespaces": ann.json("POST", "/store/namespaces", {}),
    }


def filtering(http):
    ann, seen = Actor(http), {}
    for number, metadata in enumerate([{"team": "a", "tags": ["x", "y"]}, {"team": "b", "tags": ["y"]}, {"tags": "y"}]):
        ann.json("POST", "/threads", {"metadata": metadata | {"n": number}})
    for wanted in (
        {"team": "a"},
        {"team": {"$eq": "b"}},
        {"team": None},
        {"tags": ["y"]},
        {"tags": {"$contains": "y"}},
        {"tags": {"$contains": ["y", "x"]}},
        {"$or": [{"team": "b"}, {"n": 2}]},
        {"$or": [{"team": "a"}, {"n": 1}], "tags": {"$contains": "x"}},
        {"$and": [{"tags": {"$contains": "y"}}, {"n": 1}]},
    ):
        user, body = ann.but({"*": wanted}), {"metadata": {"owner": ann.name}}
        numbers = sorted(one["metadata"]["n"] for one in user.json("POST", "/threads/search", body))
        seen[json.dumps(wanted)] = [numbers, user.json("POST", "/threads/count", body)]
    for team in "ab":
        ann.send("PUT", "/store/items", {"namespace": ["notes"], "key": team, "value": {"team": team}})
    found = ann.but({"*": {"team": "b"}}).json("POST", "/store/items/search", {"namespace_prefix": [ann.name]})
    return seen | {"items": [one["key"] for one in found["items"]]}


def ownership(http):
    thread = Actor(http).json("POST", "/threads", {})
    return {"another's": Actor(http, rules=ANYTHING).status("GET", f"/threads/{thread['thread_id']}")}


def play(http):
    return {script.__name__: script(http) for script in (identity, answers, labelling, filtering, ownership)}
