"""The short cut for plain messages must never be told apart from LangGraph's serializer."""

import datetime
import decimal
import pickle
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from threadgate.checkpoints.message_lists import MessageList
from threadgate.checkpoints.serde import StrictSerializer

OURS, STOCK = StrictSerializer(), JsonPlusSerializer(allowed_msgpack_modules=None)
CALL = {"name": "pay", "args": {"amount": 1}, "id": "1"}
RAW_CALL = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3, "input_token_details": {"cache_read": 1}}
odd = st.sampled_from([(1, 2), {3}, b"\0", uuid.UUID(int=1), datetime.date(2030, 1, 1), HumanMessage("a", id="1")])
values = st.dictionaries(st.text(max_size=2) | st.integers(0, 9), st.none() | st.text(max_size=3) | odd, max_size=2)
# Set after validation, as a node that edits a message does.
EDITS = {
    "content": st.text() | st.just([{"type": "text", "text": "a"}, "b"]) | st.integers(0, 9),
    "id": st.none() | st.integers(0, 9) | st.just("id"),
    "name": st.just("name"),
    "additional_kwargs": values | st.just({"tool_calls": [RAW_CALL]}),
    "response_metadata": values,
    "tool_calls": st.sampled_from([[CALL], [CALL | {"type": "tool_call"}], [CALL | {"type": "other"}]]),
    "invalid_tool_calls": st.just([{"name": "pay", "args": "{", "id": "1", "error": None}]),
    "usage_metadata": st.just(USAGE),
    "tool_call_id": st.integers(0, 9),
    "artifact": values | odd,
    "unknown": st.just("extra"),
}


@st.composite
def messages(draw):
    kind = draw(st.sampled_from([HumanMessage, AIMessage, ToolMessage, SystemMessage, AIMessageChunk]))
    message = kind("text", **({"tool_call_id": "1"} if kind is ToolMessage else {}))
    for name in draw(st.sets(st.sampled_from([one for one in EDITS if one in (*kind.model_fields, "unknown")]))):
        setattr(message, name, draw(EDITS[name]))
    return message


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(messages(), max_size=3))
def test_the_same_bytes_and_the_same_messages(history):
    stored = STOCK.dumps_typed(history)
    assert OURS.dumps_typed(history) == stored
    assert [(type(one), one.__getstate__()) for one in OURS.loads_typed(stored)] == [
        (type(one), one.__getstate__()) for one in STOCK.loads_typed(stored)
    ]


def test_each_load_is_the_readers_own():
    stored = OURS.dumps_typed([AIMessage("a", tool_calls=[CALL])])
    OURS.loads_typed(stored)[0].tool_calls[0]["args"]["amount"] = 2
    assert OURS.loads_typed(stored)[0].tool_calls[0]["args"] == {"amount": 1}


def test_an_attribute_that_is_added_to_one_message_reaches_no_other():
    stored = OURS.dumps_typed([AIMessage("a"), AIMessage("b")])
    first, second = OURS.loads_typed(stored)
    first.note = "mine"
    copied = second.model_copy(update={"label": "its own"})
    assert (first.model_dump()["note"], copied.model_dump()["label"]) == ("mine", "its own")
    assert second.__getstate__() == STOCK.loads_typed(stored)[1].__getstate__()
    assert type(pickle.loads(pickle.dumps(second)).model_fields_set) is set


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(messages(), max_size=3))
def test_a_list_that_is_read_from_its_bytes_gives_the_same_messages_and_stores_them_as_before(later):
    kind, data = STOCK.dumps_typed([HumanMessage("first"), *later])
    known, expected = MessageList.read(data), STOCK.loads_typed((kind, data))
    loaded = known.unpack(lambda packed: OURS.loads_typed((kind, packed)))
    assert [(type(one), one.__getstate__()) for one in loaded] == [(type(one), one.__getstate__()) for one in expected]
    for history in (loaded, expected):
        history[0].additional_kwargs["changed"] = "in place"
    assert known.pack(loaded, is_current=True) == STOCK.dumps_typed(expected)[1]


@pytest.mark.parametrize(
    "value", [[], ["text"], [HumanMessage("a"), "text"], {"a": HumanMessage("a")}, HumanMessage("a")]
)
def test_other_values_are_not_read_as_lists_of_messages(value):
    assert MessageList.read(STOCK.dumps_typed(value)[1]) is None


@pytest.mark.parametrize(
    ("before", "after"),
    [(1, True), (1, 1.0), (0.0, -0.0), (1, decimal.Decimal(1)), ({"a": "", "b": ""}, {"b": "", "a": ""})],
)
def test_a_change_that_equality_does_not_see_is_packed(before, after):
    known, history = MessageList(), [ToolMessage("a", tool_call_id="1", artifact=before)]
    known.pack(history, is_current=True)
    history[0].artifact = after
    assert known.pack(history, is_current=True) == STOCK.dumps_typed(history)[1]
