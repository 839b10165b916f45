"""threadgate.graph's reducers, views, scoped workers and loop guard, on plain LangGraph."""

import dataclasses
import subprocess
import sys
from typing import Annotated, Any, Literal, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Overwrite, RetryPolicy
from pydantic import BaseModel, ValidationError

from threadgate.checkpoints.serde import StrictSerializer
from threadgate.graph import Event, InvalidResult, View, event, event_log, guard_loop, scoped_worker, unique

THREAD = {"configurable": {"thread_id": "one"}}


class Page(BaseModel):
    url: str
    tags: list[str] = []


def one_node(schema, node=lambda state: {}, **options):
    return StateGraph(schema).add_node("node", node).add_edge(START, "node").compile(**options)


def holding(channel, item_type=Any, **options):
    return one_node(TypedDict("State", {"items": Annotated[list[item_type], channel]}), **options)


def test_importing_the_kit_loads_none_of_the_server():
    code = "import sys, threadgate.graph; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "threadgate.graph.loops" in loaded
    assert not {"fastapi", "psycopg", "uvicorn", "threadgate.gateway", "threadgate.settings"} & set(loaded)


@pytest.mark.parametrize(
    ("channel", "written", "kept"),
    [
        (unique(str), ["b", "a", "b"], ["b", "a"]),
        (unique(str), "one item", ["one item"]),
        (unique(str, key=str.lower), ["A", "a"], ["A"]),
        (unique(dict), [{"a": [1], "b": 2}, {"b": 2, "a": [1]}], [{"a": [1], "b": 2}]),
        (unique(Page), [{"url": "a"}, Page(url="a"), {"url": "b"}], [Page(url="a"), Page(url="b")]),
        (unique(Page, key="url"), [{"url": "a"}, {"url": "a", "tags": ["x"]}], [Page(url="a")]),
    ],
)
def test_the_first_of_equal_items_stays(channel, written, kept):
    assert holding(channel).invoke({"items": written}) == {"items": kept}


def test_items_survive_snapshots_and_overwrites_on_the_strict_serializer():
    serde = StrictSerializer()
    graph = holding(unique(Page, key="url"), Page, checkpointer=InMemorySaver(serde=serde))
    serde.allow_schemas_of(graph)
    for number in range(110):
        graph.invoke({"items": [Page(url=str(number)), {"url": "0"}]}, THREAD)
    assert graph.get_state(THREAD).values == {"items": [Page(url=str(number)) for number in range(110)]}
    graph.invoke({"items": Overwrite([{"url": "new"}, {"url": "new"}])}, THREAD)
    assert graph.get_state(THREAD).values == {"items": [Page(url="new")]}


def test_a_stricter_type_leaves_old_items_readable():
    saver = InMemorySaver()
    holding(unique(str), checkpointer=saver).invoke({"items": "old"}, THREAD)
    assert holding(unique(int), checkpointer=saver).invoke({"items": 1}, THREAD) == {"items": ["old", 1]}


def test_a_merge_looks_at_each_item_once():
    looks = []
    holding(unique(int, key=lambda item: looks.append(item) or item)).invoke({"items": list(range(2000))})
    assert len(looks) == 2000


def test_two_schemas_may_declare_the_same_log():
    first, second = (TypedDict("Schema", {"events": Annotated[list[Event], event_log()]}) for _ in range(2))
    graph = StateGraph(first, input_schema=second).add_node("node", lambda state: {}).add_edge(START, "node").compile()
    original = event("paid", 1, id="same")
    assert graph.invoke({"events": [original, event("paid", 2, id="same")]}) == {"events": [original]}


@pytest.mark.parametrize("arguments", [{"data": Page(url="a")}, {"data": {1: 2}}, {"version": 0}, {"version": "1"}])
def test_an_event_is_checked_where_it_is_made(arguments):
    with pytest.raises(ValidationError):
        event("paid", **arguments)


def appended(items, item):
    items.append(item)
    return items


SEEN = View("seen", [], {("saw", 1): appended})


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["saw", "other", "snapshot"]), st.integers(0, 20))))
def test_snapshots_of_any_earlier_point_never_change_what_a_view_reads(steps):
    log = []
    for kind, number in steps:
        log.append(SEEN.snapshot(log[:number]) if kind == "snapshot" else event(kind, number))
        assert SEEN.read(log) == [one["data"] for one in log if one["type"] == "saw"]


def test_a_view_starts_at_its_own_versions_snapshot():
    log = [event("saw", 1)]
    log += [SEEN.snapshot(log), event("saw", 2)]
    negating = dataclasses.replace(SEEN, handlers={("saw", 1): lambda items, item: appended(items, -item)})
    assert negating.read(log) == [1, -2]
    assert dataclasses.replace(negating, version=2).read(log) == [-1, -2]
    with pytest.raises(LookupError, match="version 2 of saw"):
        SEEN.read([*log, event("saw", version=2)])


