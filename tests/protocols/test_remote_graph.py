import uuid

import pytest
from langgraph.graph import MessagesState
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph.types import Command, interrupt
from langgraph_sdk import get_sync_client

from tests.helpers import CLERK, said, texts, unique
from tests.protocols.support import around


@pytest.fixture(scope="module")
def remote(gateway):
    with get_sync_client(url=gateway.url, api_key=gateway.token(unique())) as client:
        yield lambda graph_id: RemoteGraph(graph_id, sync_client=client)


@pytest.fixture
def config():
    return {"configurable": {"thread_id": str(uuid.uuid4())}}


def test_invoke_stream_and_get_graph(remote, config, tag):
    assert texts(remote("chat").invoke(said("no thread"))) == ["no thread", "no thread"]
    steps = remote("nested_steps")
    parts = list(steps.stream({"tag": tag}, config, stream_mode=["updates", "custom"], subgraphs=True))
    assert [(len(namespace), *data) for namespace, _, data in parts] == [
        *((1, name) for name in ("first", "at", "second", "third")),
        (0, "child"),
    ]
    assert list(steps.get_graph().nodes) == ["__start__", "child", "__end__"]
    assert "child:second" in steps.get_graph(xray=True).nodes
    with pytest.raises(RemoteException, match="ValueError"):
        remote("odd").invoke({"how": "raise"})
    with pytest.raises(Exception, match="UUID"):
        steps.invoke({"tag": tag}, {"configurable": {"thread_id": "1"}})


def test_state_history_and_forks(remote, config, tag):
    steps = remote("steps")
    result = steps.invoke({"tag": tag}, config)
    history = list(steps.get_state_history(config))
    assert steps.get_state(config).values == history[0].values == result
    assert [state.next for state in history] == [(), ("third",), ("second",), ("first",), ("__start__",)]
    assert [state.next for state in steps.get_state_history(config, before=history[1].config, limit=1)] == [("second",)]
    fork = steps.update_state(history[2].config, {"log": ["edited"]}, as_node="second")
    assert steps.get_state(fork).next == ("third",)
    assert steps.invoke(None, fork)["log"] == [f"first:{tag}", "edited", f"third:{tag}"]


async def test_an_interrupt_and_its_answer_with_the_async_client(gateway, config, tag):
    payment = RemoteGraph("payment", url=gateway.url, api_key=gateway.token(unique()))
    async with payment.client:
        await payment.ainvoke({"tag": tag}, config)
        (task,) = (await payment.aget_state(config)).tasks
        assert task.name == "ask"
        updates = [update async for update in payment.astream(Command(resume="yes"), config, stream_mode="updates")]
        assert updates[0] == {"ask": {"answer": "yes"}}
        await payment.aupdate_state(config, {"amount": 7})
        assert (await anext(payment.aget_state_history(config))).values["amount"] == 7
        assert "pay" in (await payment.aget_graph()).nodes


def test_as_a_subgraph_it_streams_tokens_to_its_parent(remote, config, tag):
    parent = around(remote("tokens"), MessagesState)
    parts = list(parent.stream(said(tag), config, stream_mode="messages", subgraphs=True))
    assert parts[0][1][0]["content"] == "w0 "
    assert parent.get_state(config).values["messages"][-1].content == "".join(f"w{number} " for number in range(20))


def test_as_a_subgraph_it_pauses_its_parent_and_is_resumed_through_it(remote, config, effects, tag):
    parent = around(remote("payment"), dict)
    (pause,) = parent.invoke({"tag": tag}, config)["__interrupt__"]
    assert (pause.value, effects.of(tag)) == ({"pay": 100}, [])
    assert parent.invoke(Command(resume={pause.id: "yes"}), config)["answer"] == "yes"
    assert effects.of(tag) == ["pay"]


def test_a_parent_graph_cannot_approve_for_a_caller_who_may_not(gateway, config, effects, tag):
    with get_sync_client(url=gateway.url, api_key=gateway.token(unique(), permissions=CLERK)) as client:
        parent = around(RemoteGraph("payment", sync_client=client), dict)
        (pause,) = parent.invoke({"tag": tag}, config)["__interrupt__"]
        with pytest.raises(Exception, match="thread:approve"):
            parent.invoke(Command(resume={pause.id: True}), config)
    assert effects.of(tag) == []


def test_an_answer_to_the_parent_s_own_interrupt_is_not_for_the_remote_graph(remote, config):
    parent = around(lambda state: remote("chat").invoke(said(interrupt("what?"))), dict)
    (pause,) = parent.invoke({}, config)["__interrupt__"]
    assert texts(parent.invoke(Command(resume={pause.id: "this"}), config)) == ["this", "this"]
