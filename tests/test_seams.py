"""The promises, where two features meet."""

import uuid

import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command
from langgraph_sdk import get_sync_client
from langgraph_sdk.errors import ConflictError

from tests import commands
from tests.approvals.support import copy_of
from tests.children.support import children_of, is_parked
from tests.helpers import (
    ADMIN,
    APPROVE,
    CLERK,
    PROJECT,
    Thread,
    User,
    eventually,
    ok,
    refused,
    said,
    sql,
    tables_holding,
    unique,
)
from tests.lifecycle import settings_of
from tests.protocols.support import around
from tests.webhooks.conftest import receiver  # noqa: F401
from tests.webhooks.support import SECRET


@pytest.fixture
def office(gateway):
    """A clerk, a reviewer and an administrator of one new tenant."""
    tenant = unique()
    claims = {"permissions": [*CLERK, "thread:delete"]}, {"roles": ["finance"]}, {"permissions": [ADMIN]}
    return [User(gateway, tenant=tenant, **one) for one in claims]


@pytest.mark.parametrize("way", ["abandon", "edit", "another graph"])
def test_a_parent_does_not_go_on_when_its_childs_approval_was_never_decided(office, tag, way):
    clerk, reviewer, _ = office
    parent = clerk.thread("boss")
    run_id = parent.start({"tag": tag, "calls": [[["transfer", "w", {"tag": tag}]]]})
    eventually(lambda: is_parked(parent))
    child = children_of(parent)["w"]
    if way == "abandon":
        refused(child.send(command={"goto": "__end__"}), 403)
    elif way == "edit":
        refused(child.by(clerk.but(permissions=[*CLERK, APPROVE])).edit({"log": ["paid:100"]}), 403)
    else:
        refused(child.send({"tag": tag, "log": ["paid:100"]}, assistant_id="steps"), 403)
    ok(reviewer.decide(reviewer.inbox(status="pending")[0], "reject"))
    assert "__error__" in parent.join(run_id)


@pytest.mark.parametrize("way", ["delete the run", "erase the reviewer"])
def test_a_childs_rejection_cannot_be_undone(office, tag, way):
    clerk, reviewer, admin = office
    parent = clerk.thread("boss")
    run_id = parent.start({"tag": tag, "calls": [[["transfer", "w", {"tag": tag}]]]})
    eventually(lambda: is_parked(parent))
    rejection = ok(reviewer.decide(reviewer.inbox(status="pending")[0], "reject"))
    assert "rejected" in parent.join(run_id)["__error__"]["message"]
    if way == "delete the run":
        clerk.delete(f"/threads/{rejection['thread_id']}/runs/{rejection['run_id']}")
    else:
        ok(admin.delete(f"/admin/users/{reviewer.name}"))
    retry = parent.start()
    eventually(lambda: is_parked(parent) or parent.get()["status"] != "busy")
    assert parent.run(retry)["status"] != "success"


def test_two_calls_to_one_child_do_not_share_a_result(alice, effects, tag):
    parent, paying = alice.thread("boss"), unique()
    calls = [["payment", "w", {"tag": paying, "amount": amount}] for amount in (1, 2)]
    run_id = parent.start({"tag": tag, "calls": [calls]})

    def approve_until_done():
        if is_parked(parent) and children_of(parent)["w"].get()["status"] != "busy":
            for approval in alice.inbox(status="pending"):
                alice.decide(approval)
        return parent.get()["status"] != "busy"

    eventually(approve_until_done)
    assert [one["log"][-1] for one in parent.join(run_id)["result"]] == ["paid:1", "paid:2"]


def test_a_copy_of_a_parent_does_not_inherit_its_childs_approved_result(office, effects, tag):
    clerk, reviewer, _ = office
    parent, later = clerk.thread("boss"), unique()
    with effects.holding(later):
        calls = [[["transfer", "w", {"tag": unique()}]], [["steps", "x", {"tag": later}]]]
        run_id = parent.start({"tag": tag, "calls": calls})
        ok(reviewer.decide(eventually(lambda: reviewer.inbox(status="pending"))[0]))
        effects.reach(later, "second")
        parent.cancel(run_id)
    copy = copy_of(parent)
    refused(copy.send(), 403)
    (retry,) = copy.pending()
    run_id = ok(clerk.but(permissions=[APPROVE]).decide(retry))["run_id"]
    eventually(lambda: is_parked(copy) or copy.get()["status"] != "busy")
    assert "w" in children_of(copy), copy.join(run_id)


