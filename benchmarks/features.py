"""The remaining features, through HTTP, the Python SDK and the command line."""

import asyncio
import functools
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph_sdk.client import LangGraphClient

from benchmarks.client import User, Users, said, users_of
from benchmarks.meter import percentiles, timed
from benchmarks.project.graphs import chat, words
from benchmarks.rig import COUNT, Rig, benchmark, command_seconds
from threadgate.testing.process import GatewayProcess

SMALL = {"sizes": [2], "times": 1}
_YEARLY = "0 0 1 1 *"
Step = Callable[[Any], Awaitable[object]]


async def _nothing() -> None:
    return


@dataclass(frozen=True)
class Feature:
    """`prepare` is not timed, and makes the argument of the others. The SDK lacks some features."""

    http: Step
    sdk: Step | None = None
    prepare: Callable[[], Awaitable[Any]] = _nothing


@benchmark("features")
@click.option(
    "--size",
    "sizes",
    type=COUNT,
    multiple=True,
    default=[1, 100],
    help="Turns of a thread, kilobytes of a value, and tens of items, assistants, crons or threads. Repeat it.",
)
@click.option("--times", type=COUNT, default=5, help="Samples for each median. A command runs once.")
async def run(rig: Rig, sizes: list[int], times: int) -> None:
    """Approvals, copies, the store, assistants, crons, export, deletion, erasure and the commands."""
    for size in sizes:
        with rig.gateway(max_crons_per_user=10 * size + 2 * times) as gateway:
            async with users_of(gateway) as people, gateway.async_sdk() as sdk:
                user = people.one()
                thread_id, text = await user.converse(size), " ".join(words("value", 200 * size))[: 1000 * size]
                features = _of_threads(user, sdk, thread_id) | _of_approvals(user, sdk, text)
                features |= await _of_collections(user, sdk, text, 10 * size) | _of_erasure(people, 10 * size)
                for name, feature in features.items():
                    medians = {}
                    for way, step in {"http_ms": feature.http, "sdk_ms": feature.sdk}.items():
                        if step:
                            samples = [await timed(step(await feature.prepare())) for _ in range(times)]
                            medians[way] = percentiles(samples)["p50_ms"]
                    rig.report(name, size=size, **medians)
            _commands(rig, gateway, thread_id, size)
        with tempfile.TemporaryDirectory() as folder:
            url, owners = await _stock_threads(rig, 10 * size, Path(folder))
            rig.report("threadgate adopt", size=size, seconds=command_seconds(rig.gateway(url), "adopt", str(owners)))


def _sending(user: User, method: str, path: str, body: Any = None) -> Step:
    """The prepared value fills the path's `{}`."""
    return lambda prepared: user.send(method, path.format(prepared), body)


def _of_threads(user: User, sdk: LangGraphClient, thread_id: str) -> dict[str, Feature]:
    async def copy() -> str:
        return str((await user.json("POST", f"{path}/copy"))["thread_id"])

    path, to, threads = f"/threads/{thread_id}", functools.partial(_sending, user), sdk.threads
    label, turn = {"title": "A chat"}, {"assistant_id": "chat", "input": said()}
    return {
        "turn": Feature(to("POST", "/threads/{}/runs/wait", turn), lambda one: sdk.runs.wait(one, **turn), copy),
        "stateless run": Feature(to("POST", "/runs/wait", turn), lambda _: sdk.runs.wait(None, **turn)),
        "state": Feature(to("GET", f"{path}/state"), lambda _: threads.get_state(thread_id)),
        "history": Feature(to("POST", f"{path}/history", {"limit": 10}), lambda _: threads.get_history(thread_id)),
        "list runs": Feature(to("GET", f"{path}/runs"), lambda _: sdk.runs.list(thread_id)),
        "edit state": Feature(
            to("POST", "/threads/{}/state", {"values": said()}), lambda one: threads.update_state(one, said()), copy
        ),
        "edit metadata": Feature(
            to("PATCH", path, {"metadata": label}), lambda _: threads.update(thread_id, metadata=label)
        ),
        "thread for a task": Feature(to("PUT", "/tasks/order/1")),
        "share": Feature(to("PUT", f"{path}/grants/bob", {"permissions": ["read"]})),
        "copy": Feature(to("POST", f"{path}/copy"), lambda _: threads.copy(thread_id)),
        "export": Feature(to("GET", f"{path}/export")),
        "prune": Feature(
            lambda one: user.send("POST", "/threads/prune", {"thread_ids": [one], "strategy": "keep_latest"}),
            lambda one: threads.prune([one], strategy="keep_latest"),
            copy,
        ),
        "delete": Feature(to("DELETE", "/threads/{}"), threads.delete, copy),
    }


