"""Erasure reaches what a user left in other people's pending approvals."""

from tests.helpers import ok, tables_holding, unique


def test_erasing_a_user_takes_their_config_out_of_others_pending_approvals(gateway, office, tag):
    guest, owner, admin = office.clerk, office.person("owner", roles=["finance"]), office.admin
    thread, secret = owner.thread("payment"), unique()
    thread.share(guest, "run")
    thread.by(guest).wait({"tag": tag}, context={"account": secret})
    ok(admin.put(f"/admin/blocks/users/{guest.name}"), 204)
    ok(admin.delete(f"/admin/users/{guest.name}"))
    holding = tables_holding(gateway.database_url, secret)
    paid_as = [thread.join(ok(owner.decide(one))["run_id"])["paid_as"] for one in thread.pending()]
    assert (holding, [one for one in paid_as if one["user_id"] == guest.name]) == (set(), [])
