import contextlib
import enum
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from effects import line, record
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from langgraph_sdk.runtime import ServerRuntime
from pydantic import BaseModel


class Seen(TypedDict, total=False):
    seen: Any
    tag: str


@dataclass
class Context:
    user_id: str = "nobody"
    thread_id: str = "none"
    model: str = "small"
    api_key: str = ""


async def look(state, config, runtime: Runtime[Context]):
    given = config["configurable"]
    names = (
        "tenant_id",
        "user_id",
        "session_id",
        "thread_id",
        "run_id",
        "request_id",
        "langgraph_auth_user_id",
        "model",
    )
    return {
        "seen": {
            "configurable": {name: given.get(name) for name in names},
            "context": asdict(runtime.context) | {"api_key": len(runtime.context.api_key)},
            "server_user": runtime.server_info.user.identity,
            "metadata_user": config["metadata"].get("user_id"),
        }
    }


class Colour(enum.StrEnum):
    RED = "red"


class Address(BaseModel):
    city: str


@dataclass
class Unlisted:
    """No schema names this class."""

    number: int


class Typed(BaseModel):
    visits: int = 0
    address: Address | None = None
    colour: Any = None
    anything: Any = None
    kinds: list[str] = []


def visit(state: Typed):
    kinds = [type(value).__name__ for value in (state.address, state.colour, state.anything)]
    stored = {"address": Address(city="Oslo"), "colour": Colour.RED, "anything": Unlisted(1)}
    return {"visits": state.visits + 1, "kinds": kinds, **(stored if state.visits == 0 else {})}


@task
def double(tag, number):
    record(tag, "double")
    return 2 * number


@entrypoint()
def functional(given):
    doubled = double(given["tag"], given["number"]).result()
    return {"doubled": doubled, "answer": interrupt("go on?")}


def saying(value):
    return StateGraph(Seen).add_node("say", lambda state: {"seen": value}).add_edge(START, "say")


def from_nothing():
    return saying("nothing")


async def from_config(config):
    if config["configurable"].get("break"):
        raise RuntimeError("the factory's secret")
    return saying([config["configurable"]["user_id"], config["configurable"].get("model")]).compile()


@contextlib.asynccontextmanager
async def from_runtime(config, runtime: ServerRuntime[Context]):
    running = runtime.execution_runtime
    yield saying([runtime.ensure_user().identity, runtime.access_context, running and running.context.model]).compile()
    record(config["configurable"]["thread_id"], runtime.access_context)


whoami = line(Seen, look, context_schema=Context)
typed = line(Typed, visit)
