"""`threadgate adopt` on a database that the stock saver wrote."""

import re
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command
from langgraph_sdk import get_sync_client

from tests import commands
from tests.helpers import PROJECT, Thread, User, ok, refused, said, sql, texts
from tests.lifecycle import settings_of
from threadgate.adoption.owners_file import read_claims
from threadgate.errors import StartupError

HEADER = "thread_id,tenant_id,user_id,graph_id\n"
HEX_ID = uuid.UUID(int=0xABC).hex
ORPHAN = str(uuid.UUID(int=1))


async def write_stock_threads(url, tag):
    import chats
    import payments

    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()

        async def run(graph, thread_id, given, **options):
            config = {"configurable": {"thread_id": thread_id, "graph_id": "anything", "bank_pin": "pin-4711"}}
            await graph.copy({"checkpointer": saver}).ainvoke(given, config, **options)

        for thread_id in ("007", HEX_ID, ORPHAN, "a/b"):
            await run(chats.chat, thread_id, said("before"))
        await run(payments.payment, "asks", {"tag": tag, "amount": 7})
        await run(payments.nested, "nested", {"tag": tag})
        await run(payments.gated, "gated", {"tag": tag})
        await run(payments.payment, "halted", {"tag": tag}, interrupt_before=["pay"])
        await run(payments.payment, "halted", Command(resume=True), interrupt_before=["pay"])
        await run(payments.parallel, "half", {"tag": tag})
        state = await payments.parallel.copy({"checkpointer": saver}).aget_state(
            {"configurable": {"thread_id": "half"}}
        )
        await run(payments.parallel, "half", Command(resume={state.tasks[0].interrupts[0].id: "yes"}))


