"""What the adapter assumes of LangGraph. With no door, as here, LangGraph is stock. Each docstring says what breaks."""

import ast
import asyncio
import gc
import inspect
import operator
import re
import subprocess
import sys
import traceback
import weakref
from pathlib import Path
from typing import TypedDict

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.managed import IsLastStep, RemainingSteps
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel, _algo
from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop
from langgraph.pregel.remote import RemoteGraph
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, interrupt
from pydantic import BaseModel

import threadgate.gateway
from threadgate.checkpoints import messages
from threadgate.errors import StartupError
from threadgate.langgraph_adapter import assumptions, callers, edges, install, internals, loops, tool_node, validation
from threadgate.langgraph_adapter.loops import GatedAsyncLoop
from threadgate.langgraph_adapter.postgres import ExactStore
from threadgate.langgraph_adapter.remote import answers_of_resumed_parent
from threadgate.langgraph_adapter.tasks import MIDDLEWARE_MODULE
from threadgate.langgraph_adapter.topology import nodes_behind

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    n: int


def one_node(node, **options):
    return StateGraph(State).add_node("node", node, **options).add_edge(START, "node").compile(InMemorySaver())


async def test_what_checkpoints_hold():
    """Each entry of the list says what breaks."""
    assert await assumptions.broken_assumptions(assumptions.STORAGE_PROBES) == []


async def test_the_probe_notices_a_renamed_channel(monkeypatch):
    monkeypatch.setattr("threadgate.langgraph_adapter.pending_work.JOIN_CHANNEL", "renamed:")
    assert await assumptions.broken_assumptions(assumptions.STORAGE_PROBES) == ["a join would outlive a rejection"]


@pytest.mark.parametrize("key", ["CONFIG_KEY_TASK_ID", "CONFIG_KEY_RESUMING", "CONFIG_KEY_CHECKPOINT_NS"])
async def test_the_probe_notices_that_a_subgraphs_calls_cannot_be_told_apart(monkeypatch, key):
    monkeypatch.setattr(callers, key, "renamed")
    assert await assumptions.broken_assumptions(assumptions.STORAGE_PROBES) == [
        "one answer would pass every call of a subgraph"
    ]


@pytest.mark.parametrize(
    ("stock", "name"),
    [(PregelLoop, "output_writes"), (PregelLoop, "_suppress_interrupt"), (AsyncPostgresStore, "_cursor")],
)
async def test_an_override_that_nothing_would_call_stops_start_up(monkeypatch, stock, name):
    """Gates would be skipped, or queries would miss the pool."""
    monkeypatch.setattr(install, "_REPLACED", [])
    monkeypatch.delattr(stock, name)
    with pytest.raises(StartupError, match=f"it has no {name}"):
        await install.install_door()


@pytest.mark.parametrize(
    ("word", "consequence"),
    [
        ("done", "a graph would go on after a rejection in its subgraph"),
        ("interrupt_before", "a breakpoint would claim the nodes beside it"),
        ("fork", "its probe failed with AttributeError.*"),
        ("draining", "a hand-over would pass for the end of a subgraph"),
    ],
)
async def test_a_renamed_state_of_the_loop_stops_start_up(monkeypatch, word, consequence):
    """The gate would compare with the old word, and nothing would fail."""
    for owner, name, replacement in install._REPLACED:
        monkeypatch.setattr(owner, name, replacement)
    await install.install_door()
    for method in (loops._GatedLoop.tick, loops._GatedLoop._put_checkpoint, loops._GatedLoop._report_breakpoint):
        constants = tuple("renamed" if one == word else one for one in method.__code__.co_consts)
        monkeypatch.setattr(method, "__code__", method.__code__.replace(co_consts=constants))
    with pytest.raises(StartupError, match=f": {consequence}. Install"):
        await install.install_door()


async def test_a_loop_has_the_attributes_that_the_gate_changes(monkeypatch):
    """Two calls of a subgraph, or a mended state, would replay the wrong writes into a DeltaChannel."""
    seen = []

    class Loop(AsyncPregelLoop):
        def _put_checkpoint(self, metadata):
            if metadata["source"] == "input":
                seen.append((self._loaded_latest, set(self._delta_channel_names)))
                self._delta_channels_forced_snapshot.update(self._delta_channel_names)
            super()._put_checkpoint(metadata)

    async def node(state):
        return None

    monkeypatch.setattr("langgraph.pregel.main.AsyncPregelLoop", Loop)
    saver = InMemorySaver()
    graph = StateGraph(assumptions._State).add_node(node).add_edge(START, "node").compile(saver)
    await graph.ainvoke({"log": ["a"]}, CONFIG)
    await graph.ainvoke({"log": ["b"]}, CONFIG)
    assert seen[1] == (True, {"log"})
    second_input = next(saved for saved in saver.list(CONFIG) if saved.metadata["source"] == "input")
    assert second_input.checkpoint["channel_values"]["log"] == internals.DeltaSnapshot(["a"])


