"""The recipes of docs/identity.md, each with tokens of its provider's shape."""

import json
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

from tests.helpers import ADMIN, CLERK, READ, RUN, ok, refused
from tests.identity_provider import Provider, key, refusal, started
from threadgate.project.policy import Policy
from threadgate.settings import load_settings

PAGE = (Path(__file__).parents[2] / "docs/identity.md").read_text()
RECIPES = dict(re.findall(r"^### ([^\n]+)\n.*?```dotenv\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
POLICY = Policy.model_validate(tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]))

PERSON = "0f6e1c52-7d0b-4b6f-9d53-5a1f3c2e8b77"
ONE, TWO, THREE, API = ("-".join(digit * length for length in (8, 4, 4, 4, 12)) for digit in "1239")
ENTRA = "https://login.microsoftonline.com/{}/v2.0".format
ENTRA_CLAIMS = {"iss": ENTRA(ONE), "aud": API, "tid": ONE, "oid": PERSON, "sub": "Ab-c_d", "scp": f"{READ} {RUN}"}
COGNITO = "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_Example"
MAIN, GLOBEX = "https://id.example.com/realms/main", "https://id.example.com/realms/globex"
OKTA = "https://example.okta.com/oauth2/default"


@dataclass
class Shape:
    keys_at: str
    claims: dict
    caller: tuple  # tenant, user, permissions and roles
    session: str | None = None
    discovery: bool = False
    algorithm: str = "RS256"
    key_members: dict = field(default_factory=dict)
    also: list = field(default_factory=list)  # other forms of the same person's claims
    refused: list = field(default_factory=list)  # changed claims, and a word of the reason


