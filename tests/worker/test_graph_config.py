"""What factories and nodes are told, and which request a factory's graph is read with."""

from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.langchain import LangChainTracer
from langgraph.graph import START, MessagesState, StateGraph

from tests.helpers import ADMIN, APPROVE, READ, RUN, User, ok, refused, said, tables_holding, unique
from threadgate.logs import Ids
from threadgate.observability.trace_metadata import rename_session_in_traces

CAREFUL = {"careful": True, "key": "alices-key"}


def assistant(user, graph, **body):
    return ok(user.post("/assistants", json={"graph_id": graph, **body}))["assistant_id"]


def test_a_factory_gets_the_whole_config_and_is_told_why_it_is_called(alice, effects):
    thread = alice.thread("shaped", metadata={"of_thread": 1})
    told = {"for_execution": True, "ambient": True, "metadata": {"of_thread": 1, "of_run": 2}}
    told["ids"] = ["graph_id", "assistant_id", "thread_id", "run_id"]
    config = {"tags": ["t"], "recursion_limit": 7, "configurable": {"__is_for_execution__": False}}
    assert thread.wait({}, metadata={"of_run": 2}, config=config)["seen"] == told | {
        "tags": ["t"],
        "recursion_limit": 7,
    }
    assert thread.wait({}, metadata={"of_run": 2})["seen"] == told | {"tags": [], "recursion_limit": 1000}
    thread.state()
    assert [built.split(",")[0] for built in effects.of(thread.id)] == ["True", "True", "False"]


def test_a_pause_is_read_with_its_request_by_anyone_and_shows_nothing_of_it(gateway, alice, effects):
    reviewer, thread = User(gateway, roles=["finance"]), alice.thread("shaped_for_review")
    thread.wait({}, context=CAREFUL)
    for reader in (thread, thread.by(reviewer)):
        state, history = reader.state(), reader.history()
        assert state["next"] == history[0]["next"] == ["check"]
        assert [one["value"] for one in state["interrupts"]] == ["sure?"]
        assert "alices-key" not in str([state, history])
    run_id = ok(reviewer.decide(thread.pending()[0]))["run_id"]
    assert thread.by(reviewer).join(run_id) == {"checked": True}
    assert {built.partition(",")[2] for built in effects.of(thread.id)} == {f"{alice.name},alices-key"}


def test_an_edit_by_another_keeps_the_pause_and_its_edges_get_none_of_the_requesters_config(alice, bob, effects):
    thread = alice.thread("shaped")
    thread.share(bob, READ, RUN, APPROVE)
    thread.wait({}, context=CAREFUL)
    ok(thread.by(bob).edit({"checked": False}, as_node="check"))
    assert thread.get()["values"] == {"checked": False}
    assert effects.of(f"{thread.id}-edge") == ["None"]


def test_an_idle_thread_is_read_and_edited_with_its_assistant(alice, bob, effects):
    thread = alice.thread(assistant(alice, "shaped", context=CAREFUL))
    thread.share(bob, READ, RUN)
    thread.wait({})
    ok(thread.resume(True))
    assert thread.state()["values"] == thread.by(bob).state()["values"] == {"checked": True}
    ok(thread.edit({"note": 1}))
    assert thread.by(bob).state()["values"] == {"checked": True, "note": 1}
    assert {built.partition(",")[2] for built in effects.of(thread.id)} == {f"{alice.name},alices-key"}

    copy = ok(bob.post(f"{thread.path}/copy"))["thread_id"]
    ok(bob.get(f"/threads/{copy}/state"))
    assert set(effects.of(copy)) == {f"False,{bob.name},None"}


def test_metadata_comes_from_the_assistant_the_thread_the_config_and_the_run(alice):
    graph = assistant(alice, "labelled", metadata=dict.fromkeys("abcd", "assistant"))
    thread = alice.thread(graph, metadata=dict.fromkeys("bcd", "thread"))
    body = {"config": {"metadata": dict.fromkeys("cd", "config")}, "metadata": {"d": "run"}}
    seen = {"a": "assistant", "b": "thread", "c": "config", "d": "run"}
    assert thread.wait({}, **body)["seen"] == seen
    assert thread.join(thread.start({}, after_seconds=0.01, **body))["seen"] == seen
    events = [event.data for event in thread.stream({}, stream_mode="events", **body) if event.name == "events"]
    assert {key for event in events for key in "abcd" if key in event["metadata"]} == {"d"}


def test_a_shared_assistants_metadata_and_values_are_borrowed_for_a_pause(gateway, alice, bob, tag):
    graphs = assistant(alice, "labelled", metadata={"a": tag}), assistant(alice, "shaped", context=CAREFUL)
    for graph in graphs:
        ok(User(gateway, permissions=[ADMIN]).put(f"/assistants/{graph}/share"), 204)
    labelled, shaped = (bob.thread(graph) for graph in graphs)
    labelled.wait({"note": "ask"})
    assert tables_holding(gateway.database_url, tag) == {"assistant_versions"}
    assert ok(labelled.resume(True))["seen"]["a"] == tag
    shaped.wait({})
    assert shaped.state()["next"] == ["check"]


