"""Which tokens become a caller, against a real key server."""

import asyncio
import hmac
import json
import time
from types import SimpleNamespace

import httpx
import jwt
import pytest
from jwt.utils import base64url_encode

from tests.helpers import READ, RUN, eventually, ok, refused, said, texts
from tests.identity_provider import Provider, key, present, refusal, started
from threadgate.auth import keys
from threadgate.auth.keys import secret_key
from threadgate.auth.signing import sign
from threadgate.errors import StartupError, Unavailable
from threadgate.settings import Settings

SECRET = "s" * 64


@pytest.fixture
def provider():
    with Provider() as server:
        server.publish(key(), issuer=server.url)
        yield server


@pytest.fixture
def clock(monkeypatch):
    """The key cache's clock, which only the test moves."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(keys, "time", clock)
    return clock


def claims_of(provider, **changes):
    return {"iss": provider.url, "aud": "api", "sub": "alice", "tenant_id": "acme", "scope": f"{READ} {RUN}"} | changes


def settings_for(provider, **more):
    return Settings(**{"jwt_issuer": provider.url, "jwt_audience": "api"} | more)


def with_secret(claims, secret=SECRET, algorithm="HS256"):
    return jwt.api_jws.encode(
        json.dumps(present({"exp": time.time() + 600} | claims)).encode(), secret_key(secret, algorithm), algorithm
    )


def assembled(header, claims, signature=lambda signed: b""):
    """For tokens that a JWT library refuses to make."""
    parts = (header, {"exp": time.time() + 600} | claims)
    signed = b".".join(base64url_encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + base64url_encode(signature(signed))).decode()


async def user_of(authenticator, token):
    return (await authenticator.authenticate(token, None)).user_id


@pytest.mark.parametrize("source", ["secret", "jwks", "discovery"])
async def test_claims_are_checked_with_every_key_source(source, provider):
    given = {"secret": {"jwt_secret": SECRET}, "jwks": {"jwks_url": f"{provider.url}/keys"}, "discovery": {}}[source]
    authenticator = await started(settings_for(provider, **given))
    assert len(provider.requests) == {"secret": 0, "jwks": 1, "discovery": 2}[source]

    def token(**changes):
        return (with_secret if source == "secret" else key().sign)(claims_of(provider, **changes))

    now = int(time.time())
    caller = await authenticator.authenticate(token(exp=now + 600), None)
    assert (caller.tenant_id, caller.user_id, caller.expires_at) == ("acme", "alice", now + 600)
    assert caller.permissions == {READ, RUN}
    assert await user_of(authenticator, token(sub=42, aud=["other", "api"], iat=now + 10, nbf=now + 10)) == "42"
    for name, reasons in {
        "exp": {"no exp": [None], "expired": [now - 60], "well-formed": ["soon", [1], 10**400, float("inf")]},
        "nbf": {"not valid yet": [now + 600]},
        "iss": {"no iss": [None], "not trusted": ["other", f"{provider.url}/", [provider.url], 1]},
        "aud": {"no aud": [None, []], "another audience": ["other", "ap", ["other"], 1]},
        "sub": {"no sub": [None, "", []], "printable": [" ", "a\x00", "a\nb", "\ud800", "a" * 257, True, 1.5]},
        "tenant_id": {"no tenant_id": [None, ""], "several": [["a", "b"]], "printable": [[["a"]], {"id": "acme"}]},
    }.items():
        for reason, values in reasons.items():
            for value in values:
                assert reason in await refusal(authenticator, token(**{name: value})), (name, value)


async def test_algorithms_are_pinned(provider):
    provider.publish(key(), key("open").jwk(alg=None), key("curve", "ES256"), issuer=provider.url)
    public, shared = await started(settings_for(provider)), await started(settings_for(provider, jwt_secret=SECRET))
    claims = claims_of(provider)
    assert await user_of(public, key("curve", "ES256").sign(claims)) == "alice"
    for authenticator, wrong in ((public, with_secret(claims)), (shared, key().sign(claims))):
        assert "algorithm" in await refusal(authenticator, wrong)
        for name in ("none", "None", None):
            assert "algorithm" in await refusal(authenticator, assembled({"alg": name, "kid": "first"}, claims))
    header = {"alg": "HS256", "kid": "first"}
    public_key_as_secret = assembled(header, claims, lambda signed: hmac.digest(key().pem(), signed, "sha256"))
    assert "algorithm" in await refusal(public, public_key_as_secret)
    assert "algorithm" in await refusal(shared, with_secret(claims, algorithm="HS512"))
    assert "algorithm" in await refusal(public, key("open").sign(claims, "PS256"))
    assert "algorithm" in await refusal(public, key("curve", "ES256").sign(claims, kid="open"))
    assert "signature" in await refusal(shared, with_secret(claims, "t" * 64))
    assert "signature" in await refusal(public, key("second").sign(claims, kid="first", jwk=key("second").jwk()))

    wider = await started(settings_for(provider, jwt_algorithms="RS256,PS256"))
    assert await user_of(wider, key("open").sign(claims, "PS256")) == "alice"
    assert "algorithm" in await refusal(wider, key().sign(claims, "PS256"))  # that key is published for RS256


async def test_what_is_not_a_jwt_is_refused(provider):
    authenticator = await started(settings_for(provider))
    nested = base64url_encode(b"[" * 20_000).decode()
    odd_key_id = assembled({"alg": "RS256", "kid": ["first"]}, claims_of(provider))
    for token in ("x", "a.b.c", "..", "é.é.é", f"{nested}.e30.", "W10.e30.", odd_key_id):
        assert "well-formed" in await refusal(authenticator, token)


async def test_entries_that_are_not_signing_keys_are_skipped(provider):
    others = [
        key("second").jwk(use="enc", alg="RSA-OAEP"),
        {"kty": "oct", "kid": "shared", "k": base64url_encode(SECRET.encode()).decode()},
        {"kty": "RSA", "kid": "cut-short", "n": "AQAB", "e": "AQAB"},
        {"kty": "future", "kid": "new"},
    ]
    provider.publish(*others, key(), issuer=provider.url)
    authenticator = await started(settings_for(provider))
    assert await user_of(authenticator, key().sign(claims_of(provider), kid=None)) == "alice"  # the only key
    assert "does not publish" in await refusal(authenticator, key("second").sign(claims_of(provider)))


async def test_rotation(provider, clock):
    authenticator = await started(settings_for(provider))
    old, new = (key(name).sign(claims_of(provider)) for name in ("first", "second"))
    provider.publish(key(), key("second"))
    assert await asyncio.gather(*(user_of(authenticator, token) for token in (new, old, new))) == ["alice"] * 3

    provider.publish(key("second"))
    clock.now += keys.REFRESH_SECONDS + 1
    assert await user_of(authenticator, old) == "alice"  # nobody waits for a routine refresh
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert "does not publish" in await refusal(authenticator, old)


async def test_a_withdrawn_key_is_refused_even_by_the_first_request_after_a_quiet_spell(provider, clock):
    authenticator = await started(settings_for(provider))
    provider.publish(key("second"))
    clock.now += 601
    assert "does not publish" in await refusal(authenticator, key().sign(claims_of(provider)))


async def test_made_up_key_ids_cost_the_provider_one_request(provider, clock):
    authenticator = await started(settings_for(provider, jwks_url=f"{provider.url}/keys"))
    tokens = [key().sign(claims_of(provider), kid=f"made-up-{number}") for number in range(10)]
    for _ in range(2):
        await asyncio.gather(*(refusal(authenticator, token) for token in tokens))
    assert len(provider.requests) == 1 + 1


@pytest.mark.parametrize("failure", [503, 404, "garbage", "hang-up"])
async def test_an_outage_of_the_provider(failure, provider, clock):
    authenticator = await started(settings_for(provider))
    known, new = (key(name).sign(claims_of(provider)) for name in ("first", "second"))
    provider.failure, provider.requests = failure, []
    clock.now += 23 * 3600
    for _ in range(5):
        assert await user_of(authenticator, known) == "alice"
        with pytest.raises(Unavailable):  # a 401 would log its user out
            await user_of(authenticator, new)
    assert await authenticator.ready()
    assert len(provider.requests) == 1

    clock.now += 2 * 3600
    with pytest.raises(Unavailable):
        await user_of(authenticator, known)
    assert not await authenticator.ready()

    provider.failure = None
    clock.now += keys.RETRY_SECONDS + 1
    assert await user_of(authenticator, known) == "alice"


async def test_a_wrong_address_stops_the_start(provider):
    provider.documents[f"{provider.url}/empty"] = {"keys": []}
    for settings, reason in [
        ({"jwks_url": f"{provider.url}/missing"}, "THREADGATE_JWKS_URL.*404"),
        ({"jwks_url": f"{provider.url}/empty"}, "no public signing key"),
        ({"jwks_url": f"{provider.url}/.well-known/openid-configuration"}, "not a key set"),
        ({"jwks_url": "keys.json"}, "THREADGATE_JWKS_URL.*http"),
        ({"jwt_issuer": f"{provider.url}/"}, "THREADGATE_JWT_ISSUER.*match exactly"),
        (
            {"extra_issuers": [{"jwt_issuer": f"{provider.url}/x", "jwt_audience": "api", "fixed_tenant": "x"}]},
            "THREADGATE_EXTRA_ISSUERS.*404",
        ),
    ]:
        with pytest.raises(StartupError, match=reason):
            await started(settings_for(provider, **settings))


async def test_remapped_claims(provider):
    names = {"claim_user": "a.b.c", "claim_tenant": "org.id", "claim_scope": "scp,app.can", "claim_session": "login"}
    authenticator = await started(settings_for(provider, **names, trust_client_scopes=True))
    moved = {"a": {}, "a.b": {"c": "pat"}, "org.id": "literal", "org": {"id": "nested"}, "login": "l-1"}
    token = key().sign(claims_of(provider, **moved, scp="one two", app={"can": [READ, 7]}))
    caller = await authenticator.authenticate(token, None)
    assert (caller.user_id, caller.tenant_id, caller.session_id) == ("pat", "literal", "l-1")
    assert caller.permissions == {"one", "two", READ}
    assert "org.id" in await refusal(authenticator, key().sign(claims_of(provider)))


async def test_a_fixed_tenant_outranks_the_token(provider):
    authenticator = await started(settings_for(provider, fixed_tenant="only"))
    for named in (None, "acme"):
        caller = await authenticator.authenticate(key().sign(claims_of(provider, tenant_id=named)), None)
        assert caller.tenant_id == "only"


async def test_the_session_is_the_claim_or_the_header_or_a_digest(provider):
    authenticator = await started(settings_for(provider))

    async def session(header, **changes):
        token = key().sign(claims_of(provider, exp=2**32, **changes))
        return (await authenticator.authenticate(token, header)).session_id

    assert await session("header", sid="claim") == "claim"
    assert await session("header") == await session("header", sid="a\x00") == "header"
    assert await session(None) == await session('not "a" label') == await session("x" * 129)
    assert await session(None) != await session(None, jti="another login")


async def test_a_signed_token_fits_the_settings_that_signed_it(provider):
    required = {"sid": "*", "azp": ["web", "app"], "app.kind": "user"}
    names = {"claim_user": "oid", "claim_tenant": "app.tenant", "allowed_tenants": "acme"}
    settings = settings_for(provider, jwt_secret=SECRET, jwt_algorithms="HS512", jwt_required_claims=required, **names)
    token = sign(settings, user="pat", tenant="acme", scopes=[READ])
    assert await user_of(await started(settings), token) == "pat"
    with pytest.raises(StartupError, match="acme"):
        sign(settings, user="pat", tenant="globex", scopes=[READ])


def test_a_gateway_that_starts_during_an_outage_recovers_and_follows_a_rotation(provider, launch, project):
    provider.failure = 503
    config = project(graphs={"chat": "threadgate.demo.graphs:chat"})
    gateway = launch(config=config, jwt_secret="", jwt_issuer=provider.url, jwt_audience="api")
    first, second = (key(name).sign(claims_of(provider)) for name in ("first", "second"))
    with httpx.Client(base_url=gateway.url, verify=False, trust_env=False) as http:

        def say(**headers):
            return http.post("/runs/wait", json={"assistant_id": "chat", "input": said("hello")}, headers=headers)

        refused(say(authorization=f"Bearer {first}"), 503, "unavailable")
        refused(http.get("/ready"), 503)
        provider.failure = None
        eventually(lambda: http.get("/ready").is_success)
        assert texts(ok(say(authorization=f"bearer {first}")))[0] == "hello"
        provider.publish(key("second"))
        eventually(lambda: say(authorization=f"Bearer {second}").is_success)
        refused(say(authorization=f"Bearer {first}"), 401, "invalid_token")
    assert not any(token.split(".")[2] in gateway.log_file.read_text() for token in (first, second))


def test_where_the_token_goes(gateway):
    token, http = gateway.token(), gateway.client()
    del http.headers["authorization"]

    def search(headers, **params):
        return http.post("/threads/search", json={}, headers=headers, params=params)

    answer = search({"X-Api-Key": token, "X-Session-ID": "tab-7"})
    ok(answer)
    (line,) = eventually(lambda: gateway.logs(request_id=answer.headers["x-request-id"]))
    assert (line["tenant_id"], line["user_id"], line["session_id"]) == ("acme", "alice", "tab-7")
    ok(search({"Authorization": f"Bearer {token}", "X-Api-Key": "a key for some other service"}))
    for headers in ({}, {"Authorization": f"Basic {token}"}, {"Authorization": "Bearer x", "X-Api-Key": token}):
        answer = search(headers, access_token=token)
        refused(answer, 401, "invalid_token")
        assert answer.headers["www-authenticate"] == "Bearer"


async def test_a_token_that_was_accepted_still_expires(provider):
    authenticator = await started(settings_for(provider, jwt_secret=SECRET, jwt_leeway_seconds=0))
    token = with_secret(claims_of(provider, exp=(expiry := int(time.time()) + 2)))
    assert await user_of(authenticator, token) == "alice"
    await asyncio.sleep(expiry - time.time() + 0.01)
    assert "expired" in await refusal(authenticator, token)
