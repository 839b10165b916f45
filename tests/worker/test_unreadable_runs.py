"""A stored run that cannot be decoded fails alone."""

import pytest

from tests.helpers import User, ok, said, sql, texts


@pytest.mark.parametrize("column", ["private", "kwargs"])
def test_the_runs_claimed_with_it_start_and_are_not_blamed(launch, column):
    gateway = launch()
    user, url = User(gateway), gateway.database_url
    threads = [user.thread() for _ in range(6)]
    runs = [thread.start(said("hello"), after_seconds=600, stream_mode="values") for thread in threads]
    sql(url, f"""UPDATE runs SET {column} = '{{"unknown": 1}}' WHERE run_id = %s""", runs[0])
    sql(url, "UPDATE runs SET start_at = start_at - interval '1 hour'")

    for thread, run_id in zip(threads[1:], runs[1:], strict=True):
        assert texts(thread.join(run_id)) == ["hello", "hello"]
    assert sql(url, "SELECT max(crashes) FROM runs") == [{"max": 0}]
    assert threads[0].join(runs[0])["__error__"]["code"] == "internal_error"
    assert gateway.logs(event="dispatch_failed", run_id=runs[0])
    assert texts(threads[0].wait(said("again"))) == ["again", "again"]


def test_its_decision_is_not_used_up(alice, tag, effects):
    thread, url = alice.thread("payment"), alice.gateway.database_url
    thread.wait({"tag": tag})
    run_id = thread.start(command={"resume": True}, after_seconds=600)
    sql(url, "UPDATE runs SET private = 'not json', start_at = now() WHERE run_id = %s", run_id)
    assert "__error__" in thread.join(run_id)
    assert "pay" not in effects.of(tag)
    ok(thread.resume(True))
    assert effects.of(tag).count("pay") == 1