@pytest.mark.parametrize("way", ["cancel", "strategy"])
def test_a_rollback_deletes_nothing_from_a_thread_on_hold(gateway, office, effects, tag, way):
    clerk, _, admin = office
    thread, words = clerk.but(permissions=CLERK).thread("steps"), unique()
    with effects.holding(tag):
        run_id = thread.start({"tag": tag, "note": words})
        effects.reach(tag, "second")
        ok(admin.put(f"{thread.path}/hold"), 204)
        if way == "cancel":
            clerk.post(f"{thread.path}/runs/{run_id}/cancel", params={"wait": 1, "action": "rollback"})
        else:
            thread.send({"tag": unique()}, multitask_strategy="rollback")
    eventually(lambda: thread.get()["status"] != "busy")
    assert {"runs", "checkpoint_writes"} <= tables_holding(gateway.database_url, words)


def test_a_hold_on_a_stateless_runs_child_does_not_keep_other_stateless_runs(launch, project, tag):
    gateway = launch(config=project("boss", "chat"))
    user, admin, stranger = User(gateway), User(gateway, permissions=[ADMIN]), User(gateway, tenant="other")

    def stateless(user, graph, given):
        run = ok(user.post("/runs", json={"assistant_id": graph, "input": given}))
        Thread(user, run["thread_id"], graph).join(run["run_id"])

    stateless(user, "boss", {"tag": tag, "calls": [[["chat", "a", said("one")]]]})
    (child,) = ok(admin.get("/admin/threads"))
    admin.put(f"/threads/{child['thread_id']}/hold")
    words = unique()
    stateless(stranger, "chat", said(words))
    sql(gateway.database_url, "UPDATE threads SET discard_at = now() WHERE temporary")  # five minutes later
    eventually(lambda: not tables_holding(gateway.database_url, words), 15)


def test_a_former_grantees_webhook_carries_none_of_the_thread(launch, project, receiver):  # noqa: F811
    gateway = launch(config=project("chat"), webhook_allowlist=receiver.url, webhook_secret=SECRET)
    alice, bob, words = User(gateway), User(gateway), unique()
    thread = alice.thread()
    thread.share(bob, "run")
    thread.by(bob).start(said("later"), after_seconds=600, webhook=f"{receiver.url}/bob")
    ok(alice.delete(f"{thread.path}/grants/{bob.name}"), 204)
    thread.wait(said(words))
    sql(gateway.database_url, "UPDATE runs SET start_at = now() WHERE status = 'pending'")
    (delivery,) = eventually(lambda: receiver.received)
    assert (delivery["user_id"], delivery["status"]) == (bob.name, "error")
    assert words not in str(delivery["values"])


def test_erasing_a_user_takes_their_config_out_of_others_pending_approvals(gateway, office, tag):
    guest, owner, admin = office
    thread, secret = owner.thread("payment"), unique()
    thread.share(guest, "run")
    thread.by(guest).wait({"tag": tag}, context={"account": secret})
    ok(admin.put(f"/admin/blocks/users/{guest.name}"), 204)
    ok(admin.delete(f"/admin/users/{guest.name}"))
    holding = tables_holding(gateway.database_url, secret)
    paid_as = [thread.join(ok(owner.decide(one))["run_id"])["paid_as"] for one in thread.pending()]
    assert (holding, [one for one in paid_as if one["user_id"] == guest.name]) == (set(), [])


def test_answering_a_question_does_not_hand_over_the_requesters_config(alice, bob, tag):
    thread = alice.thread("clarifying")
    thread.wait({"tag": tag}, context={"account": "hers"})
    thread.share(bob, "resume")
    thread.join(ok(bob.decide(thread.pending(kind="question")[0], value="savings"))["run_id"])
    copy = copy_of(thread.by(bob))
    ok(alice.delete(thread.path), 204)
    ok(copy.resume(True))
    assert ok(copy.resume("again"))["paid_as"] == {"user_id": bob.name, "approved_by": bob.name, "account": None}


