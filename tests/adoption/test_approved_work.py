"""The gate also holds for work that was approved before a thread was adopted."""

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command

from tests import commands
from tests.helpers import CLERK, PROJECT, Thread, User
from tests.lifecycle import settings_of


async def test_work_that_was_approved_before_adoption_cannot_be_replayed(
    gateway, launch, new_database, project, effects, tag, monkeypatch
):
    monkeypatch.syspath_prepend(PROJECT)
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    import payments
    from langgraph.store.memory import InMemoryStore

    url = new_database()
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
        graph = payments.payment.copy({"checkpointer": saver, "store": InMemoryStore()})
        for given in ({"tag": tag}, Command(resume=True)):
            await graph.ainvoke(given, {"configurable": {"thread_id": "paid"}})
    files = {
        "threadgate.toml": '[graphs.transfer]\nreviewers = ["finance"]\n',
        "owners.csv": "thread_id,tenant_id,user_id,graph_id\npaid,acme,clerk,transfer\n",
    }
    config = project("transfer", files=files)
    status, output = commands.run(config.parent, "adopt", "owners.csv", **settings_of(gateway) | {"database_url": url})
    assert status == 0, output

    thread = Thread(User(launch(config=config, url=url), "clerk", permissions=CLERK), "paid", "transfer")
    (before_paying,) = [state for state in thread.history() if state["next"] == ["pay"]]
    for _ in range(3):
        thread.send(checkpoint=before_paying["checkpoint"])
    assert effects.of(tag) == ["pay"]
