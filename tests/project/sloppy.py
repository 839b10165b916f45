"""Graphs whose state is hard to load again."""

import enum
import operator
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

from effects import line
from httpx._urlparse import urlparse
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import add_messages
from langgraph.managed import RemainingSteps
from langgraph.store.base import BaseStore
from langsmith.schemas import ExampleCreate, FeedbackSourceType
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator


class Form(BaseModel):
    name: str = "nobody"
    count: int = 0
    total: Annotated[int, operator.add] = 0
    tags: Annotated[list[str], operator.add] = []
    notes: Annotated[list[str], DeltaChannel(lambda items, writes: [*items, *(x for w in writes for x in w)])] = []
    # What the first node and the last one return.
    early: dict = {}
    late: dict = {}
    seen: Any = None


def begin(state: Form):
    return state.early


def end(state: Form):
    return {"seen": [state.name, state.count + 1, state.tags, state.notes], **state.late}


class Range(BaseModel):
    model_config = ConfigDict(frozen=True)

    low: int
    high: int
    words: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def split(cls, given):
        return given | {"words": given["words"].split()} if isinstance(given.get("words"), str) else given

    @field_validator("high")
    @classmethod
    def above_low(cls, high, info):
        if high < info.data.get("low", float("inf")):
            raise ValueError("must not be below low")
        return high

    @model_validator(mode="after")
    def narrow(self):
        if self.high - self.low > 100:
            raise ValueError("the range is too wide")
        return self


def widen(state: Range):
    return {"high": state.high + len(state.words)}


class Order(BaseModel):
    """Its refusals name no field: Pydantic lets an AttributeError through."""

    steps: RemainingSteps
    title: str = "none"
    tags: Annotated[list[str], operator.add] = []
    low: int = 0
    high: int = 10
    late: dict = {}

    @field_validator("title", "tags", mode="before")
    @classmethod
    def strip(cls, given):
        return [one.strip() for one in given] if isinstance(given, list) else given.strip()

    @model_validator(mode="after")
    def ordered(self):
        if self.low > self.high or (self.tags and not self.title):
            raise ValueError("out of order")
        return self


@dataclass
class PlainOrder:
    title: str = "none"
    tags: Annotated[list[str], operator.add] = field(default_factory=list)
    low: int = 0
    high: int = 10
    late: dict = field(default_factory=dict)

    def __post_init__(self):
        self.title, self.tags = self.title.strip(), [one.strip() for one in self.tags]
        if self.low > self.high or (self.tags and not self.title):
            raise ValueError("out of order")


def distinct(names):
    if len(set(names)) < len(names):
        raise ValueError("a name is repeated")
    return names


class Basket(BaseModel):
    """Its limits are on what the reducers gather, so a value that suits one thread may not suit another."""

    items: Annotated[list[int], operator.add] = Field([], max_length=3)
    prices: Annotated[dict[str, int], Field(max_length=1), operator.or_] = {}
    names: Annotated[list[str], AfterValidator(distinct), operator.add] = []
    spent: Annotated[int, operator.add] = Field(0, le=10)
    messages: Annotated[list, add_messages] = Field([], max_length=2)
    late: dict = {}


def finish(state):
    return {**state.late, "late": {}}


@dataclass
class Box:
    content: Any


class Collection(TypedDict, total=False):
    things: list
    kinds: list


def collect(state):
    @dataclass
    class Local:
        number: int

    if things := state.get("things"):
        inner = things[0].response_metadata["source"], things[1].content
        return {"kinds": [type(one).__name__ for one in (*things, *inner)]}
    metadata = {"source": FeedbackSourceType.API, "mood": enum.Enum("Mood", "GOOD").GOOD}
    example = ExampleCreate(inputs={"a": 1})
    things = [AIMessage("", response_metadata=metadata), Box(example), urlparse("/a"), SecretStr("s"), Local(1)]
    return {"things": things}


def remember(state, store: BaseStore):
    for number, thing in enumerate(state["things"]):
        store.put(("things",), str(number), thing)
    return {"kinds": [store.get(("things",), str(number)).value for number in range(len(state["things"]))]}


rememberer = line(Collection, remember)
careless = line(Form, begin, end)
nested_careless = line(Form, ("child", careless))
ranged = line(Range, widen)
order, plain_order = line(Order, finish), line(PlainOrder, finish)
basket = line(Basket, finish)
collector = line(Collection, collect)
