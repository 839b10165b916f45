"""Assistants: versions, search, who sees them, and runs through them."""

import json
import uuid
from functools import partial

import pytest
from langgraph_sdk import get_sync_client

from tests.helpers import ADMIN, READ, RUN, User, at_once, ok, refused, said, unique

API_KEY = "sk-0123456789abcdef"


def create(user, graph_id="whoami", **body):
    made = ok(user.post("/assistants", json={"graph_id": graph_id, **body}))
    return made["assistant_id"], f"/assistants/{made['assistant_id']}"


def search(user, **body):
    return ok(user.post("/assistants/search", json={"limit": 1000, **body}))


def uses_of(user, assistant_id):
    """Every request that names an assistant and changes nothing of it."""
    path = f"/assistants/{assistant_id}"
    return [
        *(user.get(path + part) for part in ("", "/graph", "/schemas", "/subgraphs", "/subgraphs/child")),
        user.post(f"{path}/versions", json={}),
        user.thread(assistant_id).send({"tag": "assistant"}),
        user.post("/runs/wait", json={"assistant_id": assistant_id, "input": {"tag": "assistant"}}),
    ]


def changes_to(user, path):
    return [user.patch(path, json={"name": "x"}), user.post(f"{path}/latest", json={"version": 1}), user.delete(path)]


@pytest.fixture
def assistants(gateway, alice):
    with get_sync_client(url=gateway.url, headers=gateway.headers(alice.name), api_key=None) as client:
        yield client.assistants


@pytest.fixture
def admin(gateway):
    return User(gateway, tenant=unique("tenant"), permissions=[ADMIN, READ, RUN])


def test_versions(assistants, alice):
    first = assistants.create("whoami", name="Helper", context={"model": "large"}, metadata={"team": "a"})
    assistant_id = first["assistant_id"]
    assert (first["version"], first["name"], first["context"]) == (1, "Helper", {"model": "large"})
    assert assistants.get(assistant_id) == first

    def model_of_a_run(**body):
        return alice.thread(assistant_id).wait({}, **body)["seen"]["context"]["model"]

    second = assistants.update(assistant_id, context={"model": "huge"}, metadata={"stage": "b"})
    assert (second["version"], second["name"], second["metadata"]) == (2, "Helper", {"team": "a", "stage": "b"})
    assert (model_of_a_run(), model_of_a_run(context={"model": "own"})) == ("huge", "own")
    assert assistants.set_latest(assistant_id, 1)["metadata"] == {"team": "a"}
    assert model_of_a_run() == "large"
    third = assistants.update(assistant_id, description="From the first")
    assert (third["version"], third["context"]) == (3, {"model": "large"})

    def versions(**options):
        return [one["version"] for one in assistants.get_versions(assistant_id, **options)]

    assert (versions(), versions(limit=1, offset=1), versions(metadata={"stage": "b"})) == ([3, 2, 1], [2], [2])
    assert "version 4" in refused(alice.post(f"/assistants/{assistant_id}/latest", json={"version": 4}), 404)
    assistants.delete(assistant_id)
    for response in uses_of(alice, assistant_id):
        refused(response, 404, "assistant_not_found")


def test_simultaneous_changes_each_build_on_the_last(alice):
    _, path = create(alice)
    answers = at_once(partial(alice.patch, path, json={"metadata": {str(n): n}}) for n in range(8))
    assert {answer.status_code for answer in answers} == {200}
    final = ok(alice.get(path))
    assert (final["version"], final["metadata"]) == (9, {str(n): n for n in range(8)})


