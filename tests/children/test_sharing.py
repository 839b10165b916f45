"""A grant on a thread reaches its children."""

from tests.children.support import children_of, is_parked
from tests.helpers import eventually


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
