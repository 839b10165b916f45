"""`@auth.authenticate` as the source of identity."""

import time

import httpx
import pytest
from langgraph_sdk import Auth

from tests.auth.support import ANYTHING, Member, bearer
from tests.commands import run
from tests.helpers import ADMIN, APPROVE, DELETE, READ, RESUME, RUN, ok, refused, unique
from threadgate.langgraph_adapter.auth import authenticate_function, handler_for

FIVE = [READ, RUN, RESUME, APPROVE, DELETE]


def caller(gateway, user):
    return gateway.client().get("/caller", headers=bearer(user))


@pytest.mark.parametrize(
    ("user", "tenant", "permissions"),
    [
        ("ann", "default", FIVE),
        ({"identity": "ann", "permissions": ["admin", "write"]}, "default", FIVE),
        ({"identity": "ann", "scopes": [READ], "tenant_id": "acme"}, "acme", [READ]),
        ({"identity": "ann", "permissions": [ADMIN], "tenant_id": 7}, "7", [ADMIN]),
        ({"identity": "ann", "as_object": True, "email": "a@example.com"}, "default", FIVE),
    ],
)
def test_who_a_user_is(guarded, user, tenant, permissions):
    found = ok(caller(guarded, user))
    assert (found["user_id"], found["tenant_id"], found["permissions"]) == ("ann", tenant, permissions)


def test_who_is_refused(guarded):
    assert refused(guarded.client().get("/caller"), 401, "invalid_token") == "Who are you?"  # a valid JWT
    for fields in ({"is_authenticated": False}, {"identity": ""}, {"identity": "a\nb"}, {"tenant_id": ""}):
        refused(caller(guarded, {"identity": "ann"} | fields), 401, "invalid_token")
    refused(caller(guarded, {"identity": "ann", "roles": ["suspended"]}), 403, "missing_permission")
    assert httpx.get(f"{guarded.url}/ready", trust_env=False).is_success


def test_a_failing_function_lets_nobody_in_and_logs_no_credential(guarded):
    user = {"identity": "ann", "crash": True}
    refused(caller(guarded, user), 500, "internal_error")
    log = guarded.log_file.read_text()
    assert "RuntimeError" in log and bearer(user)["Authorization"].split()[1] not in log


def test_ownership_tenants_and_blocks_hold_whatever_the_handlers_allow(guarded):
    ann = Member(guarded, rules=ANYTHING)
    thread = ann.thread("use")
    for stranger in (Member(guarded, rules=ANYTHING), ann.but(tenant_id="other")):
        refused(stranger.get(thread.path), 404)
        refused(thread.by(stranger).send({}), 404)
        assert ok(stranger.post("/threads/search")) == []
    refused(ann.get("/admin/blocks"), 403, "missing_permission")
    ok(Member(guarded, permissions=[ADMIN]).put(f"/admin/blocks/users/{ann.name}"), 204)
    refused(ann.get(thread.path), 403, "blocked")


@pytest.mark.parametrize("ending", ["revoked", "expired"])
def test_a_stream_breaks_when_its_credential_ends(guarded, effects, tag, ending):
    ann, key = Member(guarded), unique()
    thread = ann.thread("steps")
    brief = ann.but(key=key) if ending == "revoked" else ann.but(expires_at=time.time() + 1)
    with effects.holding(tag), thread.by(brief).streaming({"tag": tag}) as events:
        run_id = next(events).data["run_id"]
        (effects.folder / f"{key}.revoked").touch()
        with pytest.raises(httpx.RemoteProtocolError):
            list(events)
    assert len(thread.join(run_id)["log"]) == 3


START = "from langgraph_sdk import Auth\nauth = Auth()\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os\nos.environ['NO_SUCH_VARIABLE']", "KeyError"),
        ("auth = object()", "not a langgraph_sdk.Auth"),
        (START, "no @auth.authenticate"),
        (START + "@auth.authenticate\ndef check(password): ...", "takes `password`"),
    ],
)
def test_a_file_that_cannot_be_used_stops_start_up(project, source, reason):
    config = project("chat", files={"guard.py": source}, auth={"path": "./guard.py:auth"})
    status, output = run(config.parent, "serve", "--port", "0", database_url="postgresql://127.0.0.1:1/none")
    assert status != 0 and "auth.path" in output and reason in output, output


def test_the_sdk_keeps_its_functions_where_the_adapter_looks():
    auth = Auth()
    assert authenticate_function(auth) is None and handler_for(auth, "threads", "read") is None

    def handler():
        async def handle(ctx, value): ...

        return handle

    check, anything, threads, reading = auth.authenticate(lambda: "ann"), handler(), handler(), handler()
    auth.on(anything), auth.on.threads(threads), auth.on.threads.read(reading)
    assert authenticate_function(auth) is check
    asked = [("threads", "read"), ("threads", "delete"), ("store", "put")]
    assert [handler_for(auth, *one) for one in asked] == [reading, threads, anything]