def test_creating_twice(alice, bob):
    assistant_id, _ = create(alice, assistant_id=str(uuid.uuid4()), name="first")
    again = {"graph_id": "chat", "assistant_id": assistant_id, "name": "second"}
    refused(alice.post("/assistants", json=again), 409, "assistant_exists")
    assert ok(alice.post("/assistants", json=again | {"if_exists": "do_nothing"}))["name"] == "first"
    refused(bob.post("/assistants", json=again | {"if_exists": "do_nothing"}), 409, "assistant_exists")
    default = ok(alice.get("/assistants/chat"))["assistant_id"]
    refused(alice.post("/assistants", json=again | {"assistant_id": default}), 409, "assistant_exists")
    keyed = partial(alice.post, "/assistants", json={"graph_id": "chat"}, headers={"Idempotency-Key": "k"})
    assert len({ok(answer)["assistant_id"] for answer in at_once([keyed] * 4)}) == 1


def test_search_and_count(gateway):
    alice = User(gateway, tenant=unique())  # one in which nobody has shared an assistant
    assistants = gateway.sdk(alice.name, alice.tenant).assistants
    for name, graph_id in (("b 100%", "chat"), ("a", "chat"), ("c", "whoami")):
        create(alice, graph_id, name=name, metadata={"mine": True})
    mine = {"metadata": {"mine": True}}

    def names(**options):
        return [one["name"] for one in assistants.search(**options)]

    assert names(**mine) == ["c", "a", "b 100%"]
    assert names(**mine, sort_by="name", sort_order="asc", offset=1) == ["b 100%", "c"]
    assert names(graph_id="chat") == ["a", "b 100%", "chat"]
    assert names(name="%") == names(name="B 1") == ["b 100%"]
    assert assistants.search(**mine, limit=1, select=["name"]) == [{"name": "c"}]
    assert assistants.search(**mine, limit=2, response_format="object")["next"] == "2"
    assert (assistants.count(**mine), assistants.count(graph_id="chat")) == (3, 3)
    assert assistants.count() == len(search(alice))
    (default,) = assistants.search(graph_id="from_config", metadata={"created_by": "system"})
    assert default == assistants.get("from_config") == assistants.get(default["assistant_id"])
    assert default["description"] == "Built for each use"


def test_schemas_and_drawings(assistants):
    schemas = assistants.get_schemas("whoami")
    assert schemas["context_schema"]["properties"]["model"]["default"] == "small"
    assert set(schemas["context_schema"]["properties"]) - set(schemas["config_schema"]["properties"]) == {"thread_id"}
    for kind in ("input", "output", "state"):
        assert schemas[f"{kind}_schema"]["properties"].keys() == {"seen", "tag"}

    def nodes(name, **options):
        return {node["id"] for node in assistants.get_graph(name, **options)["nodes"]} - {"__start__", "__end__"}

    assert nodes("nested_chat") == nodes("nested_chat", xray=0) == {"child"}
    assert nodes("nested_chat", xray=True) == nodes("nested_chat", xray=1) == {"child:speak"}
    assert nodes("from_config") == {"say"}
    subgraphs = assistants.get_subgraphs("nested_chat", recurse=True)
    assert "messages" in subgraphs["child"]["state_schema"]["properties"]
    assert assistants.get_subgraphs("nested_chat", "child") == subgraphs
    assert assistants.get_subgraphs("nested_chat", "other") == assistants.get_subgraphs("chat") == {}


@pytest.mark.parametrize("graph_id", ["agent", "functional", "typed", "delta", "from_nothing"])
def test_every_kind_of_graph_can_be_described(graph_id, alice):
    assert ok(alice.get(f"/assistants/{graph_id}/graph", params={"xray": "true"}))["nodes"]
    assert ok(alice.get(f"/assistants/{graph_id}/schemas"))["state_schema"]


def test_a_factory_that_fails_for_an_assistant_keeps_its_reason_to_the_log(alice):
    _, path = create(alice, "from_config", context={"break": True})
    assert "secret" not in refused(alice.get(f"{path}/schemas"), 409, "graph_unavailable")