def test_parallel_subgraphs_share_a_log_and_their_snapshots_hide_nothing():
    class State(TypedDict):
        events: Annotated[list[Event], event_log()]

    def worker(name):
        steps = [("see", lambda _: {"events": event("saw", name)})]
        steps.append(("save", lambda state: {"events": SEEN.snapshot(state["events"])}))
        return StateGraph(State).add_sequence(steps).add_edge(START, "see").compile()

    builder = StateGraph(State)
    for name in "ab":
        builder.add_node(name, worker(name)).add_edge(START, name)
    assert SEEN.read(builder.compile().invoke({"events": event("saw", "first")})["events"]) == ["first", "a", "b"]


@dataclasses.dataclass
class Desk:
    notes: list[str]
    secret: str
    url: str = ""
    tags: list[str] | None = None


def desk_with(worker, returns=Page):
    graph = one_node(Desk, scoped_worker(worker, reads=["notes"], returns=returns))
    return graph.ainvoke({"notes": ["a"], "secret": "kept", "tags": ["kept"]})


async def test_a_scoped_worker_can_neither_see_nor_change_the_rest():
    def worker(given):
        given["notes"].append("changed in place")
        return {"url": " ".join(given), "secret": "replaced"}

    assert await desk_with(worker) == {"notes": ["a"], "secret": "kept", "tags": ["kept"], "url": "notes"}


@pytest.mark.parametrize(
    "worker",
    [
        lambda _: {"url": 1},
        lambda _: None,
        lambda _: Page.model_construct(url=1),
        lambda _: Command(update={"url": "a", "secret": "replaced"}),
        one_node(dict, lambda _: Command(graph=Command.PARENT, update={"secret": "replaced"})),
    ],
)
async def test_only_a_valid_result_leaves_a_scoped_worker(worker):
    with pytest.raises(InvalidResult):
        await desk_with(worker)


async def test_a_retry_policy_asks_a_scoped_worker_again():
    answers = iter([{"url": None}, {"url": "second try"}])
    worker = scoped_worker(lambda _: next(answers), reads=[], returns=Page)
    policy = RetryPolicy(retry_on=InvalidResult, initial_interval=0, jitter=False)
    graph = StateGraph(Page).add_node("work", worker, retry_policy=policy).add_edge(START, "work").compile()
    assert (await graph.ainvoke({"url": ""}))["url"] == "second try"


async def test_a_scoped_worker_cannot_overwrite_a_reducer():
    class Loose(BaseModel):
        tags: Any

    with pytest.raises(InvalidResult, match="Overwrite"):
        await desk_with(lambda _: {"tags": {"__overwrite__": []}}, Loose)


class Count(TypedDict, total=False):
    count: int
    until: int
    gave_up: bool


def route(state) -> Literal["step", "__end__"]:
    return "step" if state["count"] < state["until"] else END


def counting(*edge):
    builder = StateGraph(Count).add_node("step", lambda state: {"count": state["count"] + 1})
    builder.add_node("give_up", lambda _: {"gave_up": True}).add_edge(START, "step")
    return builder.add_conditional_edges("step", *edge)


@pytest.mark.parametrize(
    "edge", [[route], [lambda state: [route(state)]], [lambda state: route(state) == END, {True: END, False: "step"}]]
)
def test_the_last_allowed_visit_may_still_leave_the_loop(edge):
    builder = counting(*edge)
    guard_loop(builder, "step", limit=3, on_limit="give_up")
    graph = builder.compile()
    assert graph.invoke({"count": 0, "until": 3}) == {"count": 3, "until": 3}
    assert graph.invoke({"count": 0, "until": 4}) == {"count": 3, "until": 4, "gave_up": True}


def test_a_guard_does_not_need_the_whole_state_at_the_start():
    class Strict(BaseModel):
        count: int
        until: int

    builder = StateGraph(Strict, input_schema=Count).add_node("begin", lambda _: {"count": 0}, input_schema=Count)
    builder.add_node("step", lambda state: {"count": state.count + 1}).add_node("give_up", lambda _: {"until": 0})
    builder.add_edge(START, "begin").add_edge("begin", "step").add_conditional_edges("step", lambda _: "step")
    guard_loop(builder, "step", limit=2, on_limit="give_up")
    assert builder.compile().invoke({"until": 9}) == {"count": 2, "until": 0}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"source": "give_up"}, "one conditional edge"),
        ({"limit": 0}, "at least 1"),
        ({"on_limit": "typo"}, "no node named 'typo'"),
        ({"exits": ["typo"]}, "no node named 'typo'"),
    ],
)
def test_a_guard_that_could_not_work_is_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        guard_loop(counting(route), **{"source": "step", "limit": 3, "on_limit": "give_up"} | mistake)
