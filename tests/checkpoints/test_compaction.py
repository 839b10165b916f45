import asyncio
import itertools
import random

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from threadgate.checkpoints.compaction import compact_all, compact_thread, expand_all
from threadgate.checkpoints.compactor import WORTHWHILE_BYTES, Compactor, Growth

from tests.checkpoints.support import hang, hoarding, storage_of
from tests.helpers import Thread, User, eventually, ok, said, sql
from tests.project.hoards import noise
from threadgate.checkpoints import compaction, deltas, reader
from threadgate.checkpoints.deltas import Blobs, MissingBase, Value, base_of, encode
from threadgate.checkpoints.pruning import keep_latest
from threadgate.testing import GatewayProcess

KEY = "", "channel", "1"


@pytest.fixture(scope="module")
def gateway(threadgate_config, threadgate_environment, new_database):
    """It compacts nothing by itself."""
    environment = threadgate_environment | {"THREADGATE_COMPACTION_SHARE": "0"}
    with GatewayProcess(threadgate_config, new_database(), environment) as process:
        yield process


@pytest.fixture(scope="module")
def storage(gateway):
    with storage_of(gateway.database_url) as storage:
        yield storage


def talking(user, turns, graph="talk"):
    return talk_on(user.thread(graph), turns)


def talk_on(thread, turns):
    for _ in range(turns):
        thread.send(said(f"Question {random.random()}")).raise_for_status()
    return thread


def longest_chain(storage, thread):
    bases = {
        (r["checkpoint_ns"], r["channel"], r["version"]): base_of(r["type"])
        for r in sql(storage.url, "SELECT * FROM checkpoint_blobs WHERE thread_id = %s", thread.id)
    }

    def length(key):
        return 1 + length(bases[key]) if bases[key] else 0

    return max(map(length, bases))


@seed(2027)
@settings(max_examples=60, database=None, deadline=None)
@given(st.binary(), st.binary(), st.binary(), st.booleans())
def test_any_bytes_come_back_from_a_delta(shared, old, new, like_a_trained_dictionary):
    base = b"\x37\xa4\x30\xec" * like_a_trained_dictionary + shared + new
    value = Value('odd "type"', old + shared)
    assert Blobs({KEY: Value("bytes", base)}).whole(encode(value, KEY, base)) == value


@pytest.mark.parametrize("megabytes", [3, 18])
def test_the_whole_of_a_large_base_is_used(megabytes):
    base = random.Random(0).randbytes(megabytes * 2**20)
    assert len(encode(Value("bytes", b"!" + base[1:-1000]), KEY, base).data) < len(base) / 100


def test_two_hundred_turns_are_small_and_read_the_same(alice, storage):
    thread = talking(alice, 20)
    storage.compact(thread)
    short = storage.size(thread)
    talk_on(thread, 180)
    ids = sql(storage.url, "SELECT checkpoint_id FROM checkpoints WHERE thread_id = %s ORDER BY 1", thread.id)

    def sample():
        return [thread.history(before=row["checkpoint_id"], limit=3) for row in ids[3::85]]

    before = sample()
    assert storage.size(thread) > 30_000_000
    storage.compact(thread)
    assert storage.size(thread) < min(2_500_000, 15 * short)
    assert sample() == before
    assert longest_chain(storage, thread) <= 9
    assert len(storage.stock.get({"configurable": {"thread_id": thread.id}})["channel_values"]["messages"]) == 400


def test_a_chat_in_a_subgraph_grows_in_step_with_its_turns(alice, storage):
    thread = talking(alice, 10, "nested_talk")
    storage.compact(thread)
    short = storage.size(thread)
    before = storage.everything(talk_on(thread, 20))
    storage.compact(thread)
    assert storage.size(thread) < 3.2 * short
    assert storage.everything(thread) == before


@pytest.mark.parametrize(("limit", "longest"), [(compaction.MAX_CHAIN, 6), (2, 2)])
def test_chains_stay_short_when_every_turn_is_compacted(alice, storage, monkeypatch, limit, longest):
    monkeypatch.setattr(compaction, "MAX_CHAIN", limit)
    thread = alice.thread("talk")
    for _ in range(18):
        storage.compact(talk_on(thread, 1))
    assert 2 <= longest_chain(storage, thread) <= longest
    rows = storage.rows(thread)
    assert storage.compact(thread) == 0
    assert storage.rows(thread) == rows


def test_a_delta_that_does_not_decode_replaces_nothing(alice, storage, monkeypatch):
    thread = talking(alice, 3)
    rows = storage.rows(thread)
    monkeypatch.setattr(deltas, "_decode", lambda delta, base: Value("msgpack", b"wrong"))
    with pytest.raises(RuntimeError, match="does not decode"):
        storage.compact(thread)
    assert storage.rows(thread) == rows


