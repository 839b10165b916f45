"""What a client sends as config, and what a library quotes of a conversation, stay out of the log."""

import json

import pytest

from tests.helpers import User, eventually, ok, refused, said, unique
from tests.logs.test_logs import IDS, lines_of
from threadgate.logs.private import PrivateValues

GRAPHS = """
import logging, structlog
from anthropic import Anthropic
from effects import line
from langchain_core.output_parsers import JsonOutputParser
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel, field_validator

def tell(state, config):
    given = [config["configurable"]["sent"], config["metadata"]["label"], config["tags"]]
    logging.getLogger("mine").info("told %s", given)
    structlog.get_logger().info("told", given=given)
    structlog.get_logger().info("encoded", headers=[(b"label", given[1].encode() + b"\\xff")])
    structlog.get_logger().info("named", **{given[1]: 1})
    logging.getLogger("mine").info("named", extra={given[1]: 1})
    print("told", *given)
    raise ValueError(given)

def make(config):
    if "sent" in config["configurable"]:
        raise ValueError(f"cannot reach {config['configurable']['sent']}")
    return telling

class Order(BaseModel):
    text: str
    how: str
    amount: int = 0

def spoil(state):
    match state.how:
        case "state":
            return {"amount": state.text}
        case "wrapped":
            try:
                Order(text="", how="", amount=state.text)
            except ValueError as error:
                raise RuntimeError(f"no order: {error}") from None
        case "parser":
            JsonOutputParser().parse(state.text)
    return state.text

def read(state):
    return {}

class Bank(BaseModel):
    url: str

    @field_validator("url")
    def _known(url):
        raise ValueError(f"{url} is no bank")

def call(state):
    import httpx2
    logging.getLogger("mine").debug("calling")
    structlog.get_logger().debug("calling")
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json={})))
    body = {"messages": [state["messages"][0].text]}
    Anthropic(api_key="none", base_url="http://127.0.0.1", http_client=client).post("/", body=body, cast_to=object)

telling, spoiling, calling = line(MessagesState, tell), line(Order, spoil, read), line(MessagesState, call)
banking = line(MessagesState, read, context_schema=Bank)
"""


@pytest.fixture
def user(launch, project):
    graphs = {name: f"./own.py:{name}" for name in ("telling", "make", "spoiling", "calling", "banking")}
    return User(launch(config=project(graphs=graphs, files={"own.py": GRAPHS}), log_level="debug"))


def test_no_value_of_a_config_is_logged_whatever_its_name(user):
    sent = {"url": unique(), "pin": "z9z9", "account": 12345678901, "pem": [f"{unique()}\n{unique()}"]}
    label, tag = unique(), unique()
    config = {"configurable": {"sent": sent}, "metadata": {"label": label}, "tags": [tag]}
    _, lines = lines_of(user.gateway, user.thread("telling"), said("hi"), config=config)
    assert len([line for line in lines if line["event"].startswith("told")]) == 3
    assert [line["headers"] for line in lines if line["event"] == "encoded"] == [[["label", "[redacted]\\xff"]]]
    assert [line.get("[redacted]") for line in lines if line["event"] == "named"] == [1, 1]
    log = user.gateway.log_file.read_text()
    assert [
        one for one in (sent["url"], "z9z9", "12345678901", *sent["pem"][0].split(), label, tag) if one in log
    ] == []


def test_a_failing_factory_logs_no_value_outside_a_run(user):
    value = unique()
    assistant = ok(user.post("/assistants", json={"graph_id": "make", "context": {"sent": value}}))
    refused(user.get(f"/assistants/{assistant['assistant_id']}/schemas"), 409)
    (line,) = user.gateway.logs(event="graph_description_failed")
    assert "cannot reach [redacted]" in line["exception"]


def test_a_refused_context_is_not_quoted(user):
    value = unique()
    detail = refused(user.thread("banking").send(said("hi"), context={"url": value}), 422)
    assert "url: [redacted] is no bank" in detail


def test_a_client_cannot_blank_the_gateways_own_fields(gateway, alice):
    thread = alice.but(session="session-1").thread("agent")
    own = [thread.id, alice.name, "acme", "session-1", "request-1", "run_finished", "success", "info", "model", "agent"]
    body = {"config": {"configurable": {"cache_keys": own}}, "headers": {"X-Request-ID": "request-1"}}
    _, lines = lines_of(gateway, thread, said("hi"), **body)
    assert {tuple(line[key] for key in IDS[:4]) for line in lines} == {("acme", alice.name, "session-1", thread.id)}
    assert "redacted" not in json.dumps(lines)


def test_a_librarys_error_names_the_fault_and_not_the_words(user):
    faults = {"state": "int_parsing", "wrapped": "int_parsing", "parser": "OUTPUT_PARSING", "update": "RETURN_VALUE"}
    for how, fault in faults.items():
        words = unique()
        _, lines = lines_of(user.gateway, user.thread("spoiling"), {"how": how, "text": words})
        assert fault in json.dumps(lines)
        assert words not in user.gateway.log_file.read_text()


def test_the_debug_level_is_for_the_projects_own_code(user):
    words = unique()
    assert "__error__" not in user.thread("calling").wait(said(words))
    eventually(lambda: user.gateway.logs(event="run_finished"))
    assert [line["event"] for line in user.gateway.logs(level="debug")] == ["calling", "calling"]
    assert words not in user.gateway.log_file.read_text()


def test_a_task_gets_a_line(gateway, alice, tag):
    _, lines = lines_of(gateway, alice.thread("functional"), {"tag": tag, "number": 1})
    steps = [(line["node"], line["outcome"], line["user_id"]) for line in lines if line["event"] == "node_finished"]
    assert steps == [("double", "ok", alice.name), ("functional", "interrupted", alice.name)]


@pytest.mark.parametrize(
    ("values", "text", "logged"),
    [
        (["abcdefgh", "efghijkl"], "<abcdefghijkl>", "<[redacted]>"),
        (["password", "redacted"], "password", "[redacted]"),
        (["fast"], "fast breakfast", "[redacted] breakfast"),
        (["en", "", 1, True, None], "en 1 True None", "en 1 True None"),
        (['blåbær "x"'], json.dumps('blåbær "x"'), '"[redacted]"'),
    ],
)
def test_how_values_are_found_in_text(values, text, logged):
    assert PrivateValues(values).removed_from(text) == logged
