"""A parent that has lost its thread can neither make, start, cancel nor roll back children."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.children.support import children_of
from tests.helpers import eventually, said, sql
from threadgate.db.fence import fetch_fenced

TAKE_OVER = "UPDATE threads SET fence = nextval('fences') WHERE thread_id = %s"
BLOCKED_BY = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"


@pytest.fixture
def parent(alice, tag):
    thread = alice.thread("boss")
    thread.wait({"tag": tag, "calls": [[["chat", "a", said("one")]]]})
    yield thread
    alice.delete(f"/threads/{thread.id}")


@pytest.mark.parametrize(
    "call",
    [
        "child_thread(%s, %s, 'new', 5)",
        "cancel_children(%s, %s)",
        "roll_back_children(%s, %s, gen_random_uuid())",
        "leave_to_later_deploy(%s, %s, gen_random_uuid(), 'chat', 2)",
    ],
)
def test_a_statement_that_races_a_takeover_is_refused(gateway, parent, call):
    url = gateway.database_url
    with psycopg.connect(url) as successor, ThreadPoolExecutor(1) as pool:
        (fence,) = successor.execute("SELECT fence FROM threads WHERE thread_id = %s", [parent.id]).fetchone()
        successor.execute(TAKE_OVER, [parent.id])
        stale = pool.submit(sql, url, f"SELECT {call}", parent.id, fence)
        eventually(lambda: stale.done() or sql(url, BLOCKED_BY, successor.info.backend_pid))
        successor.commit()
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            stale.result()


async def test_a_statement_that_ignores_the_fence_is_not_sent():
    with pytest.raises(TypeError, match="Nothing would fence"):
        await fetch_fenced(None, None, "DELETE FROM effects WHERE thread_id = %(thread_id)s")


def test_a_childs_run_that_arrives_after_a_takeover_is_refused(gateway, parent):
    url, child = gateway.database_url, children_of(parent)["a"]
    with psycopg.connect(url) as successor:
        successor.execute("SELECT FROM threads WHERE thread_id = %s FOR NO KEY UPDATE", [child.id])
        run_id = parent.start({"calls": [[["chat", "a", said("two")]]]})
        eventually(lambda: sql(url, BLOCKED_BY, successor.info.backend_pid))
        successor.execute(TAKE_OVER, [parent.id])
    eventually(lambda: gateway.logs(event="lease_lost", run_id=run_id))
    assert len(child.runs()) == 1