def _of_approvals(user: User, sdk: LangGraphClient, text: str) -> dict[str, Feature]:
    async def pause() -> dict[str, Any]:
        thread_id = await user.new_thread()
        await user.run(thread_id, "payment", {"document": text})
        return dict((await user.json("GET", f"/approvals?thread_id={thread_id}"))[0])

    async def approve(approval: dict[str, Any]) -> None:
        decided = await user.json("POST", f"/approvals/{approval['approval_id']}/decision", {"decision": "approve"})
        await user.send("GET", f"/threads/{approval['thread_id']}/runs/{decided['run_id']}/join")

    def resume(approval: dict[str, Any]) -> Awaitable[object]:
        return sdk.runs.wait(approval["thread_id"], "payment", command={"resume": True})

    return {"approve, and finish the run": Feature(approve, resume, pause)}


async def _of_collections(user: User, sdk: LangGraphClient, text: str, count: int) -> dict[str, Feature]:
    for number in range(count):
        await sdk.store.put_item(["notes"], str(number), {"number": number})
        await sdk.assistants.create("chat", metadata={"number": number})
        await sdk.crons.create("chat", schedule=_YEARLY, input=said())
    to, store, assistants = functools.partial(_sending, user), sdk.store, sdk.assistants
    value, first = {"text": text}, {"number": 0}
    return {
        "store put": Feature(
            to("PUT", "/store/items", {"namespace": ["files"], "key": "a", "value": value}),
            lambda _: store.put_item(["files"], "a", value),
        ),
        "store get": Feature(to("GET", "/store/items?namespace=files&key=a"), lambda _: store.get_item(["files"], "a")),
        "store search": Feature(
            to("POST", "/store/items/search", {"namespace_prefix": ["notes"], "filter": first}),
            lambda _: store.search_items(["notes"], filter=first),
        ),
        "store namespaces": Feature(to("POST", "/store/namespaces", {}), lambda _: store.list_namespaces()),
        "search assistants": Feature(
            to("POST", "/assistants/search", {"metadata": first}), lambda _: assistants.search(metadata=first)
        ),
        "create an assistant": Feature(
            to("POST", "/assistants", {"graph_id": "chat", "context": value}),
            lambda _: assistants.create("chat", context=value),
        ),
        "schemas": Feature(to("GET", "/assistants/chat/schemas"), lambda _: assistants.get_schemas("chat")),
        "search crons": Feature(to("POST", "/runs/crons/search", {}), lambda _: sdk.crons.search()),
        "create a cron": Feature(
            to("POST", "/runs/crons", {"assistant_id": "chat", "schedule": _YEARLY, "input": said()}),
            lambda _: sdk.crons.create("chat", schedule=_YEARLY, input=said()),
        ),
    }


def _of_erasure(people: Users, threads: int) -> dict[str, Feature]:
    async def fill() -> None:
        if not await leaver.json("POST", "/threads/count", {}):
            original = await leaver.converse(1)
            for _ in range(threads - 1):
                await leaver.send("POST", f"/threads/{original}/copy")

    leaver, admin = people.one("leaver"), people.one("admin", permissions="tenant:admin")
    return {
        "export a user": Feature(_sending(leaver, "GET", "/export"), prepare=fill),
        "erase a user": Feature(_sending(admin, "DELETE", "/admin/users/leaver"), prepare=fill),
    }


def _commands(rig: Rig, gateway: GatewayProcess, thread_id: str, size: int) -> None:
    token = ["token", "--user", "alice", "--tenant", "acme"]
    for arguments in (
        token,
        ["migrate"],
        ["inspect", thread_id],
        ["export", thread_id],
        ["doctor"],
        ["sweep"],
        ["compact"],
    ):
        rig.report(f"threadgate {arguments[0]}", size=size, seconds=command_seconds(gateway, *arguments))


async def _stock_threads(rig: Rig, count: int, folder: Path) -> tuple[str, Path]:
    """A database that LangGraph's own saver wrote, and the file of its threads' owners."""
    url, thread_ids = rig.new_database(), [str(uuid.uuid4()) for _ in range(count)]
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
        graph = chat.builder.compile(saver)
        for thread_id in thread_ids:
            await graph.ainvoke(said(), {"configurable": {"thread_id": thread_id}})
    lines = ["thread_id,tenant_id,user_id,graph_id", *(f"{thread_id},acme,alice,chat" for thread_id in thread_ids)]
    await asyncio.to_thread((folder / "owners.csv").write_text, "\n".join(lines))
    return url, folder / "owners.csv"
