"""One tenant's flood leaves room for the others."""

import asyncio

from tests.helpers import User, eventually, said, sql, texts
from threadgate.worker.turnstile import Turnstile


async def order_of_passing(arrivals):
    turnstile, passed = Turnstile(), []

    async def arrive(tenant):
        await turnstile.enter(tenant)
        passed.append(tenant)

    await asyncio.gather(*map(arrive, arrivals))
    return "".join(passed)


async def test_a_quiet_tenant_passes_a_flood_and_the_flood_passes_too():
    passed = await order_of_passing("q" + "F" * 60 + "q")
    assert (passed.rindex("q") < 16, passed.count("F")) == (True, 60)


async def test_a_tenant_alone_and_tenants_of_one_size_are_not_held_back():
    for arrivals in ("F" * 60 + "q", "aabbcc" * 20):
        assert await order_of_passing(arrivals) == arrivals


def test_a_full_process_has_room_for_a_tenant_with_no_runs(launch, project, effects, tag):
    gateway = launch(config=project("steps", "chat"), max_runs_per_process=10)
    flooder, quiet = User(gateway, tenant="flooder"), User(gateway, tenant="quiet")
    with effects.holding(tag):
        for _ in range(14):
            flooder.thread("steps").start({"tag": tag})
        effects.reach(tag, "second", times=10)
        assert texts(quiet.thread().wait(said("hi"))) == ["hi", "hi"]
        assert len(sql(gateway.database_url, "SELECT 1 FROM runs WHERE status = 'pending'")) == 4
    eventually(lambda: effects.of(tag).count("third") == 14)
