from tests.helpers import User, ok, refused, tables_holding, unique


def test_context_in_a_sync_node_and_its_tool(gateway):
    asker, approver = User(gateway, unique("åsa\u2603"), roles=["staff"]), User(gateway, session="phone")
    thread = asker.thread("knows")
    thread.wait({})
    thread.share(approver, "approve")
    decided = approver.decide(thread.pending()[0])
    seen = thread.join(ok(decided)["run_id"])["result"]
    assert (seen["user_id"], seen["approved_by"], seen["roles"]) == (asker.name, approver.name, ["staff"])
    assert (seen["run_id"], seen["request_id"]) == (decided.json()["run_id"], decided.headers["x-request-id"])
    (call,) = gateway.logs(event="tool_call", run_id=seen["run_id"])
    assert seen["headers"] == {
        "X-Tenant-ID": "acme",
        "X-User-ID": asker.name.replace("åsa\u2603", "%C3%A5sa%E2%98%83"),
        "X-Session-ID": "phone",
        "X-Thread-ID": thread.id,
        "X-Run-ID": seen["run_id"],
        "X-Request-ID": call["request_id"],
    }


def test_an_interrupt_replays_the_result_and_a_later_turn_runs_it_again(alice, effects, tag):
    thread, receipts = alice.thread("charge_then_ask"), []
    for turn in (1, 2):
        thread.wait({"tag": tag})
        receipts.append(ok(thread.resume("yes"))["result"][0])
        assert (effects.of(tag).count("before"), effects.of(tag).count("charge")) == (2 * turn, turn)
    assert receipts[0] != receipts[1]
    ok(alice.delete(thread.path), 204)
    assert not tables_holding(alice.gateway.database_url, receipts[0])


def test_a_business_key_spans_turns_and_copies_but_not_threads(alice, effects, tag):
    thread = alice.thread("charge")
    receipts = [thread.wait({"tag": tag, "key": key, "twice": True})["result"] for key in ("a", "a", "b")]
    assert receipts[0] == receipts[1] != receipts[2]
    thread.path = f"/threads/{ok(alice.post(f'{thread.path}/copy'))['thread_id']}"
    assert (thread.wait({"key": "a"})["result"], effects.of(tag).count("charge")) == (receipts[0], 2)
    assert alice.thread("charge").wait({"tag": tag, "key": "a"})["result"] not in receipts


def test_a_person_settles_a_doubt_and_that_answer_passes_no_other_gate(alice, effects, tag):
    thread = alice.thread("charge_then_ask")
    with effects.holding(f"{tag}-times-out"):
        assert thread.wait({"tag": tag})["__error__"]["error"] == "TimeoutError"
    (doubt,) = thread.wait()["__interrupt__"]
    assert (doubt["value"]["type"], doubt["value"]["effect"]) == ("effect_in_doubt", "charge")
    refused(thread.resume(False), 422)
    assert ok(thread.resume({"result": "by hand"}))["__interrupt__"][0]["value"] == "keep the receipt?"
    assert ok(thread.resume("yes"))["result"] == ["by hand", "yes"]
    assert effects.of(tag).count("charge") == 1


def test_a_known_failure_is_tried_again_without_asking(alice, effects, tag):
    thread = alice.thread("charge")
    with effects.holding(f"{tag}-declined"):
        assert "__error__" in thread.wait({"tag": tag})
    assert "result" in thread.wait()
    assert [what for what in effects.of(tag) if what in ("enter", "charge")] == ["enter", "enter", "charge"]


def test_what_could_skip_or_repeat_an_effect_fails_the_run(alice, effects, tag):
    assert alice.thread("charge").wait({"tag": tag}, durability="exit")["__error__"]["code"] == "needs_checkpoints"
    assert "charge" not in effects.of(tag)
    assert alice.thread("charge").wait({"tag": tag, "twice": True})["__error__"]["error"] == "ValueError"
