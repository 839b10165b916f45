"""The console and /docs over HTTP. tests/clients has them in a browser."""

import html
import json
import re
import zipfile
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from hatchling.builders.wheel import WheelBuilder
from pydantic import SecretStr

from tests.console.sign_in_provider import SignInProvider
from tests.helpers import ADMIN, CLERK, READ, ok, refused
from threadgate.app import create_app
from threadgate.auth.tokens import Authenticator
from threadgate.console import sign_in
from threadgate.console.demo_link import demo_link
from threadgate.console.sign_in import ConsoleSignIn
from threadgate.errors import StartupError
from threadgate.project.policy import Policy
from threadgate.settings import Settings

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/threadgate/console"
ISSUER = {"jwt_issuer": "https://issuer.example", "jwt_audience": "api", "jwt_secret": SecretStr("s" * 32)}


@pytest.fixture
def anonymous(gateway):
    client = gateway.client()
    del client.headers["authorization"]
    return client


@pytest.fixture
def provider():
    with SignInProvider() as server:
        yield server


@pytest.fixture
def unstarted(project):
    """A client of an application in this process. The pages need no database."""

    def client(http=None, **settings):
        config = project(graphs={"chat": "threadgate.demo.graphs:chat"}, http=http or {})
        app = create_app(Settings(**ISSUER | settings, database_url=SecretStr("postgresql://unused")), config)
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")

    return client


def policy_of(response):
    return dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))


def everything_loaded_by(client, page):
    """The page, what it links to, and what that imports."""
    responses, waiting = {}, [page]
    while waiting:
        if (path := waiting.pop()) not in responses:
            assert not urlsplit(path).netloc, path
            responses[path] = response = client.get(path).raise_for_status()
            if path == page:
                waiting += [urljoin(path, link) for link in re.findall(r'(?:src|href)="([^"]+)"', response.text)]
            elif path.startswith("/console/"):
                waiting += [urljoin(path, link) for link in re.findall(r'^import .* "(.+)";', response.text, re.M)]
    return responses


@pytest.mark.parametrize("page", ["/console", "/docs"])
def test_a_page_loads_only_from_the_gateway(anonymous, page):
    types = {"": "text/html", ".js": "javascript", ".css": "text/css", ".svg": "image/svg+xml", ".png": "image/png"}
    responses = everything_loaded_by(anonymous, page)
    assert len(responses) > 3
    for path, response in responses.items():
        assert types[Path(path).suffix] in response.headers["content-type"]
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["referrer-policy"] == "no-referrer"
        policy = policy_of(response)
        assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
        assert {word for rule in policy.values() for word in rule.split()} <= {"'none'", "'self'", "'script'", "data:"}
    assert anonymous.get(f"{page}/").headers["location"] == f"..{page}"


def test_every_file_of_the_console_is_used(anonymous):
    files = {f"/console/{file.relative_to(PACKAGE / 'static')}" for file in (PACKAGE / "static").rglob("*.*")}
    assert everything_loaded_by(anonymous, "/console").keys() == files | {"/console"}


def test_an_unchanged_file_is_not_sent_again(anonymous):
    first = anonymous.get("/console/main.js")
    assert first.headers["cache-control"] == "no-cache"
    assert anonymous.get("/console/main.js", headers={"if-none-match": first.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("page", ["/console", "/docs"])
@pytest.mark.parametrize(
    "name", ["missing.js", "lib", "%2e%2e/routes.py", "..%2froutes.py", "a%00.js", "x" * 5000], ids=len
)
def test_nothing_but_its_files_is_served(anonymous, page, name):
    refused(anonymous.get(f"{page}/{name}"), 404)


def test_the_files_ship_in_the_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [file for file in PACKAGE.rglob("*.*") if "__pycache__" not in file.parts]
    assert {str(file.relative_to(ROOT / "src")) for file in files} <= set(zipfile.ZipFile(wheel).namelist())


def test_the_caller_is_the_token_as_the_gateway_reads_it(gateway):
    client = gateway.client("dora", "globex", permissions=["email", ADMIN], roles=["member"], session="s1")
    expected = {"tenant_id": "globex", "user_id": "dora", "session_id": "s1", "roles": ["member"]}
    assert ok(client.get("/caller")) == expected | {"permissions": [*CLERK, ADMIN]}


@pytest.mark.parametrize(("key", "served"), [("disable_ui", "/docs"), ("disable_meta", "/console")])
async def test_a_page_can_be_turned_off(unstarted, key, served):
    client = unstarted({key: True})
    paths = ["/console", "/console/main.js", "/docs", "/docs/start.js"]
    assert [path for path in paths if (await client.get(path)).is_success] == [p for p in paths if p.startswith(served)]


async def test_only_the_token_endpoint_is_added_to_the_policy(unstarted):
    urls = {
        "console_authorization_url": "https://login.example/a",
        "console_token_url": "https://id.example:8443/t?a=b",
    }
    response = await unstarted(console_client_id='"><b>', **urls).get("/console")
    assert policy_of(response)["connect-src"] == "'self' https://id.example:8443"
    assert json.loads(html.unescape(re.search('"sign-in" content="([^"]*)"', response.text)[1]))["client_id"] == '"><b>'


@pytest.mark.parametrize("url", [None, "http://id.example/token", "https://id.example; script-src *", "javascript:1"])
def test_a_wrong_provider_url_stops_start_up(url):
    with pytest.raises(StartupError, match="THREADGATE_CONSOLE_TOKEN_URL"):
        ConsoleSignIn(Settings(console_authorization_url="https://login.example/a", console_token_url=url))


async def test_discovery_is_not_repeated_for_each_visitor(provider):
    for provider.failure in (503, None):
        provider.requests.clear()
        source = ConsoleSignIn(Settings(jwt_issuer=provider.url, console_client_id="console"))
        urls = [(await source.options()).get("token_url") for _ in range(3)]
        assert urls == [None if provider.failure else f"{provider.url}/token"] * 3
        assert len(provider.requests) == 1


async def test_sign_in_comes_back_after_an_outage_and_then_outlasts_one(provider, monkeypatch):
    monkeypatch.setattr(sign_in, "RETRY_SECONDS", -1)
    monkeypatch.setattr(sign_in, "REFRESH_SECONDS", -1)
    source = ConsoleSignIn(Settings(jwt_issuer=provider.url, console_client_id="console"))
    for provider.failure, offered in [("hang-up", False), (None, True), ("garbage", True)]:
        assert ("authorization_url" in await source.options()) is offered


async def test_the_demo_link_has_a_reviewer_for_the_projects_own_roles():
    settings, policy = Settings(**ISSUER), Policy(graphs={"refund": {"reviewers": ["support"]}})
    link = urlsplit(demo_link("http://127.0.0.1:2024", settings, policy))
    assert (link.path, link.query) == ("/console", "")
    authenticator = Authenticator(settings, policy.permissions_of)
    users = [await authenticator.authenticate(one, None) for one in link.fragment.removeprefix("tokens=").split(",")]
    assert [user.user_id for user in users if policy.reviewed_by(user)] == ["fiona"]
    assert [user.user_id for user in users if READ not in user.permissions] == ["admin"]
    assert [user.tenant_id for user in users] == ["demo"] * 4 + ["other"]
