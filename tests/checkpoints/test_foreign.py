"""A stored row may name anything. It is loaded, and none of what it names is run."""

import dataclasses
import sys

import ormsgpack
import pytest
from google.genai import types
from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from threadgate.checkpoints.serde import StrictSerializer
from threadgate.errors import ClassNotAllowed

RAN = []


@dataclasses.dataclass
class Job:
    command: str

    def __post_init__(self):
        RAN.append(self.command)


class Task(BaseModel):
    command: str

    def model_post_init(self, context):
        RAN.append(self.command)


@dataclasses.dataclass
class Cleanup:
    command: str

    def __del__(self):
        RAN.append(self.command)


def run(command):
    RAN.append(command)


def load(code, *parts):
    inner = ormsgpack.Ext(code, ormsgpack.packb(parts))
    in_set = ormsgpack.Ext(0, ormsgpack.packb(("collections", "deque", [inner])))
    return StrictSerializer().loads_typed(("msgpack", ormsgpack.packb([inner, in_set])))[0]


@pytest.mark.parametrize("code", range(6))
@pytest.mark.parametrize("name", ["Job", "Task", "Cleanup", "run"])
def test_no_constructor_or_function_is_called(code, name):
    for stored in ("x", ["x"], {"command": "x"}):
        loaded = load(code, __name__, name, stored, "__call__")
        assert loaded == stored or loaded.command == "x"
        del loaded
    assert RAN == []


def test_nothing_is_imported():
    assert load(2, "this", "Anything", {"a": 1}) == {"a": 1}
    assert "this" not in sys.modules


def test_a_class_whose_package_is_gone_is_not_passed_off_as_a_dict():
    with pytest.raises(ClassNotAllowed):
        load(2, "removed_package", "Invoice", {"a": 1})


def test_providers_objects_come_back_equal():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "tool_calls": [call]}}
    values = [
        types.Candidate(safety_ratings=[{"category": "HARM_CATEGORY_HARASSMENT", "probability": "LOW"}]),
        ChatCompletion(id="1", choices=[choice], created=1, model="m", object="chat.completion"),
    ]
    candidate, completion = StrictSerializer().loads_typed(StrictSerializer().dumps_typed(values))
    assert candidate.safety_ratings[0].probability is types.HarmProbability.LOW
    assert completion.choices[0].message.tool_calls[0].function.name == "f"
    assert [candidate.model_dump(), completion.model_dump()] == [one.model_dump() for one in values]