def test_a_change_of_thread_metadata_does_not_reach_work_that_waits_for_approval(gateway, alice):
    thread = alice.thread("labelled_transfer", metadata={"a": "shown"})
    thread.wait({"note": "ask"})
    ok(alice.patch(thread.path, json={"metadata": {"a": "changed", "b": "added"}}))
    run_id = ok(User(gateway, roles=["finance"]).decide(thread.pending()[0]))["run_id"]
    assert thread.join(run_id)["seen"] == {"a": "shown", "b": None, "c": None, "d": None}
    assert thread.wait({"note": None})["seen"]["a"] == "changed"


def test_a_factory_gets_a_readers_headers_and_its_failure_is_a_refusal(launch, project, alice):
    factory = """
from chats import chat

def make(config):
    print(len(config["configurable"]["x-org"]))
    return chat
"""
    http = {"configurable_headers": {"includes": ["x-org"]}}
    config = project("plain_context", files={"per_org.py": factory}, graphs={"per_org": "./per_org.py:make"}, http=http)
    user, headers = alice.but(launch(config=config)), {"X-Org": "north"}
    assert user.thread("plain_context").wait({}, headers=headers)["seen"] is None
    assert user.thread("plain_context").wait({}, headers=headers, context={"x-org": "own"})["seen"] == {"x-org": "own"}
    thread = user.thread("per_org")
    values = thread.wait(said("hi"), headers=headers)
    assert ok(user.get(f"{thread.path}/state", headers=headers))["values"] == values
    for response in (user.get(f"{thread.path}/state"), user.get(f"{thread.path}/history"), thread.edit(said("x"))):
        assert "KeyError" in refused(response, 409, "graph_unavailable")
    assert "x-org" in user.gateway.logs(event="graph_factory_failed")[0]["exception"]


def test_a_context_that_forbids_extra_keys_gets_only_its_own(alice):
    thread = alice.thread("strict_context")
    given = {"model": "large", "limit": 5, "other": "x"}
    assert thread.wait({}, config={"configurable": given})["seen"] == ["large", 5, "x"]
    detail = refused(thread.send({}, config={"configurable": given | {"limit": "many"}}), 422)
    assert "limit" in detail and "other" not in detail


def test_a_context_that_is_a_dict_has_only_the_ids_that_are_asked_for(alice):
    plain, typed = alice.thread("plain_context"), alice.thread("typed_context")
    assert plain.wait({})["seen"] is None
    assert plain.wait({}, context={"model": "large"})["seen"] == {"model": "large"}
    assert plain.wait({}, context={"user_id": "bob"})["seen"] == {"user_id": alice.name}
    tenant_id = ok(alice.get("/caller"))["tenant_id"]
    assert typed.wait({}, context={"model": "large"})["seen"] == {"model": "large", "tenant_id": tenant_id}


async def test_a_trace_does_not_get_the_logins_id_as_that_of_the_conversation():
    class Client:
        def create_run(self, **run):
            traced.append(run["extra"]["metadata"])

        def update_run(self, *args, **run):
            pass

    traced, login = [], unique()
    rename_session_in_traces()
    Ids(session_id=login).bind()
    inner = RunnableLambda(lambda state: None)
    graph = StateGraph(MessagesState).add_node("node", lambda state: inner.invoke(state)).add_edge(START, "node")
    for session, names in ((login, {"login_session_id"}), ("the graph's own", {"session_id"})):
        traced.clear()
        config = {"configurable": {"session_id": session}, "callbacks": [LangChainTracer(client=Client())]}
        await graph.compile().ainvoke({"messages": []}, config)
        assert len(traced) == 3
        assert {key for metadata in traced for key, value in metadata.items() if value == session} == names


def test_a_factorys_annotations_may_name_what_only_a_type_checker_imports(launch, project):
    source = """
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from langgraph.graph import START, StateGraph

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig
    from langgraph_sdk.runtime import ServerRuntime

@dataclass
class Context:
    tone: str = "plain"

class State(TypedDict, total=False):
    tone: str

def make(options: RunnableConfig, given: ServerRuntime[Context]):
    node = lambda state: {"tone": given.execution_runtime.context.tone}
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile()
"""
    gateway = launch(config=project(graphs={"lazy": "./lazy.py:make"}, files={"lazy.py": source}))
    assert User(gateway).thread("lazy").wait({}, context={"tone": "warm"}) == {"tone": "warm"}


def test_a_factory_finds_its_users_memory_with_get_store(alice, bob):
    thread = alice.thread("factory_with_store")
    assert [thread.wait({}, context={"token": token})["seen"] for token in "ab"] == ["a", "a"]
    assert thread.state()["values"] == {"seen": "a"}
    assert bob.thread("factory_with_store").wait({}, context={"token": "c"})["seen"] == "c"