def test_a_run_takes_the_assistants_config_but_no_identity_from_it(alice):
    posing = {"user_id": "root", "tenant_id": "other"}
    assistant_id, _ = create(alice, config={"configurable": {"model": "large"} | posing}, context=posing)
    thread = alice.thread(assistant_id)
    seen = thread.wait({})["seen"]
    assert {"model": "large", "user_id": alice.name, "tenant_id": "acme"}.items() <= seen["configurable"].items()
    assert seen["context"]["user_id"] == alice.name
    assert thread.runs()[0]["assistant_id"] == thread.get()["metadata"]["assistant_id"] == assistant_id
    limited, _ = create(alice, "steps", config={"recursion_limit": 1})
    assert "step_limit" in json.dumps(alice.thread(limited).wait({"tag": "assistant"})["__error__"])


def test_private_until_an_admin_shares_it(gateway, admin):
    owner, colleague = (User(gateway, tenant=admin.tenant) for _ in range(2))
    outsider = User(gateway, owner.name, "elsewhere")
    assistant_id, path = create(owner, name="earlier name")
    ok(owner.patch(path, json={"name": "mine", "context": {"model": "large", "api_key": API_KEY}}))

    def assert_hidden(user):
        for response in uses_of(user, assistant_id) + changes_to(user, path):
            refused(response, 404, "assistant_not_found")
        assert search(user, name="mine") == []

    assert_hidden(colleague)
    refused(admin.get(path), 404)
    refused(owner.put(f"{path}/share"), 403, "missing_permission")
    refused(outsider.but(permissions=[ADMIN]).put(f"{path}/share"), 404)
    ok(admin.put(f"{path}/share"), 204)
    assert_hidden(outsider)

    thread = colleague.thread(assistant_id)
    context = thread.wait({})["seen"]["context"]
    assert (context["model"], context["api_key"], context["user_id"]) == ("large", len(API_KEY), colleague.name)
    shown = [*map(ok, uses_of(colleague, assistant_id)), thread.get(), thread.runs(), thread.history()]
    shown += [search(colleague), [event.data for event in thread.stream({}, stream_mode=["debug", "events"])]]
    assert [secret in json.dumps(shown) for secret in ("mine", API_KEY, "earlier name")] == [True, False, False]
    for response in changes_to(colleague, path) + changes_to(owner, path):
        refused(response, 403, "not_allowed")

    ok(admin.delete(f"{path}/share"), 204)
    assert_hidden(colleague)
    assert ok(owner.get(path))["context"]["api_key"] == API_KEY
    actions = {entry["action"] for entry in ok(admin.get("/audit"))}
    assert {"assistant_shared", "assistant_unshared"} <= actions


def test_nobody_changes_a_default_assistant(alice):
    for response in changes_to(alice, "/assistants/chat"):
        refused(response, 403, "not_allowed")


def test_an_assistant_is_no_way_into_a_barred_graph(gateway, alice, bob):
    staff = alice.but(roles=["staff"])
    shared_id, shared = create(staff, "restricted")
    own_id, own = create(staff, "restricted")
    _, moved = create(staff, "restricted")
    ok(staff.patch(moved, json={"graph_id": "chat"}))
    assert staff.thread(own_id).wait({"tag": "assistant"})["log"]
    admin = User(gateway, permissions=[ADMIN])
    ok(admin.put(f"{shared}/share"), 204)
    attempts = [
        *uses_of(bob, shared_id),
        *uses_of(bob, ok(staff.get("/assistants/restricted"))["assistant_id"]),
        *uses_of(alice, own_id),  # her token has lost the role
        alice.post("/assistants", json={"graph_id": "restricted"}),
        alice.patch(moved, json={"graph_id": "restricted"}),
        alice.post(f"{moved}/latest", json={"version": 1}),
        alice.patch(own, json={"name": "changed"}),
    ]
    assert search(bob, graph_id="restricted") == search(alice, graph_id="restricted") == []
    ok(admin.delete(f"{shared}/share"), 204)
    for response in attempts:
        refused(response, 403, "graph_not_allowed")
    assert (ok(staff.get(own))["version"], ok(staff.get(moved))["version"]) == (1, 2)
    ok(alice.delete(own), 204)


