"""Lines from retries, task groups, threads and unawaited tasks have the run's ids, and none of its private text."""

import json

import pytest

from tests.helpers import User, eventually, unique
from threadgate.logs.private import PrivateValues
from threadgate.logs.quotes import traceback_of, without_quoted_input

GRAPH = """
import asyncio, logging, multiprocessing.pool, threading, time, urllib.parse
from concurrent.futures import ThreadPoolExecutor
from langchain_core.exceptions import OutputParserException
from langchain_core.output_parsers import JsonOutputParser
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

pool, log = ThreadPoolExecutor(1), logging.getLogger("mine")
daemons = multiprocessing.pool.ThreadPool(1)

def fail(key):
    raise ValueError(f"bad key {key}")

async def call(function, argument):
    function(argument)

async def work(state, config):
    key, parse = config["configurable"]["key"], JsonOutputParser().parse
    match state["how"]:
        case "retry":
            parse(state["text"])
        case "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(call(fail, key))
                group.create_task(call(parse, state["text"]))
        case "caught":
            try:
                parse(state["text"])
            except OutputParserException as error:
                log.warning("no answer: %r", error, extra={"errors": [str(error)]})
        case "task":
            asyncio.create_task(call(fail, key))
        case "callback":
            asyncio.get_running_loop().call_soon(fail, key)
        case "pool":
            pool.submit(log.warning, "using %s", key).result()
        case "future":
            pool.submit(time.sleep, 0.05).add_done_callback(lambda _: fail(key))
        case "daemon":
            daemons.apply(lambda: log.warning("sending %s", key, exc_info=ValueError(key), extra={"to": key}))
        case "later daemon":
            with multiprocessing.pool.ThreadPool(1) as later:
                later.apply(print, [f"sending {key}"])
        case "key":
            log.warning("counted", extra={"uses": {key: 1}})
        case "url":
            fail("/search?" + urllib.parse.urlencode({"key": config["configurable"]["short"]}))
        case "thread":
            thread = threading.Thread(target=fail, args=[key], daemon=True)
            thread.start()
            thread.join()
    await asyncio.sleep(0.01)
    return {}

retry = RetryPolicy(retry_on=OutputParserException, initial_interval=0.001, max_attempts=2, jitter=False)
graph = StateGraph(dict).add_node(work, retry_policy=retry).add_edge(START, "work").compile()
"""


def test_each_has_its_ids_and_no_private_text(launch, project):
    gateway = launch(config=project(graphs={"own": "./own.py:graph"}, files={"own.py": GRAPH}))

    def lines_with(how, sign, **more):
        user, start = User(gateway), len(gateway.logs())
        context = {"key": f"-----BEGIN-----\n{unique('hidden')}\n-----END-----", "short": "a+b/hidden==", **more}
        user.thread("own").wait({"how": how, "text": unique("hidden")}, context=context)
        lines = eventually(lambda: [line for line in gateway.logs()[start:] if sign in json.dumps(line)])
        assert "hidden" not in gateway.log_file.read_text(), how
        return {line["user_id"] and (line["user_id"] == user.name, bool(line["run_id"])) for line in lines}

    for how, sign in [
        ("retry", "Retrying task work"),
        ("group", "bad key [redacted]"),
        ("caught", "OUTPUT_PARSING_FAILURE [redacted]"),
        ("task", "never retrieved"),
        *[("pool", "using [redacted]")] * 2,  # the pool's one thread works for two users
        ("future", "bad key [redacted]"),
        ("key", '{"[redacted]": 1}'),
        ("url", "?key=[redacted]"),
        ("thread", "bad key [redacted]"),
    ]:
        assert lines_with(how, sign) == {(True, True)}, how
    assert lines_with("callback", "ValueError: [withheld]") == {None}
    assert lines_with("daemon", "sending %s") == lines_with("later daemon", '"event": "[withheld]"') == {None}
    assert lines_with("group", "ExceptionGroup: [withheld]", many=list(range(10_001))) == {(True, True)}


FAILING_HANDLER = """
from langgraph_sdk import Auth

auth = Auth()

@auth.authenticate
def anyone(headers):
    return "ann"

@auth.on
async def fail(ctx, value):
    if "hidden" in repr(value):
        raise ValueError(f"cannot judge {value}")
"""


def test_an_auth_handlers_error_has_none_of_the_requests_config(launch, project):
    gateway = launch(config=project("chat", files={"auth.py": FAILING_HANDLER}, auth={"path": "./auth.py:auth"}))
    for path, body in [
        ("/runs/wait", {"assistant_id": "chat"}),
        ("/runs/crons", {"assistant_id": "chat", "schedule": "0 0 * * *"}),
        ("/assistants", {"graph_id": "chat"}),
    ]:
        private = {"context": {"key": unique("hidden")}, "config": {"metadata": {"note": unique("hidden")}}}
        assert User(gateway).post(path, json=body | private).status_code == 500
    eventually(lambda: gateway.log_file.read_text().count("ValueError: cannot judge") == 3)
    assert "hidden-" not in gateway.log_file.read_text()


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (["secret"] * 10_001, "a secret"),
        (["line\n" * 10_001], "a line"),
        (["w" * 1_000_001], "short"),
        (["secret"], "w" * 200_001),
        ([f"wwww{number}" for number in range(1000)], "w" * 1000),
        (["w" * 50_000], "w" * 50_000),
    ],
    ids=["values", "lines", "characters", "text", "near misses", "long comparisons"],
)
def test_text_is_withheld_past_a_bound(values, text):
    assert PrivateValues(values).removed_from(text) == "[withheld]"


def test_a_large_config_within_the_bounds_leaves_ordinary_text_readable():
    values = [unique() for _ in range(9000)]
    assert PrivateValues(values, "a prompt " * 50_000).removed_from(f"bad key {values[7]}.") == "bad key [redacted]."


def test_a_huge_message_is_withheld_without_any_config():
    assert traceback_of(ValueError("\n" * 200_001)) == "ValueError: [withheld]\n"
    assert without_quoted_input(", input_value=" * 20_000) == "[withheld]"
