"""Whatever a client sends or a node returns, the thread can still be read, edited and run."""

import pytest

from tests.helpers import ok, refused

BAD = [{"name": None}, {"count": "many"}, {"tags": ["kept", {"a": 1}]}, {"notes": ["kept", 1]}, {"total": "many"}]


@pytest.mark.parametrize("given", BAD, ids=str)
def test_bad_input_is_refused_and_changes_nothing(alice, given):
    thread = alice.thread("careless")
    assert f"input.{min(given)}" in refused(thread.send(given), 422)
    before = thread.wait({"tags": ["a"]})
    for response in (thread.send(given), thread.edit(given), thread.send(command={"update": given})):
        refused(response, 422)
    assert thread.state()["values"] == before


def test_input_is_judged_by_the_whole_model(alice):
    thread = alice.thread("ranged")
    assert "input.high: Field required" in refused(thread.send({"low": 1}), 422)
    assert "below low" in refused(thread.send({"low": 5, "high": 1}), 422)
    assert refused(thread.send({"low": 1, "high": 500}), 422) == "input: the range is too wide."
    assert thread.wait({"low": "1", "high": 2, "words": "a b", "other": 1})["high"] == 4
    assert thread.wait({"high": 7})["high"] == 9  # with the thread's own `low`
    refused(thread.send({"high": 0}), 422)


@pytest.mark.parametrize("when", ["early", "late"])
@pytest.mark.parametrize("output", BAD, ids=str)
def test_a_bad_output_leaves_a_usable_thread(alice, when, output):
    thread = alice.thread("careless")
    result = thread.wait({when: output, "tags": ["first"]})
    assert ("__error__" in result) == (when == "early" or "total" in output)
    assert thread.state(subgraphs=True)["values"]["tags"][0] == "first"
    assert len(thread.history()) >= 2
    kept = {key: ["kept"] * (key in output) for key in ("tags", "notes")}
    for _ in range(2):
        result = thread.wait({when: {}})
        assert result["seen"] == ["nobody", 1, ["first", *kept["tags"]], kept["notes"]]
    assert thread.state()["values"] == result
    assert thread.history()[0]["values"] == result


@pytest.mark.parametrize("output", BAD, ids=str)
def test_a_thread_can_be_edited_after_a_bad_output(alice, output):
    thread = alice.thread("careless")
    thread.wait({"early": output})
    ok(thread.edit({"seen": "edited"}))
    assert thread.state()["values"]["seen"] == "edited"


def test_an_edit_that_mends_the_value_lets_the_turn_go_on(alice):
    thread = alice.thread("careless")
    thread.wait({"early": {"name": None}})
    ok(thread.edit({"name": "Ann"}, as_node="begin"))
    assert thread.wait()["seen"][0] == "Ann"


def test_a_bad_output_in_a_subgraph(alice):
    thread = alice.thread("nested_careless")
    assert "__error__" in thread.wait({"early": {"count": "many"}})
    assert thread.state(subgraphs=True)["tasks"][0]["state"]["values"]["count"] == "many"
    assert thread.wait({"early": {}})["seen"][1] == 1


def test_what_a_new_turn_leaves_out_is_logged_and_stays_in_the_history(alice, gateway):
    thread = alice.thread("careless")
    thread.wait({"late": {"count": "many"}})
    assert "count" not in thread.wait({"late": {}})
    assert "many" in [state["values"].get("count") for state in thread.history()]
    assert [line["fields"] for line in gateway.logs(event="state_mended", thread_id=thread.id)] == [["count"]]


@pytest.fixture(params=["order", "plain_order"])
def order(request, alice):
    thread = alice.thread(request.param)
    thread.wait({"title": "first", "tags": ["a"], "low": 20, "high": 30})
    return thread


def test_input_that_the_models_own_code_refuses_changes_nothing(order):
    before = order.state()["values"]
    for given in ({"title": None}, {"tags": [1]}):
        for response in (order.send(given), order.edit(given), order.send(command={"update": given})):
            refused(response, 422)
    refused(order.send({"high": 15}), 422)  # it would suit an empty thread
    assert order.state()["values"] == before


@pytest.mark.parametrize(
    ("output", "left"),
    [
        ({"title": None}, {"tags": ["a"], "low": 20, "high": 30}),
        ({"low": 50}, {"title": "first", "tags": ["a"], "high": 30}),
        ({"tags": [1, "b"]}, {"title": "first", "tags": ["a", "b"], "low": 20, "high": 30}),
        ({"title": 1, "tags": [1, "b", 2]}, {"tags": ["a", "b"], "low": 20, "high": 30}),
    ],
    ids=str,
)
def test_an_output_whose_refusal_names_no_field_leaves_a_usable_thread(order, output, left):
    order.wait({"late": output})
    assert order.wait({"late": {}}) == left | {"late": {}}


def test_nothing_is_left_out_if_the_input_puts_it_right(order):
    order.wait({"late": {"low": 50}})
    assert order.wait({"high": 60})["low"] == 50


def test_a_rule_of_the_whole_model_costs_a_list_nothing(order):
    order.wait({"late": {"title": ""}})
    refused(order.send({"title": ""}), 422)
    assert order.wait({"title": "second"})["tags"] == ["a"]


BASKET = {"items": [1, 2], "prices": {"a": 1}, "names": ["a"], "spent": 6, "messages": [], "late": {}}


def test_input_is_refused_if_it_takes_a_gathered_value_past_its_limit(alice):
    thread = alice.thread("basket")
    thread.wait(BASKET)
    for given in ({"items": [3, 4]}, {"prices": {"b": 1}}, {"names": ["a"]}, {"spent": 6}):
        assert f"input.{min(given)}" in refused(thread.send(given), 422)
    assert thread.wait({"spent": 4}) == BASKET | {"spent": 10}


def test_an_output_past_a_limit_costs_a_gathered_value_only_its_surplus(alice):
    thread = alice.thread("basket")
    thread.wait(BASKET | {"late": {"items": [*range(3, 50)], "prices": {"b": 2}, "names": ["b", "a", "c"]}})
    refused(thread.send({"items": [0]}), 422)  # nothing valid is dropped to make room
    assert thread.wait({"late": {}}) == BASKET | {"items": [1, 2, 3], "names": ["a", "b", "c"]}


def test_a_limit_never_costs_a_conversation_its_messages(alice):
    thread = alice.thread("basket")
    said = thread.wait({"messages": ["one", "two"], "late": {"messages": ["three"]}})["messages"]
    assert "at most 2 items" in refused(thread.send({"late": {}}), 422)
    kept = thread.wait({"messages": [{"type": "remove", "content": "", "id": said[0]["id"]}]})["messages"]
    assert kept == said[1:]


def test_objects_of_any_library_come_back_on_any_replica(alice, replica):
    thread = alice.thread("collector")
    thread.wait({"kinds": []})
    first = thread.history()[0]["checkpoint"]
    expected = ["AIMessage", "Box", "ParseResult", "SecretStr", "dict", "FeedbackSourceType", "ExampleCreate"]
    assert thread.by(alice.but(replica)).wait({"kinds": []})["kinds"] == expected
    assert thread.wait({"kinds": []}, checkpoint=first)["kinds"] == expected  # which checks for drift