def test_a_compaction_may_stop_after_any_step_or_meet_others(alice, storage):
    thread = hoarding(alice, "file child", "file", "child", "", "file child")
    before = storage.everything(thread)

    async def die():
        raise InterruptedError

    for _ in range(3):
        done = storage.deltas(thread)
        with pytest.raises(InterruptedError):
            storage.run(compact_thread(storage.db, thread.id, die))
        assert storage.deltas(thread) > done
        assert storage.everything(thread) == before

    async def race():
        await asyncio.gather(*(compact_thread(storage.db, thread.id) for _ in range(4)))

    storage.run(race())
    assert storage.compact(thread) == 0
    assert storage.everything(thread) == before


@pytest.mark.parametrize("how", ["run", "edit"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_the_stock_saver_reads_a_fork_of_a_compacted_checkpoint(alice, storage, when, how):
    thread = hoarding(alice, "file", "", "", "")
    old = thread.state()
    for _ in range(3):
        thread.wait({"steps": "file"})
    forks = []

    async def fork():
        if not forks and how == "run":
            forks.append(thread.wait({"steps": ""}, checkpoint=old["checkpoint"]))
        elif not forks:
            forks.append(ok(thread.edit({"steps": "none"}, checkpoint=old["checkpoint"], as_node="pause")))

    storage.run(compact_thread(storage.db, thread.id, fork if when == "during" else None))
    storage.run(fork())
    assert thread.state()["values"]["files"] == old["values"]["files"]
    storage.assert_stock_saver_agrees(thread)
    assert storage.deltas(thread)


def test_a_read_survives_a_prune_between_a_delta_and_its_base(alice, storage, monkeypatch):
    thread = talking(alice, 4)
    storage.compact(thread)

    async def pruned_meanwhile(*arguments):
        await keep_latest(storage.db, thread.id)
        return await deltas.expand(*arguments)

    monkeypatch.setattr(reader, "expand", pruned_meanwhile)
    assert len(storage.everything(thread)) == 1


def test_everything_is_compacted_and_undone_past_a_damaged_thread(alice, storage):
    sql(storage.url, "DELETE FROM threads")
    thread, damaged, _ = hoarding(alice, "file child", "file", "child ask"), talking(alice, 3), alice.thread()
    rows, seen = storage.rows(thread), []
    outcome = storage.run(compact_all(storage.db, lambda *counts: seen.append(counts)))
    assert (outcome.threads, outcome.failed, seen) == (2, [], [(1, 3), (2, 3), (3, 3)])
    assert outcome.bytes_saved > 10_000

    sql(storage.url, "DELETE FROM checkpoint_blobs WHERE thread_id = %s AND type = 'msgpack'", damaged.id)
    with pytest.raises(MissingBase):
        storage.everything(damaged)
    assert storage.run(expand_all(storage.db)).failed == [damaged.id]
    assert storage.rows(thread) == rows
    ok(alice.delete(damaged.path), 204)


def test_threads_are_due_when_large_and_idle_or_large_for_long(monkeypatch):
    now, growth = 0, Growth()
    monkeypatch.setattr("threadgate.checkpoints.compactor.monotonic", lambda: now)
    growth.add("small", WORTHWHILE_BYTES - 1)
    growth.add("idle", WORTHWHILE_BYTES)
    due = {}
    for now in range(0, 310, 10):
        growth.add("restless", WORTHWHILE_BYTES)
        due[now] = growth.due(30, 10)
    assert [due[20], due[30], due[290], due[300]] == [[], ["idle"], ["idle"], ["restless", "idle"]]


def test_each_step_is_followed_by_a_rest_in_proportion(alice, storage, monkeypatch):
    thread, growth, clock, rests = hoarding(alice, "file child", "file child"), Growth(), itertools.count(), []
    monkeypatch.setattr("threadgate.checkpoints.compactor.monotonic", lambda: next(clock))  # each step takes a second
    monkeypatch.setattr(
        "threadgate.checkpoints.compactor.sleep", lambda seconds: asyncio.sleep(0, rests.append(seconds))
    )
    growth.add(thread.id, WORTHWHILE_BYTES)
    sql(storage.url, "UPDATE compaction_walk SET next_at = 'infinity'")
    assert storage.run(Compactor(storage.db, growth, idle_seconds=1, share=0.2).compact_once()) == 1
    assert len(rests) > 4 and min(rests) == 4


def test_the_walk_takes_one_page_a_pass_and_comes_back_for_changes_only(alice, storage):
    sql(storage.url, "DELETE FROM threads")
    sql(storage.url, "INSERT INTO threads SELECT '!' || n, 'acme', 'x' FROM generate_series(1, 700) AS n")
    sql(storage.url, "UPDATE compaction_walk SET after = '', next_at = now()")
    large, small = alice.thread("talk", thread_id="ffffffff-0000-4000-8000-000000000000"), talking(alice, 3)
    talk_on(large, 10)
    compactor = Compactor(storage.db, Growth(), idle_seconds=1e-6, share=1)

    def walk():
        return [storage.run(compactor.compact_once()) for _ in range(2)]

    assert walk() == [0, 1]
    assert storage.deltas(large) and not storage.deltas(small)
    assert walk() == [0, 0]
    talk_on(large, 10)
    assert walk() == [0, 1]


def test_a_gateway_compacts_by_itself_what_it_wrote_and_what_it_finds(alice, storage, launch):
    found = talking(alice, 10)
    sql(storage.url, "UPDATE compaction_walk SET next_at = now()")
    replica = launch(url=storage.url, compaction_idle_seconds=0.1, compaction_share=0.5)
    eventually(lambda: storage.deltas(found))
    sql(storage.url, "UPDATE compaction_walk SET next_at = 'infinity'")
    busy = alice.but(replica).thread("hoard")
    run_id = hang(busy)
    busy.start({"steps": "", "notes": [noise(0, WORTHWHILE_BYTES)]})
    busy.start({"steps": "hang"})
    busy.cancel(run_id)
    eventually(lambda: storage.deltas(busy))
    assert busy.get()["status"] == "busy"
    assert not replica.logs(level="error")
    ok(alice.delete(busy.path), 204)


def test_no_sequence_of_operations_changes_a_checkpoint(gateway, storage):
    steps = st.sampled_from(["", "file", "child", "file child", "ask", "file ask", "child ask"])
    place = st.none() | st.integers(0, 99)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.thread = hoarding(User(gateway), "file", "file child", "file")
            # The values of each checkpoint when it was first seen, which is before any compaction of it.
            self.values = {}
            self.compact()

        def compare_history(self):
            for state in self.thread.history():
                assert self.values.setdefault(state["checkpoint_id"], state["values"]) == state["values"]

        def at(self, index):
            states = [] if index is None else self.thread.history(select=["checkpoint"])
            return {"checkpoint": states[index % len(states)]["checkpoint"]} if states else {}

        @rule()
        def compact(self):
            self.compare_history()
            before = storage.everything(self.thread)
            storage.compact(self.thread)
            assert storage.everything(self.thread) == before

        @rule(steps=steps, index=place, durability=st.sampled_from(["sync", "sync", "exit"]))
        def turn(self, steps, index, durability):
            assert "__error__" not in self.thread.wait({"steps": steps}, durability=durability, **self.at(index))

        @rule(index=place)
        def edit(self, index):
            ok(self.thread.edit({"steps": "none"}, as_node="pause", **self.at(index)))

        @precondition(lambda self: self.thread.pending())
        @rule()
        def resume(self):
            assert ok(self.thread.resume("yes"))["notes"][-1] == "answer: yes"

        @rule(steps=st.sampled_from(["file", "file child"]), index=place)
        def compact_during_a_run_that_is_rolled_back(self, steps, index):
            self.compare_history()
            before = self.thread.state()["values"]
            run_id = hang(self.thread, steps, **self.at(index))
            storage.compact(self.thread)
            self.thread.cancel(run_id, "rollback")
            assert self.thread.state()["values"] == before

        @rule()
        def prune(self):
            before = self.thread.state(subgraphs=True)
            assert storage.prune(self.thread)
            after = self.thread.state(subgraphs=True)
            assert [after[key] for key in ("values", "next", "interrupts")] == [
                before[key] for key in ("values", "next", "interrupts")
            ]

        @rule()
        def copy_and_delete_the_original(self):
            self.compare_history()
            original, user = self.thread, self.thread.user
            self.thread = Thread(user, ok(user.post(f"{original.path}/copy"))["thread_id"], "hoard")
            ok(user.delete(original.path), 204)

        @invariant()
        def the_stock_saver_reads_the_newest(self):
            storage.assert_stock_saver_agrees(self.thread)

        def teardown(self):
            self.compare_history()
            storage.everything(self.thread)

    # Whatever is drawn below, each operation meets a compacted thread at least once.
    machine = Machine()
    for operation in (
        lambda: machine.turn("child ask", None, "sync"),
        machine.copy_and_delete_the_original,
        lambda: machine.compact_during_a_run_that_is_rolled_back("file child", 9),
        machine.resume,
        lambda: machine.turn("", 12, "sync"),
        lambda: machine.edit(14),
        machine.prune,
    ):
        assert storage.deltas(machine.thread)
        operation()
        machine.the_stock_saver_reads_the_newest()
        machine.compact()

    limits = settings(
        phases=[Phase.generate],
        max_examples=6,
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(seed(2027)(Machine), settings=limits)