async def test_a_stock_database_is_taken_over(gateway, launch, new_database, project, effects, tag, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    url = new_database()
    await write_stock_threads(url, tag)
    graphs = {"007": "chat", HEX_ID: "chat", "asks": "transfer", "nested": "nested", "gated": "gated"}
    graphs |= {"halted": "payment", "half": "parallel"}
    policy = '[graphs.transfer]\nreviewers = ["finance"]\n[retention]\nidle_days = 1'
    config = project(*graphs.values(), files={"threadgate.toml": policy})
    rows = "".join(f"{thread_id},acme,zoë,{graph_id}\n" for thread_id, graph_id in graphs.items())

    def adopt(text, *options, **more):
        (config.parent / "owners.csv").write_text(HEADER + text)
        settings = settings_of(gateway) | {"database_url": url} | more
        return commands.run(config.parent, "adopt", "owners.csv", *options, **settings)

    status, output = adopt(rows, "--dry-run")
    assert status == 0, output
    assert "Would adopt 7 threads, 5 of them paused.\nNot in the file, and so unreachable: 2." in output
    status, output = adopt(
        "7,acme,a,chat\n007,acme,a,chat\n007,acme,b,chat\nasks,acme,a,gated\na/b,acme,a,chat\ngated,acme,a,gone\n"
    )
    assert status == 1
    causes = {2: "leading zeros", 4: "line 3 says", 5: "paused in a node", 6: "URL's path", 7: "no graph named"}
    assert all(re.search(f"line {line}: .*{cause}", output) for line, cause in causes.items()), output
    assert "line 2: the settings do not allow the tenant 'acme'" in adopt(rows, fixed_tenant="Acme")[1]
    assert "no PostgresSaver tables" in adopt(rows, database_schema="elsewhere")[1]
    assert sql(url, "SELECT to_regclass('threads') AS made") == [{"made": None}]

    sql(url, 'UPDATE checkpoints SET checkpoint = checkpoint || \'{"ts": "2020-01-01T00:00:00+00:00"}\'')
    assert "Adopted 7 threads, 5 of them paused." in adopt(rows)[1]
    assert "Adopted 0 threads, 0 of them paused.\nAlready adopted: 7." in adopt(rows)[1]
    assert "already has another owner" in adopt("007,acme,mallory,chat\n")[1]
    sweep = commands.run(config.parent, "sweep", database_url=url, sweep_grace_seconds="0")
    assert "Deleted 0 threads" in sweep[1]  # their time starts with their adoption

    server = launch(config=config, url=url)
    zoe, reviewer = User(server, "zoë"), User(server, roles=["finance"])
    threads = {thread_id: Thread(zoe, thread_id, graph_id) for thread_id, graph_id in graphs.items()}
    assert ok(zoe.post("/threads/count", json={})) == 7
    for thread_id in ("007", HEX_ID):
        assert threads[thread_id].get()["created_at"].startswith("2020-01-01")
        assert texts(threads[thread_id].wait(said("after")))[-1] == "before | after"
        assert User(server).get(threads[thread_id].path).status_code in (404, 422)
    assert "pin-4711" not in str([threads["007"].history(), threads["nested"].state(subgraphs=True)])
    assert threads["007"].history(metadata={"bank_pin": "pin-4711"}) == []
    assert sql(url, "SELECT 1 FROM checkpoints WHERE thread_id = '007' AND metadata ->> 'bank_pin' = 'pin-4711'")
    refused(zoe.get(f"/threads/{ORPHAN}"), 404)
    refused(zoe.post("/threads", json={"thread_id": ORPHAN}), 409)

    pending = {approval["thread_id"]: approval for approval in zoe.inbox(status="pending")}
    assert {name: (one["kind"], one["node"]) for name, one in pending.items()} == {
        "asks": ("interrupt", "ask"),
        "nested": ("interrupt", "ask"),
        "gated": ("breakpoint", "pay"),
        "halted": ("retry", "pay"),
        "half": ("interrupt", "right"),
    }
    assert pending["asks"]["value"] == {"pay": 7}
    refused(zoe.decide(pending["asks"]), 403)
    refused(threads["asks"].send(assistant_id="payment"), 403)
    assert effects.of(tag) == []
    for thread_id, approval in pending.items():
        ok((reviewer if thread_id == "asks" else zoe).decide(approval))
        thread = threads[thread_id]
        assert thread.join(thread.runs()[0]["run_id"])["paid_as"]["user_id"] == "zoë"
    assert effects.of(tag) == ["pay"] * 5


@pytest.mark.parametrize(
    "saved",
    [
        (HEADER + "007,acme,zoë,chat").encode(),
        "sep=;\r\nThread ID;Tenant ID;User ID;Graph ID;;\r\n007;acme;zoë;chat;;\r\n;;;;;\r\n".encode("utf-8-sig"),
        "Owners, as of May\n\nnote\tgraph\tuser\ttenant\tthread\na, b\tchat\tzoë\tacme\t007\n".encode("utf-16"),
        '"threadId", "tenantId", "userId", "graphId"\r"007", " acme", "zoë\xa0", "chat"\r'.encode(),
    ],
)
def test_the_file_is_read_as_spreadsheets_save_it(tmp_path, saved):
    (tmp_path / "owners.csv").write_bytes(saved)
    (claim,), problems = read_claims(tmp_path / "owners.csv")
    assert (claim.thread_id, claim.owner, claim.graph_id, problems) == ("007", ("acme", "zoë"), "chat", [])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ((HEADER + "t,acme,zoë,chat\n").encode("cp1252"), "CSV UTF-8"),
        (b"t,acme,zoe,chat\n", "no header row"),
        (b"thread,user,user_id,tenant,graph\n", "two columns for the user"),
        ((HEADER + "t,acme,1.08E+20,chat\n").encode(), "saved as a number"),
        *[
            ((HEADER + f"t,{owner},chat\n").encode(), "missing value")
            for cell in ("NULL", "\\N", "None", "nan", "<NA>", "#N/A", "#REF!", "#NV", "(null)", "-", "undefined")
            for owner in (f"acme,{cell}", f"{cell},zoe")
        ],
        ((HEADER + "t,acme,=B2,chat\n").encode(), "formula"),
        ((HEADER + "t,acme,'00042,chat\n").encode(), "quote"),
        ((HEADER + "t,acme,,chat\n").encode(), "the user is empty"),
        ((HEADER + "t,acme,Doe, Jane,chat\n").encode(), "more cells than the header"),
    ],
)
def test_a_file_that_could_name_the_wrong_owner_is_refused(tmp_path, saved, cause):
    (tmp_path / "owners.csv").write_bytes(saved)
    try:
        claims, ((_, problem),) = read_claims(tmp_path / "owners.csv")
    except StartupError as error:
        claims, problem = [], str(error)
    assert claims == []
    assert cause in problem


@pytest.mark.parametrize(("cell", "user"), [('="00042"', "00042"), ('"=""00042"""', "00042"), ('="nan"', "nan")])
def test_a_cell_that_is_marked_as_text_is_taken_as_written(tmp_path, cell, user):
    (tmp_path / "owners.csv").write_text(f"{HEADER}t,acme,{cell},chat\n")
    (claim,), problems = read_claims(tmp_path / "owners.csv")
    assert (claim.user_id, problems) == (user, [])


def test_the_manuals_way_to_bring_in_a_message_history(alice):
    manual = (Path(__file__).parents[2] / "docs/adoption.md").read_text()
    call = {"name": "send", "args": {"tag": "x"}, "id": "call-1"}
    messages = [HumanMessage("hi"), AIMessage("", tool_calls=[call]), ToolMessage("sent", tool_call_id="call-1")]
    names = {"history": SimpleNamespace(messages=[*messages, AIMessage("done")])}
    with get_sync_client(url=alice.gateway.url, headers=alice.gateway.headers(alice.name), api_key=None) as client:
        names["client"] = client
        exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    thread = Thread(alice, names["thread"]["thread_id"], "agent")
    assert thread.get()["status"] == "idle"
    assert texts(thread.wait(said("and now?"))) == ["hi", "", "sent", "done", "and now?", "I heard and now?"]
