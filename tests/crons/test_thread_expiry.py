"""A cron that can no longer run does not keep its thread alive."""

from tests.helpers import ok, said


def test_a_former_grantees_cron_does_not_keep_a_thread_from_expiring(site):
    thread = site.alice.thread()
    thread.share(site.bob, "run")
    cron = {"assistant_id": "chat", "schedule": "0 0 1 1 *", "input": said("again")}
    ok(site.bob.post(f"{thread.path}/runs/crons", json=cron))
    ok(site.alice.delete(f"{thread.path}/grants/{site.bob.name}"), 204)
    site.expire(thread)
    assert not site.live(thread)
