"""A worker is killed before, inside and after an effect, and during a child's run."""

from tests.faults.support import whole_log
from tests.helpers import User, ok, unique


def test_each_outside_effect_happens_once(launch, jobs, effects):
    doomed, survivor = launch(2, config=jobs, lease_seconds=1)
    alice, cases = User(doomed), {}
    for name, moment, reached, checks in [
        ("before", "before", "before", False),
        ("after", "after", "after", False),
        ("not made, checked", "inside", "enter", True),
        ("made, checked", "unrecorded", "charge", True),
        ("not made, asked", "inside", "enter", False),
        ("made, asked", "unrecorded", "charge", False),
    ]:
        thread, tag = alice.thread("charge"), unique()
        effects.hold(f"{tag}-{moment}")
        cases[name] = thread.by(alice.but(survivor)), tag, moment, thread.start({"tag": tag, "checks": checks})
        effects.reach(tag, reached)
    effects.hold(f"{cases['made, checked'][1]}-bank-has-it")
    parent, working = alice.thread("boss"), unique()
    effects.hold(working)
    parents_run = parent.start({"tag": unique(), "calls": [[["steps", "worker", {"tag": working}]]]})
    effects.reach(working, "second")
    doomed.kill()

    for name, (thread, tag, moment, run_id) in cases.items():
        effects.release(f"{tag}-{moment}")
        result = thread.join(run_id)
        assert ("__interrupt__" in result) == name.endswith("asked"), name
        if name.endswith("asked"):
            result = ok(thread.resume({"result": "found"} if name.startswith("made") else True))
        assert (result["result"] == "found") == name.startswith("made"), name
        assert effects.of(tag).count("charge") == 1, name
    effects.release(working)
    assert parent.by(alice.but(survivor)).join(parents_run)["result"][0]["log"] == whole_log(working)
    assert effects.of(working) == ["first", "second", "second", "third"]