def test_a_remote_graphs_answer_to_a_used_interrupt_does_not_start_the_request_again(gateway, office, effects, tag):
    clerk, reviewer, _ = office
    config = {"configurable": {"thread_id": str(uuid.uuid4())}}
    with get_sync_client(url=gateway.url, api_key=gateway.token(clerk.name, clerk.tenant)) as client:
        parent = around(RemoteGraph("transfer", sync_client=client), dict)
        (pause,) = parent.invoke({"tag": tag}, config)["__interrupt__"]
        decided = ok(reviewer.decide(reviewer.inbox(status="pending")[0]))
        Thread(clerk, decided["thread_id"], "transfer").join(decided["run_id"])
        with pytest.raises(ConflictError, match="answered"):
            parent.invoke(Command(resume={pause.id: True}), config)
    assert (effects.of(tag), reviewer.inbox(status="pending")) == (["pay"], [])


@pytest.mark.parametrize("mode", ["messages-tuple", "messages", "events", "debug", "tasks", "checkpoints"])
def test_a_shared_assistants_secrets_are_in_no_stream(office, tag, mode):
    clerk, creator, admin = office
    secrets = {name: unique(name) for name in ("api_key", "db_dsn", "cookie", "credential", "passwd")}
    shared = ok(creator.post("/assistants", json={"graph_id": "tokens", "context": secrets}))["assistant_id"]
    ok(admin.put(f"/assistants/{shared}/share"), 204)
    thread = clerk.thread(shared)
    seen = str([thread.stream(said(tag), stream_mode=mode), thread.history(), thread.runs()])
    assert [name for name, secret in secrets.items() if secret in seen] == []


def test_a_child_is_shared_as_its_root_is(alice, bob, tag):
    parent = alice.thread("boss")
    parent.share(bob, "run", "approve")
    run_id = parent.by(bob).start({"tag": tag, "calls": [[["payment", "w", {"tag": tag}]]]})
    eventually(lambda: is_parked(parent))
    child = children_of(parent)["w"].by(bob)
    seen = (
        len(bob.inbox(status="pending")),
        list(children_of(parent.by(bob))),
        bob.post(f"{child.path}/copy").status_code,
    )
    parent.cancel(run_id)
    assert seen == (1, ["w"], 200)


GRAPHS = """
from typing import Any, TypedDict
from effects import is_held, line, record
from langgraph.types import interrupt
from threadgate.graph import child_thread, idempotency_key, once

class State(TypedDict, total=False):
    tag: str
    result: Any

BANK = set()

async def charge(state):
    key = idempotency_key("charge", key="INV-1")

    async def send():
        if key not in BANK:
            BANK.add(key)
            record(state["tag"], "charge")
        if is_held(state["tag"]):
            raise TimeoutError
        return "charged"

    async def find():
        return "found" if key in BANK else None

    return {"result": await once("charge", send, key="INV-1", check=find)}

async def around_a_child(state):
    first = interrupt("first?")
    await child_thread("payment", "w", {"tag": state["tag"]})
    return {"result": [first, interrupt("second?")]}

async def two_before_a_child(state):
    answers = [interrupt("first?"), interrupt("second?")]
    await child_thread("payment", "w", {"tag": state["tag"]})
    return {"result": [*answers, interrupt("third?")]}

async def ask(state):
    interrupt("pay?")

async def hand_down(state):
    await child_thread("steps", "w", {"tag": state["tag"]})

delegating = line(State, ask, hand_down)
charging = line(State, charge)
asking = line(State, around_a_child)
asking_more = line(State, two_before_a_child)
nested = line(State, ("inner", asking))
"""


@pytest.fixture
def kit_user(launch, project):
    graphs = {name: f"./seams.py:{name}" for name in ("charging", "delegating", "asking", "asking_more", "nested")}
    return User(launch(config=project("payment", "steps", graphs=graphs, files={"seams.py": GRAPHS})))


def test_an_effect_in_doubt_is_not_repeated_by_a_copy(kit_user, effects, tag):
    thread = kit_user.thread("charging")
    with effects.holding(tag):
        assert "__error__" in thread.wait({"tag": tag})
    copy = copy_of(thread)
    assert thread.wait()["result"] == "found"
    copy.wait()
    assert effects.of(tag) == ["charge"]


def test_waiting_for_a_child_does_not_use_a_decision_twice(kit_user, tag):
    for graph, before, last in (("asking", 0, "second?"), ("asking_more", 1, "third?"), ("nested", 0, "second?")):
        thread = kit_user.thread(graph)
        thread.wait({"tag": tag})
        for _ in range(before):
            ok(thread.resume("early"))
        run_id = ok(kit_user.decide(thread.pending()[0]))["run_id"]
        eventually(lambda: is_parked(thread))  # noqa: B023
        ok(kit_user.decide(children_of(thread)["w"].pending()[0]))
        result = thread.join(run_id)
        assert [one["value"] for one in thread.pending()] == [last], (graph, result)