def test_managed_values_can_be_worked_out_without_a_step():
    """Input would be refused for lacking `remaining_steps`."""

    class Counted(BaseModel):
        remaining_steps: RemainingSteps
        is_last_step: IsLastStep

    graph = StateGraph(Counted).add_node("node", lambda state: None).add_edge(START, "node").compile()
    assert validation.refusal_of(Counted, {}, validation.managed_values(graph)) is None
    assert validation.refusal_of(Counted, {}, {}) is not None


def test_reads_and_edits_list_tasks_through_a_name_that_can_be_replaced():
    """A bad value in a Pydantic state would make its thread unreadable."""
    assert "prepare_next_tasks" in Pregel._aprepare_state_snapshot.__code__.co_names
    assert "prepare_next_tasks" in inspect.getsource(Pregel.abulk_update_state)
    assert list(inspect.signature(_algo.prepare_next_tasks).parameters)[2] == "processes"


def test_inner_objects_are_packed_through_a_name_that_can_be_replaced():
    """An enum that was made in a function would be stored under a name that nothing can load."""
    assert "_msgpack_default" in jsonplus._msgpack_enc.__code__.co_names


def test_the_approximate_index_is_left_out():
    """A vector search would lose a user's own items among those of others."""
    assert sum(step.sql == "SELECT 1" for step in ExactStore.VECTOR_MIGRATIONS) == 1


def test_no_retry_policy_sees_a_bubble_up():
    """A closed door would be retried as a node's failure."""
    tries = []

    def node(state):
        tries.append(1)
        raise GraphBubbleUp

    with pytest.raises(GraphBubbleUp):
        one_node(node, retry_policy=RetryPolicy(initial_interval=0, retry_on=lambda _: True)).invoke({}, CONFIG)
    assert tries == [1]


def test_the_middleware_is_known_by_the_frame_that_calls_interrupt():
    """Its reviews would count as plain interrupts, and get `true` for an answer."""
    frames = []

    def node(state):
        try:
            interrupt("?")
        except GraphInterrupt as error:
            frames.extend(frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))

    one_node(node).invoke({}, CONFIG)
    assert frames == [node.__code__, interrupt.__code__]
    assert HumanInTheLoopMiddleware.__module__ == MIDDLEWARE_MODULE
    assert sys.modules[MIDDLEWARE_MODULE].interrupt is interrupt


def test_writers_show_a_nodes_edges():
    """What lies behind a rejected node would run."""
    builder = StateGraph(State).add_sequence([(name, lambda state: None) for name in "ab"]).add_edge(START, "a")
    graph = builder.add_node("c", lambda state: None).add_conditional_edges("b", lambda state: "c", ["c"]).compile()
    assert nodes_behind(["a"], graph.nodes, graph.channels, graph.trigger_to_nodes) == {"b", "c"}


def test_messages_are_packed_as_the_stock_serializer_packs_them():
    """The stock saver could not read what the gateway stored."""
    value = [HumanMessage("hi", id="1"), {1, 2}]
    assert JsonPlusSerializer().dumps_typed(value) == ("msgpack", messages.pack(value))


def test_an_overwrite_is_recognised_in_both_forms():
    """A worker could bypass its parent's reducers, and a client could rewrite an append-only log."""
    assert [internals.get_overwrite(one)[0] for one in (Overwrite([]), {"__overwrite__": []}, [])] == [
        True,
        True,
        False,
    ]


def test_an_update_says_if_its_node_did_not_run():
    """A client would get a finished node's update again after a takeover."""
    builder = StateGraph(State).add_node("node", lambda state: {"n": 1}, cache_policy=CachePolicy())
    graph = builder.add_edge(START, "node").compile(cache=InMemoryCache())
    assert [set(*graph.stream({})) for _ in range(2)] == [{"node"}, {"node", internals.CACHED_UPDATE}]


def test_a_state_with_no_keys_has_the_root_channel():
    """Its input would be checked as if it had keys."""
    assert internals.ROOT_CHANNEL in StateGraph(list).channels


async def test_an_edge_can_be_redirected_and_can_keep_a_hidden_key():
    """A guarded loop would not end, or would lose its count."""
    seen = []

    def choose(state):
        return "again"

    def change(choice, config):
        seen.append(edges.read_from_edge(config, "hidden"))
        edges.write_from_edge(config, "hidden", [choice])
        return choice if len(seen[-1]) < 2 else "leave"

    builder = StateGraph(State).add_node("a", lambda state: {"n": state["n"] + 1}).add_node("b", lambda state: None)
    builder.add_edge(START, "a").add_conditional_edges("a", choose, {"again": "a"})
    [edge] = edges.conditional_edges(builder, "a")
    assert (edge.name, edge.ends, edges.conditional_edges(builder, "b")) == ("choose", {"again": "a"}, [])
    edges.add_hidden_key(builder, "hidden", list, operator.add)
    assert edges.has_key(builder, "hidden", reduced_by=operator.add)
    assert not edges.has_key(builder, "n", reduced_by=operator.add)
    edge.redirect("changed", change, edge.ends | {"leave": "b"})
    graph = builder.compile()
    assert (edge.name, graph.invoke({"n": 0}), await graph.ainvoke({"n": 0})) == ("changed", {"n": 3}, {"n": 3})
    assert seen == [[], ["again"], ["again", "again"]] * 2


