"""What a body costs to parse and to validate is bounded, whatever its shape."""

import json

import pytest
from fastapi.routing import iter_route_contexts
from hypothesis import given
from hypothesis import strategies as st
from langgraph.graph import StateGraph
from pydantic import BaseModel, ValidationError

from tests.helpers import ok, refused
from threadgate.app import create_app
from threadgate.approvals.decisions import DecisionRequest
from threadgate.errors import InvalidRequest
from threadgate.http.bodies import _has_more_values
from threadgate.project.inputs import check_values
from threadgate.runs.models import RunRequest
from threadgate.settings import load_settings
from threadgate.threads.models import ThreadSearch

TEXT = st.text('",:[]{}\\ a\u2222')
VALUES = st.recursive(st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else 1


@given(VALUES, st.sampled_from([None, 1]), st.sampled_from(["utf-8", "utf-16"]))
def test_values_are_counted_exactly_without_parsing(value, indent, encoding):
    body = json.dumps([value], indent=indent, ensure_ascii=False).encode(encoding)
    assert _has_more_values(body, count([value]) - 1)
    assert not _has_more_values(body, count([value]))


def test_too_many_values_are_refused_and_a_text_with_as_many_commas_is_not(alice):
    response = alice.post("/threads/count", json={"values": {"a": [{}] * 100_000}})
    assert refused(response, 413, "body_too_large").endswith("100000 JSON values and keys.")
    assert ok(alice.post("/threads/count", json={"values": {"a": '{},"' * 100_000}})) == 0


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (ThreadSearch, {"select": [1] * 1000}),
        (ThreadSearch, {f"key{number}": 1 for number in range(1000)}),
        (DecisionRequest, {f"key{number}": 1 for number in range(1000)}),
        (RunRequest, {"assistant_id": "a", "command": {"goto": [1] * 1000, "update": [1] * 1000}}),
        (RunRequest, {"assistant_id": "a", "checkpoint": {"checkpoint_map": dict.fromkeys(map(str, range(1000)), 1)}}),
    ],
)
def test_many_wrong_items_make_few_errors(model, body):
    with pytest.raises(ValidationError) as raised:
        model.model_validate(body)
    assert raised.value.error_count() < 10


def test_every_list_and_dict_of_every_body_stops_at_its_first_error(gateway, project, monkeypatch):
    def collections(schema):
        if isinstance(schema, dict):
            yield from [schema] if schema.get("type") in ("list", "dict") else []
            schema = list(schema.values())
        for part in schema if isinstance(schema, list | tuple) else ():
            yield from collections(part)

    for name, value in gateway.environment.items():
        monkeypatch.setenv(name, value)
    routes = iter_route_contexts(create_app(load_settings(), project("steps")).routes)
    models = {route.body_field.field_info.annotation for route in routes if getattr(route, "body_field", None)}
    assert RunRequest in models
    unbounded = [
        model.__name__
        for model in models
        if not all(one.get("fail_fast") for one in collections(getattr(model, "__pydantic_core_schema__", None)))
    ]
    assert unbounded == []


def test_the_errors_of_a_graphs_own_model_are_counted_if_they_are_many():
    class State(BaseModel):
        numbers: list[int] = []

    graph = StateGraph(State).add_node("node", lambda state: {}).add_edge("__start__", "node").compile()
    with pytest.raises(InvalidRequest, match=r"^input.numbers: 1000 values do not fit.$"):
        check_values(graph, "input", {"numbers": ["x"] * 1000}, starts_turn=True)


def test_a_client_adds_at_most_a_hundred_writes_to_one_step(alice):
    def requests(count):
        update = {"values": {"debits": [1], "credits": [1]}, "as_node": "book"}
        yield alice.thread("ledger").send(command={"goto": [{"node": "book", "input": {}}] * count})
        yield alice.thread("ledger").send(command={"update": [["debits", [1]]] * count, "goto": "book"})
        for updates in [update] * count, [{"command": {"goto": ["book"] * count}, "as_node": "book"}]:
            yield alice.post(
                "/threads", json={"metadata": {"graph_id": "ledger"}, "supersteps": [{"updates": updates}]}
            )

    assert [response.status_code for response in requests(100)] == [200] * 4
    for response in requests(101):
        refused(response, 422, "invalid_request")


def test_one_request_adds_at_most_ten_thousand_messages(alice):
    thread, half = alice.thread(), ["hi"] * 5001
    supersteps = [{"updates": [{"values": {"messages": half}, "as_node": "__start__"}]}] * 2
    for response in [
        thread.send({"messages": half * 2}),
        thread.send(command={"update": [["messages", half]] * 2}),
        alice.post("/threads", json={"metadata": {"graph_id": "chat"}, "supersteps": supersteps}),
    ]:
        assert "at most 10000 messages" in refused(response, 422, "invalid_request")


@pytest.mark.parametrize("escaped", [False, True])
def test_text_that_would_take_much_more_memory_than_its_body_is_refused(alice, escaped):
    def send(*texts):
        body = {"assistant_id": "missing", "input": [*texts, 2**63]}
        return alice.post("/runs/wait", content=json.dumps(body, ensure_ascii=escaped).encode())

    assert "four bytes" in refused(send("a" * 14_000_000 + "\U0001f600"), 413, "body_too_large")
    assert refused(send("a" * 14_000_000, "\U0001f600"), 422).startswith("assistant_id")  # so it was parsed
