from tests.helpers import ok


def test_no_replicas_cache_returns_what_was_erased(office, replica, effects, tag):
    user = office.clerk

    def seen():
        return [one.thread("cached_memory").wait({"tag": tag})["seen"][0] for one in (user, user.but(replica))]

    for path in (f"/admin/users/{user.name}", f"/admin/tenants/{office.tenant}"):
        item = {"namespace": ["notes"], "key": "note", "value": {"text": "a diagnosis"}}
        ok(user.put("/store/items", json=item), 204)
        tag += "x"
        assert (seen(), seen(), len(effects.of(tag))) == (["a diagnosis"] * 2, ["a diagnosis"] * 2, 2)
        ok(office.admin.delete(path))
        assert (seen(), seen(), len(effects.of(tag))) == ([None] * 2, [None] * 2, 4)