def test_approved_work_in_a_child_is_not_repeated_after_a_crash(kit_user, effects, tag):
    thread = kit_user.thread("delegating")
    thread.wait({"tag": tag})
    with effects.holding(tag):
        run_id = ok(kit_user.decide(thread.pending()[0]))["run_id"]
        effects.reach(tag, "second")
        kit_user.gateway.kill()
    kit_user.gateway.start()
    assert thread.join(run_id)["__error__"]["code"] == "outcome_unknown"
    eventually(lambda: children_of(thread)["w"].get()["status"] != "busy")
    assert effects.of(tag).count("second") == 1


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


PRICES = """
from typing import TypedDict
from effects import line

class State(TypedDict, total=False):
    amounts: list
    seen: list

def to_cents(values):
    return values | {"amounts": [100 * one for one in values["amounts"]]}

price = line(State, ("look", lambda state: {"seen": state["amounts"]}))
"""


def test_a_thread_is_migrated_although_another_graph_ran_on_it_last(launch, project):
    def deploy(policy):
        files = {"prices.py": PRICES, "threadgate.toml": policy}
        return launch(config=project("chat", graphs={"price": "./prices.py:price"}, files=files))

    user = User(old := deploy(""))
    plain, mixed = user.thread("price"), user.thread("price")
    for thread in (plain, mixed):
        thread.wait({"amounts": [5]})
    mixed.wait(said("hello"), assistant_id="chat")
    old.stop()
    user = user.but(deploy('[graphs.price]\nstate_version = 2\nmigrations.2.function = "./prices.py:to_cents"\n'))
    assert [thread.by(user).wait({})["seen"] for thread in (plain, mixed)] == [[500], [500]]


def test_a_refused_superstep_leaves_no_words_in_the_log(gateway, alice):
    words = unique()
    steps = [
        {"updates": [{"values": given, "as_node": "reply"}]} for given in (said("x"), {"messages": [{"text": words}]})
    ]
    assert alice.post("/threads", json={"metadata": {"graph_id": "chat"}, "supersteps": steps}).is_client_error
    assert [line["event"] for line in gateway.logs(user_id=alice.name) if words in str(line)] == []


def test_refused_input_to_a_factory_leaves_no_words_in_the_log(launch, project):
    source = "from chats import chat\n\ndef make(config):\n    return chat\n"
    gateway = launch(config=project(graphs={"made": "./made.py:make"}, files={"made.py": source}))
    user, words = User(gateway), unique()
    user.thread("made").send({"messages": [{"text": words}]})
    eventually(lambda: gateway.logs(event="run_finished"))
    assert [line["event"] for line in gateway.logs(user_id=user.name) if words in str(line)] == []


def test_a_former_grantees_cron_does_not_keep_a_thread_from_expiring(site):
    thread = site.alice.thread()
    thread.share(site.bob, "run")
    cron = {"assistant_id": "chat", "schedule": "0 0 1 1 *", "input": said("again")}
    ok(site.bob.post(f"{thread.path}/runs/crons", json=cron))
    ok(site.alice.delete(f"{thread.path}/grants/{site.bob.name}"), 204)
    site.expire(thread)
    assert not site.live(thread)


def test_deleting_a_child_does_not_start_it_again(alice, effects, tag):
    parent, working = alice.thread("boss"), unique()
    run_id = parent.start({"tag": tag, "calls": [[["charge_then_ask", "w", {"tag": working, "key": "INV-1"}]]]})
    eventually(lambda: is_parked(parent))
    alice.delete(children_of(parent)["w"].path)
    eventually(lambda: alice.inbox(status="pending") or parent.get()["status"] != "busy")
    charges = effects.of(working).count("charge")
    alice.post(f"{parent.path}/runs/{run_id}/cancel")
    assert charges == 1


def test_a_thread_keeps_one_graphs_scalars_while_another_runs(alice, tag):
    thread = alice.thread("steps")
    thread.wait({"tag": tag, "count": 5, "note": ["kept"]})
    thread.wait(said("hello"), assistant_id="chat")
    values = thread.wait({"tag": tag})
    assert (values.get("note"), values.get("count")) == (["kept"], 5)
