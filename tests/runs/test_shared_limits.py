"""What counts against a tenant's queue, its quotas and its token budgets."""

import pytest

from tests.children.support import is_parked
from tests.helpers import ADMIN, User, eventually, ok, refused, said

GRAPHS = """
import asyncio
from chats import Model
from effects import line, record, wait_while_held
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import MessagesState
from threadgate.graph import child_thread

class ReportsLast(Model):
    async def _astream(self, messages, *args, **kwargs):
        if messages[-1].text == "refuse":
            raise RuntimeError
        for _ in range(50):
            yield ChatGenerationChunk(message=AIMessageChunk("word"))
        if messages[-1].text == "break":
            raise RuntimeError
        await self._agenerate(messages)

    async def _agenerate(self, messages, *args, **kwargs):
        record(messages[-1].text, "called")
        await wait_while_held(messages[-1].text)

CACHED = Model(cache=InMemoryCache())

async def ask_cached(state):
    await CACHED.ainvoke("the same question")

async def ask_slow(state):
    await ReportsLast().ainvoke(state["messages"])

async def fan_out(state):
    tag = state["messages"][-1].text
    await asyncio.gather(*(child_thread("steps", str(number), {"tag": tag}) for number in range(3)))

cached, slow, parent = (line(MessagesState, node) for node in (ask_cached, ask_slow, fan_out))
"""
POLICY = """
[tenants.budget.limits]
tokens_per_day = 15
[tenants.concurrent.limits]
concurrent_runs = 2
tenant_concurrent_runs = 3
"""


@pytest.fixture
def start(launch, project):
    graphs = {name: f"./limited.py:{name}" for name in ("cached", "slow", "parent")}
    config = project("chat", "agent", "steps", graphs=graphs, files={"limited.py": GRAPHS, "threadgate.toml": POLICY})
    return lambda **settings: launch(config=config, **settings)


def delay(user):
    return user.post("/runs", json={"assistant_id": "chat", "input": said("later"), "after_seconds": 600})


def block(user):
    ok(User(user.gateway, tenant=user.tenant, permissions=[ADMIN]).put(f"/admin/blocks/users/{user.name}"), 204)


def tokens_of(user):
    (row,) = ok(user.but(permissions=[ADMIN]).get("/usage", params={"user_id": user.name}))
    return row["input_tokens"], row["output_tokens"]


def test_one_user_fills_the_queue_only_for_themselves(start):
    gateway = start(max_waiting_runs_per_tenant=20)
    flooder, colleague = User(gateway), User(gateway)
    assert [delay(flooder).status_code for _ in range(21)] == [200] * 20 + [429]
    assert [delay(colleague).status_code for _ in range(19)] == [200] * 18 + [429]
    block(flooder)
    assert [delay(colleague).status_code for _ in range(3)] == [200, 200, 429]

    first, second = (User(gateway, tenant="concurrent") for _ in range(2))
    assert [delay(user).status_code for user in (first, first, second, second)] == [200, 200, 200, 429]
    block(first)
    ok(delay(second))


@pytest.mark.parametrize("room", [100, 1], ids=["parent running", "parent parked"])
def test_a_parent_and_its_children_count_as_one_run(start, effects, tag, room):
    user = User(start(max_runs_per_process=room), tenant="concurrent")
    with effects.holding(tag):
        parent = user.thread("parent")
        parent.start(said(tag))
        effects.reach(tag, "first", min(room, 3))
        eventually(lambda: room > 1 or is_parked(parent))
        ok(delay(user))
        refused(delay(user), 429, "quota_exceeded")


def test_queued_runs_stop_when_the_budget_is_spent(start, effects, tag):
    user = User(start(), tenant="budget")
    thread = user.thread("agent")
    with effects.holding(tag):
        thread.start({"tag": tag}, assistant_id="steps")
        runs = [thread.start(said("hello")) for _ in range(6)]
    errors = [thread.join(run_id).get("__error__", {}).get("code") for run_id in runs]
    assert errors == [None] * 2 + ["quota_exceeded"] * 4

    other = User(user.gateway, tenant="budget")
    batch = ok(other.post("/runs/batch", json=[{"assistant_id": "agent", "input": said("hello")}] * 20))
    for run in batch:
        ok(other.get(f"/threads/{run['thread_id']}/runs/{run['run_id']}/join"))
    assert tokens_of(other) == (6, 14)


def test_tokens_of_cached_cancelled_and_broken_calls(start, effects, tag):
    gateway = start()
    user = User(gateway)
    for _ in range(3):
        user.thread("cached").wait(said("hello"))
    assert tokens_of(user) == (3, 7)

    for number, (mode, action) in enumerate(
        [("messages-tuple", "interrupt"), ("messages-tuple", "rollback"), ("values", "interrupt")]
    ):
        thread, text = User(gateway).thread("slow"), f"{tag}-{number}-".ljust(200, "x")
        with effects.holding(text):
            run_id = thread.start(said(text), stream_mode=mode)
            effects.reach(text, "called")
            thread.user.post(f"{thread.path}/runs/{run_id}/cancel", params={"wait": 1, "action": action})
        assert tokens_of(thread.user) == (54, 0 if mode == "values" else 50)

    for text, used in (("break", (6, 50)), ("refuse", (0, 0))):
        thread = User(gateway).thread("slow")
        assert thread.stream(said(text), stream_mode="messages-tuple")[-1].name == "error"
        assert tokens_of(thread.user) == used