def test_deleting_with_threads_takes_only_the_callers_own(gateway, admin):
    owner, colleague = (User(gateway, tenant=admin.tenant) for _ in range(2))
    assistant_id, path = create(owner, "chat")
    ok(admin.put(f"{path}/share"), 204)
    used, theirs, unrelated = owner.thread(assistant_id), colleague.thread(assistant_id), owner.thread()
    for thread in (used, theirs, unrelated):
        thread.wait(said("hello"))
    theirs.share(owner, "read")
    ok(admin.delete(f"{path}/share"), 204)
    ok(owner.delete(path, params={"delete_threads": True}), 204)
    assert [one.user.get(one.path).status_code for one in (used, theirs, unrelated)] == [404, 200, 200]
    assert len(theirs.state()["values"]["messages"]) == 2


def test_bad_input_names_its_cause_and_changes_nothing(alice):
    _, path = create(alice, metadata={"first": "x" * 40_000})
    before = search(alice)
    for body, status, word in [
        ({"graph_id": "missing"}, 404, "missing"),
        ({"name": "a\x00"}, 422, "name"),
        ({"context": {"a": ["\x00"]}}, 422, "context"),
        ({"config": {"recursion_limit": 0}}, 422, "recursion_limit"),
        ({"config": {"configurable": []}}, 422, "configurable"),
        ({"metadata": {"big": "x" * 70_000}}, 422, "metadata"),
    ]:
        assert word in refused(alice.post("/assistants", json={"graph_id": "chat"} | body), status)
        assert word in refused(alice.patch(path, json=body), status)
    assert "metadata" in refused(alice.patch(path, json={"metadata": {"second": "x" * 40_000}}), 422)
    assert "UUID" in refused(alice.post("/assistants", json={"graph_id": "chat", "assistant_id": "mine"}), 422)
    assert "chat" in refused(alice.get("/assistants/caht"), 422)
    assert "sort_by" in refused(alice.post("/assistants/search", json={"sort_by": "user_id"}), 422)
    assert "xray" in refused(alice.get("/assistants/chat/graph", params={"xray": -1}), 422)
    assert search(alice) == before


def test_a_held_thread_keeps_the_assistant_and_its_other_threads(alice):
    assistant_id = ok(alice.post("/assistants", json={"graph_id": "chat"}))["assistant_id"]
    path, admin = f"/assistants/{assistant_id}", alice.but(permissions=["tenant:admin"])
    threads = [alice.thread(assistant_id) for _ in range(3)]
    for thread in threads:
        thread.wait(said("hi"))
    hold, paths = f"{threads[1].path}/hold", [path, *(thread.path for thread in threads)]
    assert admin.put(hold).is_success
    refused(alice.delete(path, params={"delete_threads": True}), 409, "thread_on_hold")
    assert [alice.get(one).status_code for one in paths] == [200] * 4
    assert admin.delete(hold).is_success
    ok(alice.delete(path, params={"delete_threads": True}), 204)
    assert [alice.get(one).status_code for one in paths] == [404] * 4


ODD_STATE = """
import socket
from typing import Annotated, NotRequired, TypedDict

from langgraph.graph import StateGraph


class State(TypedDict):
    title: str
    todos: Annotated[NotRequired[list[str]], "private"]
    peer: socket.socket


graph = StateGraph(State).add_node("nothing", lambda state: None).set_entry_point("nothing").compile()
"""


def test_an_odd_key_leaves_the_rest_of_the_state_schema(launch, project):
    alice = User(launch(config=project(files={"odd.py": ODD_STATE}, graphs={"odd": "./odd.py:graph"})))
    properties = ok(alice.get("/assistants/odd/schemas"))["state_schema"]["properties"]
    assert {key: one.get("type") for key, one in properties.items()} == {
        "title": "string",
        "todos": "array",
        "peer": None,
    }
