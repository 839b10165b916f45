"""Approvals beside the other things that a graph can hold."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypedDict

from effects import is_held, line, record, wait_while_held
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel
from langgraph.errors import GraphInterrupt
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from payments import Payment, ask, clarify, gated, pay, prepare
from pydantic import BaseModel, Field

from threadgate.graph import child_thread, once


class Request(Payment, total=False):
    request: Any
    seen: Any


def graph_of(*edges, cache=None, **nodes):
    """Each node is a function, or a function and its options."""
    builder = StateGraph(Request)
    for name, node in nodes.items():
        function, options = node if isinstance(node, tuple) else (node, {})
        builder.add_node(name, function, **options)
    for start, end in edges:
        builder.add_edge(start, end)
    return builder.compile(cache=cache)


def asking(name):
    return lambda state: {"log": [[name, interrupt(name)]]}


def paying(name):
    return lambda state, config: record(state["tag"], f"{name}:{config['configurable'].get('approved_by')}")


async def ask_as_told(state):
    interrupt(state["request"])


async def hand_to_payment(state):
    await child_thread("transfer", "worker", {"tag": f"{state['tag']}-child"})


async def hand_to_question(state):
    return {"seen": (await child_thread("question_then_pay", "worker", {"tag": state["tag"]}))["paid_as"]}


async def recall(state, config, runtime: Runtime):
    record(state["tag"], "recall")
    item = await runtime.store.aget(("notes",), "note")
    return {"seen": [item and item.value["text"], config["configurable"].get("api_key")]}


async def fail(state):
    raise RuntimeError("the first bank is down")


async def ask_after_failure(state):
    interrupt("use the second bank?")
    return Command(goto="pay")


class Ledger(TypedDict):
    tag: str
    amounts: Annotated[list, DeltaChannel(lambda items, writes: [*items, *(one for many in writes for one in many)])]


def ask_about_last(state):
    interrupt(state["amounts"][-1])
    return {"amounts": ["ok"]}


def pay_ledger(state):
    record(state["tag"], ",".join(map(str, state["amounts"])))


bookkeeper = line(Ledger, ask_about_last, pay_ledger, checkpointer=True)


async def book(state):
    await bookkeeper.ainvoke(state)


def book_blocking(state):
    bookkeeper.invoke(state)


def book_each(state):
    node, *amounts = state["request"]
    return [Send(node, {"tag": state["tag"], "amounts": [one]}) for one in amounts]


def calls_of(*names):
    def call_tools(state):
        tag = state["messages"][-1].text
        return {
            "messages": [AIMessage("", tool_calls=[{"name": one, "args": {"tag": tag}, "id": one} for one in names])]
        }

    return call_tools


@tool
async def x(tag: str) -> str:
    """Asks after y has."""
    await asyncio.sleep(0.02)
    answer = interrupt("x?")
    record(tag, "x")
    return f"x got {answer}"


@tool
def y(tag: str) -> str:
    """Asks at once."""
    answer = interrupt("y?")
    record(tag, "y")
    return f"y got {answer}"


@tool
async def ungated(tag: str) -> str:
    """Asks nobody."""
    record(tag, "ungated")
    return "done"


@tool
async def double(number: int) -> int:
    """Asks nobody."""
    return 2 * number


async def use_tools_twice(state):
    results = []
    for numbers in ((1, 2), (3, 4), (3, 4)):
        calls = [{"name": "double", "args": {"number": one}, "id": f"call_{i}"} for i, one in enumerate(numbers)]
        answered = await ToolNode([double]).ainvoke({"messages": [AIMessage("", tool_calls=calls)]})
        results += [int(message.text) for message in answered["messages"]]
    return {"seen": results}


def in_own_thread(state, config):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(STOPS_BEFORE_PAY.invoke, state, config).result()


async def wait_for_release(state):
    record(state["tag"], "waiting")
    await wait_while_held(f"{state['tag']}-waiting")


async def pay_from_metadata(state, config):
    record(state["tag"], config["metadata"]["account"])


class Name(BaseModel):
    name: str = Field(pattern=r"^\p{L}+$")


async def ask_name(state):
    return {"seen": interrupt("name?", response_schema=Name).name}


async def hand_on(state):
    await child_thread(state["request"], "worker", {"tag": state["tag"], "request": "just_pay"})


async def hand_on_then_clarify(state):
    await hand_on(state)
    interrupt("receipt by mail?")


async def hand_to_two(state):
    await asyncio.gather(hand_on(state), child_thread("question_then_pay", "other", {"tag": f"{state['tag']}-other"}))


async def fail_when_released(state):
    await wait_for_release(state)
    await fail(state)


async def clarify_then_charge(state):
    async def charge():
        record(state["tag"], "charge")
        await fail(state)

    interrupt("which?")
    await once("charge", charge)


@tool
async def pay_in_child(tag: str, amount: int) -> str:
    """All calls use one child."""
    return (await child_thread("payment", "worker", {"tag": tag, "amount": amount}))["log"][-1]


@tool
async def pay_once(tag: str, amount: int) -> str:
    """Has no key for its effect."""

    async def charge():
        return f"paid:{amount}"

    interrupt({"pay": amount})
    return await once("charge", charge)


def call_three_times(state):
    name, tag = state["messages"][-1].text.split()
    calls = [{"name": name, "args": {"tag": tag, "amount": one}, "id": f"call_{one}"} for one in (1, 2, 3)]
    return {"messages": [AIMessage("", tool_calls=calls)]}


async def charge_in_doubt(state):
    async def charge():
        record(state["tag"], "pay")
        if is_held(state["tag"]):
            raise ConnectionError

    await once("charge", charge)


def hand_off(state):
    record(state["tag"], "hand_off")
    return Command(graph=Command.PARENT, goto="notify", update={"amount": 7})


def ask_then_hand_off(state):
    interrupt("hand off?")
    return hand_off(state)


def paying_after(inner):
    return graph_of((START, "inner"), ("inner", "pay"), inner=inner, pay=paying("pay"), notify=lambda state: None)


async def catch_errors(state):
    try:
        await ASKS.ainvoke(state)
    except GraphInterrupt:
        raise
    except Exception:
        record(state["tag"], "caught")


async def gather_errors(state):
    (result,) = await asyncio.gather(ASKS.ainvoke(state), return_exceptions=True)
    if isinstance(result, GraphInterrupt):
        raise result


async def refund(state):
    interrupt("refund?")
    record(state["tag"], "refund")


@tool
def transfer(tag: str) -> str:
    """Runs an agent that hands the conversation on."""
    return line(Request, hand_off).invoke({"tag": tag})


async def pay_slowly(state):
    record(state["tag"], "pay")
    await asyncio.sleep(0.2)


async def gather_subgraphs(state):
    await asyncio.gather(*(line(Request, ("ask", asking(name)), pay_slowly).ainvoke(state) for name in "abc"))


ASKS = line(Request, ask)
STOPS_BEFORE_PAY = line(Request, ("pay", paying("pay")), interrupt_before=["pay"])
HIDDEN = {"gated": gated}


@tool
async def delegate(tag: str) -> str:
    """Runs a subgraph that LangGraph cannot discover."""
    try:
        return (await HIDDEN["gated"].ainvoke({"tag": tag}))["log"][-1]
    finally:
        record(tag, "left")
        await wait_while_held(f"{tag}-left")


@task
async def quick(tag, number):
    record(tag, f"task-{number}")
    while number == 80 and is_held(tag):
        await asyncio.sleep(0.02)


@entrypoint()
async def many_tasks(given: dict):
    for number in range(given.get("count", 100)):
        await quick(given["tag"], number)
        await asyncio.sleep(given.get("pause", 0))
    return "done"


ask_question_pay = line(Request, ask, clarify, pay)
question_then_pay = line(Request, clarify, pay)
question_beside = graph_of(
    (START, "ask"), (START, "clarify"), (["ask", "clarify"], "pay"), ask=ask, clarify=clarify, pay=pay
)
pays_after_child = line(Request, hand_to_payment, pay)
approves_child = line(Request, ask, hand_to_question)
deferred = (
    StateGraph(Request)
    .add_node(prepare)
    .add_node(ask)
    .add_node("chat", lambda state: {"log": ["chatted"]})
    .add_node(pay, defer=True)
    .add_conditional_edges(START, lambda state: "chat" if state.get("request") else "prepare")
    .add_edge("prepare", "ask")
    .add_edge("prepare", "pay")
    .compile()
)
asks_as_told = line(Request, ask_as_told, pay)
CACHED = {"cache_policy": CachePolicy()}
cached_gate = graph_of((START, "ask"), ("ask", "pay"), cache=InMemoryCache(), ask=(ask, CACHED), pay=pay)
cached_memory = graph_of((START, "recall"), cache=InMemoryCache(), recall=(recall, CACHED))
ask_then_recall = line(Request, ask, recall)
handled = graph_of(
    (START, "fail"), fail=(fail, {"error_handler": ask_after_failure, "destinations": ("pay",)}), pay=pay
)
two_branches = graph_of(
    *((START, "a"), (START, "b"), ("a", "pay_a"), ("b", "pay_b"), ("pay_a", "total"), ("pay_b", "total")),
    a=asking("a"),
    b=asking("b"),
    pay_a=paying("a"),
    pay_b=paying("b"),
    total=paying("total"),
)
nested_branches = line(Request, ("inner", two_branches), pay)
tool_node = line(MessagesState, ("call", calls_of("x", "y", "ungated")), ("tools", ToolNode([x, y, ungated])))
hidden_breakpoint = line(MessagesState, ("call", calls_of("delegate")), ("tools", ToolNode([delegate])))
tools_twice = line(Request, use_tools_twice)
waits_then_asks = line(Request, wait_for_release, ask, pay)
remembering_subgraph = line(Request, ("inner", line(Request, ask, pay, checkpointer=True)))
remembering_in_parallel = (
    StateGraph(Request).add_node(book).add_node(book_blocking).add_conditional_edges(START, book_each).compile()
)
stateless_subgraph = line(Request, ("inner", line(Request, prepare, checkpointer=False)), ask)
subgraph_in_thread = graph_of((START, "call"), (START, "clarify"), call=in_own_thread, clarify=clarify)
pays_from_metadata = line(Request, ask, clarify, pay_from_metadata)
finished_beside = graph_of((START, "done"), (START, "ask"), done=paying("done"), ask=ask, other=paying("other"))
waits_beside = graph_of(
    (START, "a"), (START, "b"), a=line(Request, ask, pay), b=line(Request, ("ask", asking("b")), ("pay", paying("b")))
)
letters_only = line(Request, ask_name)
just_pay = line(Request, pay)
RETRIED = {"retry_policy": RetryPolicy(initial_interval=0.01, jitter=False)}
relays = graph_of((START, "hand_on"), hand_on=(hand_on, RETRIED))
retries_child = graph_of((START, "ask"), ("ask", "hand_on"), ask=ask, hand_on=(hand_on, RETRIED))
child_then_question = line(Request, ask, hand_on_then_clarify)
two_children = line(Request, ask, hand_to_two)
fails_beside_child = graph_of(
    (START, "ask"), ("ask", "hand_on"), ("ask", "fail"), ask=ask, hand_on=hand_on, fail=fail_when_released
)
doubt_in_question = line(Request, clarify_then_charge)
three_calls = line(MessagesState, call_three_times, ("tools", ToolNode([pay_in_child, pay_once])))
retries_charge = graph_of((START, "charge"), charge=(charge_in_doubt, RETRIED))
BESIDE = (START, "check"), (START, "first")
hands_off_beside = paying_after(graph_of(*BESIDE, check=asking("check"), first=hand_off))
hands_off_later = paying_after(
    graph_of(*BESIDE, ("first", "then"), check=asking("check"), first=prepare, then=hand_off)
)
hands_off_when_approved = paying_after(graph_of(*BESIDE, check=asking("check"), first=ask_then_hand_off))
hands_off_at_breakpoint = paying_after(line(Request, hand_off, interrupt_after=["hand_off"]))
catches_errors, gathers_errors = paying_after(catch_errors), paying_after(gather_errors)
refunds_beside = graph_of((START, "fail"), (START, "b"), fail=(fail, {"error_handler": refund}), b=asking("b"))
transfers_beside = (
    StateGraph(MessagesState)
    .add_sequence([("call", calls_of("transfer", "y")), ("tools", ToolNode([transfer, y]))])
    .add_node("notify", lambda state: None)
    .add_edge(START, "call")
    .compile()
)
gathers_subgraphs = line(Request, gather_subgraphs)
timed_tools = (
    StateGraph(MessagesState)
    .add_node("call", calls_of("x", "ungated"))
    .add_node("tools", ToolNode([x, ungated]), timeout=60)
    .add_edge(START, "call")
    .add_edge("call", "tools")
    .compile()
)
