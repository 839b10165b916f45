import operator
from typing import Annotated, Any, TypedDict

from effects import is_held, line, record, wait_while_held
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from pydantic import BaseModel


class Payment(TypedDict, total=False):
    log: Annotated[list[Any], operator.add]
    tag: str
    amount: int
    answer: Any
    paid_as: dict


async def prepare(state):
    return {"log": ["prepared"]}


async def ask(state):
    answer = interrupt({"pay": state.get("amount", 100)})
    if is_held(f"{state['tag']}-ask-fails"):
        raise RuntimeError("failed after the answer")
    return {"answer": answer}


async def pay(state, config, runtime: Runtime):
    tag, given = state["tag"], config["configurable"]
    record(tag, "pay")
    await wait_while_held(tag)
    if is_held(f"{tag}-fails"):
        raise RuntimeError("the bank is down")
    await runtime.store.aput(("payments",), tag, {"amount": state.get("amount")})
    paid_as = {name: given.get(name) for name in ("user_id", "approved_by", "account")}
    return {"log": [f"paid:{state.get('amount', 100)}"], "paid_as": paid_as}


async def tell(state):
    record(state["tag"], "tell")
    return {"log": ["told"]}


async def left(state):
    return {"log": [["left", interrupt("left?")]]}


async def right(state):
    return {"log": [["right", interrupt("right?")]]}


async def two_tools(state):
    for tool in ("one", "two"):
        if interrupt({"tool": tool}):
            record(state["tag"], tool)
    return {"log": ["both"]}


async def clarify(state):
    return {"log": [interrupt("which account?")]}


class Verdict(BaseModel):
    limit: int


async def ask_typed(state):
    return {"answer": interrupt("how much?", response_schema=Verdict).limit}


payment = line(Payment, ask, pay)
pay_then_tell = line(Payment, ask, pay, tell)
pays_in_unsaved_subgraph = line(Payment, ask, ("inner", line(Payment, pay, tell, checkpointer=False)))
gated = line(Payment, prepare, pay, interrupt_before=["pay"])
gated_after = line(Payment, prepare, pay, interrupt_after=["prepare"])
nested = line(Payment, ("child", payment))
nested_gated = line(Payment, ("child", gated))
parallel = (
    StateGraph(Payment)
    .add_node(left)
    .add_node(right)
    .add_node(pay)
    .add_edge(START, "left")
    .add_edge(START, "right")
    .add_edge("left", "pay")
    .add_edge("right", "pay")
    .compile()
)
twice = line(Payment, two_tools)
clarifying = line(Payment, clarify, ask, ("clarify_again", line(Payment, clarify)), pay)
typed_answer = line(Payment, ask_typed)
