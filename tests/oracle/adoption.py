"""Begins a thread in an application that uses the stock saver, and has the gateway adopt it."""

import asyncio
import uuid

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command

from tests.oracle.graphs import build
from tests.oracle.ledger import Family, gates_in
from tests.oracle.operations import new_input, wording
from tests.oracle.world import Stuck


async def _run_without_gateway(world, thread_id, family):
    config = {"configurable": {"thread_id": thread_id}}
    async with AsyncPostgresSaver.from_conn_string(world.server.url) as saver:
        graph = build(world.plan.seed, world.server.folder)[world.plan.graph_id].copy({"checkpointer": saver})
        result = await graph.ainvoke(new_input(world), config)
        for _ in range(world.random.choice([0, 1, 1, 2])):
            if not (asked := result.get("__interrupt__")):
                break
            one = min(asked, key=lambda one: str(one.value))
            for shown in gates_in(one.value):
                world.ledger.permit(family, shown, {None})
            world.tell(f"the old application says yes to {one.value}")
            result = await graph.ainvoke(Command(resume={one.id: wording(world, {"value": one.value}, True)}), config)


def adopt(world):
    thread_id, family, owner = str(uuid.uuid4()), Family(adopted=True), world.owner
    family.senders.add(owner.name)  # what is pending in an adopted thread is its owner's request
    asyncio.run(_run_without_gateway(world, thread_id, family))
    for effect in world.new_effects():
        family.effects.append(effect)
        for permit in [one for one in family.permits if one.gate == effect["site"] and not one.used][:1]:
            permit.used = True
    rows = f"thread_id,tenant_id,user_id,graph_id\n{thread_id},{owner.tenant},{owner.name},{world.plan.graph_id}\n"
    (world.server.folder / "owners.csv").write_text(rows)
    status, output = world.server.command("adopt", "owners.csv")
    if status:
        raise Stuck(f"it cannot be adopted: {output[-500:]}")
    thread = world.share(world.register(thread_id, owner, family))
    world.tell(f"{thread.label} is adopted")
    world.ledger.counts["adopted"] += 1
    world.settle(thread)
