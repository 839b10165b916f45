"""`langgraph_sdk.cache`, and the module of LangGraph's own server that it and some projects import."""

from tests.helpers import ADMIN, User, ok

GRAPH = """
import asyncio
from datetime import timedelta
from typing import Any, TypedDict

from langgraph.graph import StateGraph
from langgraph_sdk.cache import cache_get, cache_set, swr
from pydantic import BaseModel

HOUR, INSTANT = timedelta(hours=1), timedelta(microseconds=1)


class Count(BaseModel):
    loads: int


async def write():
    from langgraph_api.cache import cache_set as directly

    await directly("kept", {"pair": (1, 2)})
    await cache_set("brief", 1, ttl=INSTANT)
    await cache_set("large", "old")
    await cache_set("large", "x" * 2**26)


async def read():
    return [await cache_get(key) for key in ("kept", "brief", "large", "unknown")]


async def revalidate():
    loads, gate, seen = 0, asyncio.Event(), []

    async def load():
        nonlocal loads
        loads += 1
        value = Count(loads=loads)
        await gate.wait()
        return value

    async def fail():
        raise OSError

    async def look(loader=load, **options):
        result = await swr("count", loader, model=Count, **options)
        seen.append(f"{result.status} {result.value.loads}")
        await asyncio.sleep(0.01)  # lets a load behind the caller start
        return result

    asyncio.get_running_loop().call_later(0.05, gate.set)
    await asyncio.gather(look(), look())
    await look(fresh_for=HOUR)
    await look()
    await look(fail)
    gate.clear()
    await (await look()).mutate(Count(loads=100))
    gate.set()  # the load that was overtaken ends
    await asyncio.sleep(0.01)
    await (await look(fresh_for=HOUR)).mutate()
    await look(fresh_for=HOUR)
    await look(max_age=INSTANT)
    return seen


class State(TypedDict):
    call: str
    result: Any


async def call(state):
    return {"result": await globals()[state["call"]]()}


graph = StateGraph(State).add_node(call).set_entry_point("call").compile()
"""


def test_graphs_have_the_servers_cache(launch, project):
    # As where LangGraph's own server is installed, and has none of its settings.
    files = {"cached.py": GRAPH, "langgraph_api/__init__.py": "", "langgraph_api/cache.py": "raise KeyError"}
    alice = User(launch(config=project(files=files, graphs={"cached": "./cached.py:graph"})))

    def call(name):
        return ok(alice.post("/runs/wait", json={"assistant_id": "cached", "input": {"call": name}}))["result"]

    call("write")
    assert call("read") == [{"pair": [1, 2]}, None, None, None]
    assert ", ".join(call("revalidate")) == (
        "miss 1, miss 1, fresh 1, stale 1, stale 2, stale 2, fresh 100, fresh 4, expired 5"
    )


def test_entries_are_their_users_own_until_an_erasure(gateway, replica, tag):
    # A tenant of its own, since an erasure by another test would empty its cache.
    alice, bob = User(gateway, tenant=tag), User(gateway, tenant=tag)

    def first_cached(user, value, graph="caches"):
        return user.thread(graph).wait({"note": value})["seen"]

    namesake = User(gateway, alice.name, tenant=f"{tag}-2")
    for user, value in ((alice, "a"), (bob, "b"), (namesake, "c")):
        assert first_cached(user, value) == first_cached(user, "later") == [value] * 3

    approved = alice.thread("caches_when_approved")
    approved.share(bob, "read", "approve")
    approved.wait({"note": "later"})
    assert approved.join(ok(bob.decide(approved.pending()[0]))["run_id"])["seen"] == ["a"] * 3

    ok(User(replica, tenant=tag, permissions=[ADMIN]).delete(f"/admin/users/{alice.name}"))
    assert first_cached(alice, "new") == ["new"] * 3


def test_a_factory_that_builds_for_the_requester_does_not_fill_the_readers_cache(gateway, tag):
    alice, bob = User(gateway, tenant=tag), User(gateway, tenant=tag)
    thread = alice.thread("caching_factory")
    thread.share(bob, "read")
    thread.wait({"note": "ask"}, context={"key": "of alice"})
    thread.by(bob).state()
    assert bob.thread("caching_factory").wait({}, context={"key": "of bob"})["seen"] == "of bob"