def test_a_remote_graph_sends_the_answers_that_its_parent_was_resumed_with():
    """A remote graph's interrupt could not be answered through its parent."""
    remote, sent = RemoteGraph("remote", client=object(), sync_client=object()), []

    def node(state, config):
        wire = remote._sanitize_config(config)
        sent.append(answers_of_resumed_parent(wire["configurable"], wire["metadata"]))
        interrupt("?")

    parent = one_node(node)
    [asked] = parent.invoke({}, CONFIG)["__interrupt__"]
    parent.invoke(Command(resume={asked.id: "yes"}), CONFIG)
    assert sent == [{}, {asked.id: "yes"}]


def test_a_langgraph_without_the_door_stops_start_up(new_database, project, gateway):
    """Here LangGraph takes the replacement of its task runner, and goes on using its own."""
    program = (
        "import types; from threadgate.cli import main; from threadgate.langgraph_adapter import install\n"
        "unused = types.SimpleNamespace(arun_with_retry=0, run_with_retry=0)\n"
        "install._REPLACED[:] = [(unused if o is install._runner else o, n, r) for o, n, r in install._REPLACED]\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "serve", "--config", project("payment"), "--port", "0"]
    environment = gateway.environment | {"THREADGATE_DATABASE_URL": new_database()}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert ended.returncode != 0
    assert "cannot gate the tasks of LangGraph" in ended.stdout + ended.stderr


def private_names(tree):
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (path := f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")).startswith("lang"):
                    imported.add(alias.asname or alias.name)
                    yield from [path] * ("._" in path)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            yield from re.findall("^_[a-z].*", node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(
                "^(?:branch:|join:|graph:step|__pregel|__root__|__resume__|__input__|__metadata__|counters_since)",
                node.value,
            )


@pytest.mark.parametrize(
    "line", ["import langgraph.pregel._x", "from langgraph.pregel import _x", "from langgraph.pregel._x import y"]
)
def test_a_private_module_is_noticed_though_no_list_names_it(line):
    assert list(private_names(ast.parse(line)))


def test_only_the_adapter_names_private_parts():
    files = [file for file in Path(threadgate.__file__).parent.rglob("*.py") if file.parent.name != "langgraph_adapter"]
    assert [(file.name, name) for file in files for name in private_names(ast.parse(file.read_text()))] == []


def descendants(kind):
    return [one for child in kind.__subclasses__() for one in (child, *descendants(child))]


@pytest.mark.parametrize("stock", [AsyncPostgresSaver, AsyncPostgresStore])
def test_only_the_adapter_overrides_private_methods(stock):
    ours = [one for one in descendants(stock) if re.match(r"threadgate\.(?!langgraph_adapter)", one.__module__)]
    private = {name for name in dir(stock) if re.match("_(?!_|abc_)", name)}
    assert ours
    assert [(one, name) for one in ours for name in private & vars(one).keys()] == []


async def test_a_tool_node_runs_each_call_with_a_config_of_its_own(monkeypatch):
    """The calls of one message would share their answers, and an approved one would run again."""
    stock = tool_node._stock_configs

    def numbered(config, calls):
        return [one | {"tags": [call["id"]]} for one, call in zip(stock(config, calls), calls, strict=True)]

    def one(self, call, input_type, runtime):
        return ToolMessage(runtime.config["tags"][0], tool_call_id=call["id"])

    async def async_one(*arguments):
        return one(*arguments)

    monkeypatch.setattr("langgraph.prebuilt.tool_node._configs_for_tool_calls", numbered)
    monkeypatch.setattr(ToolNode, "_run_one", one)
    monkeypatch.setattr(ToolNode, "_arun_one", async_one)
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([])).add_edge(START, "tools").compile()
    asked = {"messages": [AIMessage("", tool_calls=[{"name": "x", "args": {}, "id": key} for key in "ab"])]}
    for result in (graph.invoke(asked), await graph.ainvoke(asked)):
        assert [message.content for message in result["messages"][1:]] == ["a", "b"]


async def test_a_runs_state_is_freed_without_the_garbage_collector(monkeypatch):
    """Turns on long threads get slower, and replicas hold more memory."""
    monkeypatch.setattr("langgraph.pregel.main.AsyncPregelLoop", GatedAsyncLoop)
    seen = []

    async def node(state):
        seen.append(weakref.ref(state["messages"][0]))

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(InMemorySaver())
    gc.disable()
    try:
        await graph.ainvoke({"messages": ["hello"]}, CONFIG)
        await asyncio.sleep(0)
        assert [one() for one in seen] == [None]
    finally:
        gc.enable()