SHAPES = {
    "Auth0": Shape(
        "https://example.eu.auth0.com/.well-known/jwks.json",
        {
            "iss": "https://example.eu.auth0.com/",
            "aud": ["https://agents.example.com", "https://example.eu.auth0.com/userinfo"],
            "sub": "auth0|6553da60",
            "org_id": "org_9ybs",
            "scope": "openid profile",
            "permissions": [READ, RUN],
            "https://example.com/roles": ["finance"],
        },
        ("org_9ybs", "auth0|6553da60", {READ, RUN}, {"finance"}),
        discovery=True,
        also=[{"aud": "https://agents.example.com"}],
        refused=[({"iss": "https://example.eu.auth0.com"}, "issuer"), ({"org_id": None}, "org_id")],
    ),
    "Keycloak": Shape(
        f"{MAIN}/protocol/openid-connect/certs",
        {
            "iss": MAIN,
            "aud": ["threadgate", "account"],
            "sub": "f:ldap:j.doe",
            "sid": "s-1",
            "azp": "web",
            "organization": ["acme"],
            "scope": "openid organization",
            "realm_access": {"roles": ["member"]},
            "resource_access": {"threadgate": {"roles": ["finance"]}, "account": {"roles": ["manage-account"]}},
        },
        ("acme", "f:ldap:j.doe", set(CLERK), {"member", "finance"}),
        "s-1",
        discovery=True,
        also=[{"organization": "acme"}, {"organization": {"acme": {"id": PERSON}}}, {"organization": {"acme": {}}}],
        refused=[
            ({"organization": ["acme", "globex"]}, "several"),
            ({"aud": None}, "aud"),
            ({"sub": None}, "sub"),
            ({"typ": "ID"}, "ID token"),
            *(({"typ": kind}, "Send an access token") for kind in ("Logout", "Refresh", "Offline")),
        ],
    ),
    "Microsoft Entra ID, one directory": Shape(
        f"https://login.microsoftonline.com/{ONE}/discovery/v2.0/keys",
        ENTRA_CLAIMS | {"roles": ["member"]},
        ("acme", PERSON, {READ, RUN}, {"member"}),
        discovery=True,
        key_members={"alg": None, "issuer": ENTRA("{tenantid}")},
        refused=[({"iss": ENTRA(TWO), "tid": TWO}, "issuer"), ({"scp": None, "nonce": "n"}, "ID token")],
    ),
    "Microsoft Entra ID, many directories": Shape(
        "https://login.microsoftonline.com/common/discovery/v2.0/keys",
        ENTRA_CLAIMS,
        (ONE, PERSON, {READ}, set()),
        also=[{"scp": None, "azp": API}],  # an application's own token
        key_members={"alg": None, "issuer": ENTRA("{tenantid}")},
        refused=[({"tid": TWO}, "does not match"), ({"iss": ENTRA(THREE), "tid": THREE}, "may not speak")],
    ),
    "AWS Cognito": Shape(
        f"{COGNITO}/.well-known/jwks.json",
        {
            "iss": COGNITO,
            "sub": PERSON,
            "client_id": "exampleclientid",
            "token_use": "access",
            "origin_jti": "j-1",
            "tenant_id": "acme",
            "scope": "server.1/read",
            "cognito:groups": ["member"],
        },
        ("acme", PERSON, set(CLERK), {"member"}),
        "j-1",
        refused=[({"client_id": "another"}, "client_id"), ({"token_use": "id"}, "token_use")],
    ),
    "Okta": Shape(
        f"{OKTA}/v1/keys",
        {
            "iss": OKTA,
            "aud": "api://default",
            "sub": "j.doe@example.com",
            "uid": "00u1abc",
            "tenant_id": "acme",
            "scp": [READ, RUN],
            "groups": ["Finance Team", "member"],
        },
        ("acme", "00u1abc", {READ, RUN}, {"Finance Team", "member"}),
        discovery=True,
        refused=[({"uid": None}, "uid")],
    ),
    "Clerk": Shape(
        "https://clerk.example.com/.well-known/jwks.json",
        {
            "iss": "https://clerk.example.com",
            "azp": "https://app.example.com",
            "sub": "user_2x",
            "sid": "sess_2y",
            "o": {"id": "org_2z", "rol": "member", "per": "manage,read", "fpm": "1"},
        },
        ("org_2z", "user_2x", set(CLERK), {"member"}),
        "sess_2y",
        also=[{"azp": "https://example.com"}, {"sts": "active"}],
        refused=[
            ({"azp": "https://other.example"}, "azp"),
            ({"azp": None}, "azp"),
            ({"o": None}, "o.id"),
            ({"sts": "pending"}, "pending"),
        ],
    ),
    "Supabase": Shape(
        "https://example.supabase.co/auth/v1/.well-known/jwks.json",
        {
            "iss": "https://example.supabase.co/auth/v1",
            "aud": "authenticated",
            "sub": PERSON,
            "session_id": "s-2",
            "role": "authenticated",
            "is_anonymous": False,
            "app_metadata": {"provider": "email", "tenant_id": "acme"},
            "user_metadata": {"tenant_id": "globex", "roles": ["member"]},
        },
        ("acme", PERSON, {READ}, set()),
        "s-2",
        algorithm="ES256",
        also=[{"aud": ["authenticated"]}],
        refused=[({"is_anonymous": value}, "is_anonymous") for value in (True, None, 0)],
    ),
    "Firebase and Identity Platform": Shape(
        "https://www.googleapis.com/robot/v1/metadata/x509/securetoken@system.gserviceaccount.com",
        {
            "iss": "https://securetoken.google.com/example-project",
            "aud": "example-project",
            "sub": "u" * 128,
            "firebase": {"tenant": "acme-x1", "sign_in_provider": "password", "identities": {}},
            "roles": ["member"],
        },
        ("acme-x1", "u" * 128, set(CLERK), {"member"}),
        refused=[
            ({"iss": "https://securetoken.google.com/other", "aud": "other"}, "audience"),
            ({"firebase": {"tenant": "acme-x1", "sign_in_provider": "anonymous"}}, "sign_in_provider"),
        ],
    ),
    "WorkOS": Shape(
        "https://api.workos.com/sso/jwks/client_example",
        {
            "iss": "https://api.workos.com/user_management/client_example",
            "sub": "user_01H",
            "sid": "session_01J",
            "org_id": "org_01K",
            "role": "finance",
            "roles": ["finance", "staff"],
            "permissions": [READ, RUN],
        },
        ("org_01K", "user_01H", {READ, RUN}, {"finance", "staff"}),
        "session_01J",
        refused=[({"sid": None}, "sid"), ({"org_id": None}, "org_id")],
    ),
}


class Internet(Provider):
    """Every https address is a path of this server, in recipes and in claims alike."""

    def local(self, value):
        return json.loads(json.dumps(value).replace("https://", f"{self.url}/"))

    def token(self, signer, claims):
        return signer.sign(self.local(claims))

    async def follow(self, recipe, folder):
        (folder / ".env").write_text(self.local(RECIPES[recipe]))
        return await started(load_settings(_env_file=folder / ".env"), POLICY)


@pytest.fixture
def internet():
    with Internet() as server:
        yield server


def test_every_recipe_is_tested():
    assert RECIPES.keys() == {*SHAPES, "Several issuers"}


