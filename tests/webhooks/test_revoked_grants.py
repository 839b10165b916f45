"""A webhook tells its sender nothing that they may no longer read."""

from tests.helpers import User, eventually, ok, said, sql, unique
from tests.webhooks.support import SECRET


def test_a_former_grantees_webhook_carries_none_of_the_thread(launch, project, receiver):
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