@pytest.mark.parametrize("name", SHAPES)
async def test_recipe(name, internet, tmp_path):
    shape, local = SHAPES[name], internet.local
    signer, issuer = key("first", shape.algorithm), shape.claims["iss"] if shape.discovery else None
    at = internet.publish(
        key("second"), signer.jwk(**local(shape.key_members)), at=local(shape.keys_at), issuer=local(issuer)
    )
    if "x509" in at:
        internet.documents[at] = {one.name: one.certificate() for one in (key("second"), signer)}
    authenticator = await internet.follow(name, tmp_path)

    for change in [{}, *shape.also]:
        caller = await authenticator.authenticate(internet.token(signer, shape.claims | change), "from-header")
        ours = {permission for permission in caller.permissions if permission.startswith(("thread:", "tenant:"))}
        assert (caller.tenant_id, caller.user_id, ours, caller.roles) == shape.caller
        assert caller.session_id == (shape.session or "from-header")
    for change, word in [*shape.refused, ({"iss": "https://other.example"}, "issuer"), ({"exp": 1}, "expired")]:
        assert word in await refusal(authenticator, internet.token(signer, shape.claims | change))
    assert "signature" in await refusal(
        authenticator, key("third", shape.algorithm).sign(local(shape.claims), kid="first")
    )


async def test_an_entra_key_of_one_directory_cannot_sign_for_another(internet, tmp_path):
    name = "Microsoft Entra ID, many directories"
    internet.publish(key().jwk(issuer=internet.local(ENTRA(TWO))), at=internet.local(SHAPES[name].keys_at))
    authenticator = await internet.follow(name, tmp_path)
    own = internet.token(key(), ENTRA_CLAIMS | {"iss": ENTRA(TWO), "tid": TWO})
    assert (await authenticator.authenticate(own, None)).tenant_id == TWO
    assert "its key" in await refusal(authenticator, internet.token(key(), ENTRA_CLAIMS))


async def test_one_issuer_cannot_claim_anothers_tenants(internet, tmp_path):
    signers = {MAIN: key("first"), GLOBEX: key("second"), OKTA: key("third")}
    for issuer, signer in signers.items():
        internet.publish(signer, at=internet.local(f"{issuer}/keys"), issuer=internet.local(issuer))
    authenticator = await internet.follow("Several issuers", tmp_path)

    def token(issuer, tenant, signer=None):
        audience = "api://default" if issuer == OKTA else "threadgate"
        claims = {"iss": issuer, "aud": audience, "sub": "pat", "uid": "pat", "tenant_id": tenant}
        return internet.token(signer or signers[issuer], claims)

    for issuer, named, tenant in [
        (MAIN, "acme", "acme"),
        (GLOBEX, None, "globex"),
        (GLOBEX, "acme", "globex"),
        (OKTA, "initech-labs", "initech-labs"),
    ]:
        assert (await authenticator.authenticate(token(issuer, named), None)).tenant_id == tenant
    for issuer, named in [(MAIN, "globex"), (MAIN, "initech"), (OKTA, "acme"), (OKTA, "globex")]:
        assert "may not speak" in await refusal(authenticator, token(issuer, named))
    assert "does not publish" in await refusal(authenticator, token(GLOBEX, "globex", signers[MAIN]))
    assert "not trusted" in await refusal(authenticator, token("https://other.example", "acme", signers[MAIN]))


@pytest.mark.parametrize("name", SHAPES)
async def test_what_a_client_asks_for_gives_a_user_nothing(name, internet, tmp_path):
    shape, local = SHAPES[name], internet.local
    signer = key("first", shape.algorithm)
    internet.publish(signer, at=local(shape.keys_at), issuer=local(shape.claims["iss"]))
    authenticator = await internet.follow(name, tmp_path)
    asked = f"{READ} {ADMIN} payments:write"
    claims = {"azp": "console"} | shape.claims | {"scope": asked, "scp": asked}
    caller = await authenticator.authenticate(internet.token(signer, claims), None)
    assert {READ} <= caller.permissions <= shape.caller[2]


def test_only_a_role_lets_the_console_erase_a_tenant(internet, launch, project):
    config = project("chat", files={"threadgate.toml": f'[roles]\nboss = ["{READ}", "{ADMIN}"]'})
    gateway = launch(
        config=config,
        jwt_secret="",
        jwt_issuer=OKTA,
        jwt_audience="api",
        jwks_url=internet.publish(key()),
        claim_scope="scp",
    )

    def erase(scopes, roles):
        token = key().sign(
            {"iss": OKTA, "aud": "api", "sub": "pat", "tenant_id": "acme", "scp": scopes, "roles": roles}
        )
        return httpx.delete(f"{gateway.url}/admin/tenants/acme", headers={"Authorization": f"Bearer {token}"})

    refused(erase([READ, ADMIN], []), 403)
    refused(erase([READ], ["boss"]), 403)
    ok(erase([READ, ADMIN], ["boss"]))
    ok(erase(["openid"], ["boss"]))
