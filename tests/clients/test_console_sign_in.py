"""The ways into the console, and /docs, in Chromium. The gateway with a provider sits under a mount prefix."""

# ruff: noqa: F811
import json

import pytest
from playwright.sync_api import expect

from tests.clients.browsing import browser, page, press, say, sees  # noqa: F401
from tests.console.sign_in_provider import AUDIENCE, CLIENT_ID, SCOPE, SignInProvider
from tests.helpers import ADMIN
from threadgate.cli.development import DEMO
from threadgate.console.demo_link import demo_link
from threadgate.project.policy import load_policy
from threadgate.settings import IssuerSettings
from threadgate.testing import GatewayProcess

SIGN_IN = "Sign in with your organisation"


@pytest.fixture(scope="module")
def running_provider(new_database):
    with SignInProvider() as provider:
        settings = {
            "JWT_ISSUER": provider.url,
            "JWT_AUDIENCE": AUDIENCE,
            "JWT_SECRET": "",
            "MOUNT_PREFIX": "/agents",
            "CONSOLE_CLIENT_ID": CLIENT_ID,
            "CONSOLE_SCOPES": SCOPE,
            "CONSOLE_AUTHORIZATION_PARAMETERS": json.dumps({"audience": AUDIENCE}),
        }
        variables = {f"THREADGATE_{name}": value for name, value in settings.items()}
        with GatewayProcess(DEMO, new_database(), variables) as gateway:
            provider.redirect_uri = f"{gateway.url}/agents/console"
            yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.answer, running_provider.grants = {}, []
    return running_provider


def start_thread(page, graph, text):
    press(page, "New thread", "link")
    page.get_by_role("button", name=graph).click()
    say(page, text)


def replace_token(page, token):
    change = """token => {
        const session = JSON.parse(sessionStorage["threadgate.session"]);
        session.accounts[0].token = token;
        sessionStorage["threadgate.session"] = JSON.stringify(session);
    }"""
    page.evaluate(change, token)
    page.reload()


def test_signing_in_renewing_and_signing_out(page, provider):
    page.goto(f"{provider.redirect_uri}/#/approvals")
    press(page, SIGN_IN)
    sees(page, ".account", "alice · acme")
    assert page.url == f"{provider.redirect_uri}#/approvals"
    assert (page.evaluate("localStorage.length"), page.context.cookies()) == (0, [])
    press(page, "Threads", "link")
    replace_token(page, provider.token(exp=1))
    start_thread(page, "chat", "Hello")
    sees(page, ".message", "That was your first message here.")
    assert provider.grants == ["authorization_code", "refresh_token"]
    press(page, "Sign out")
    assert "eyJ" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_session_that_cannot_be_renewed_ends_with_the_reason(page, provider):
    page.goto(provider.redirect_uri)
    press(page, SIGN_IN)
    sees(page, ".account", "alice")
    provider.refresh_tokens.clear()
    replace_token(page, provider.token(exp=1))
    sees(page, ".welcome [role=alert]", "The token has expired.")


@pytest.mark.parametrize(
    ("answer", "message", "grants"),
    [
        ({"state": "another"}, "not started in this tab", []),
        ({"code": "issued-to-another-browser"}, "invalid_grant", ["authorization_code"]),
        ({"error": "access_denied", "error_description": "<b>No</b>"}, "refused: <b>No</b>", []),
    ],
)
def test_a_wrong_answer_signs_nobody_in(page, provider, answer, message, grants):
    provider.codes["issued-to-another-browser"], provider.answer = "the challenge of another verifier", answer
    page.goto(provider.redirect_uri)
    press(page, SIGN_IN)
    sees(page, ".welcome [role=alert]", message)
    assert (page.url, provider.grants) == (provider.redirect_uri, grants)


def test_pasting_a_token(page, provider):
    page.goto(provider.redirect_uri)
    for pasted, message in [
        ("not…a token", "That is not a token"),
        (provider.token(aud="other"), "another audience"),
        (provider.token(scope="openid"), "needs the permission thread:read"),
        (f' Bearer "{provider.token(sub="root", scope=ADMIN)}" ', "Export CSV"),
    ]:
        page.get_by_label("access token").fill(pasted)
        page.keyboard.press("Enter")
        sees(page, "main", message)


def test_the_demo_link_shows_review_and_isolation(page, new_database):
    with GatewayProcess(DEMO, new_database()) as gateway:
        names = ("jwt_issuer", "jwt_audience", "jwt_secret")
        issuer = IssuerSettings(**{name: gateway.environment[f"THREADGATE_{name.upper()}"] for name in names})
        page.goto(demo_link(gateway.url, issuer, load_policy(DEMO.parent, ["transfer"])))
        start_thread(page, "transfer", "Pay the invoice")
        sees(page, ".card", "Request from alice")
        assert "eyJ" not in page.url
        viewer = page.get_by_label("Signed in as")
        for stranger in ("bob · demo", "oscar · other"):
            viewer.select_option(label=stranger)
            sees(page, ".detail", "Thread not found")
            sees(page, ".master", "No threads yet")
        viewer.select_option(label="fiona · demo (finance)")
        press(page, "Edit")
        page.get_by_label("amount").fill("80")
        press(page, "Approve with this answer")
        sees(page, ".message", "Paid 80 to")
        viewer.select_option(label="admin · demo")
        expect(page.locator("tbody tr").first).to_contain_text("approvedfiona")
        page.goto("about:blank")


def test_a_link_with_tokens_is_refused_away_from_localhost(browser, provider):
    page = browser.new_page()
    elsewhere = provider.redirect_uri.replace("127.0.0.1", "gateway.localhost")
    page.goto(f"{elsewhere}#tokens={provider.token()}")
    sees(page, ".welcome [role=alert]", "only on localhost")
    assert page.url == elsewhere
    page.close()


def test_the_api_reference_works_offline(page, provider):
    page.goto(provider.redirect_uri.replace("/console", "/docs"))
    sees(page, ".info", "OAS 3.1")
    operation = page.locator("#operations-meta-alive")
    operation.locator(".opblock-summary-control").click()
    press(operation, "Try it out")
    press(operation, "Execute")
    expect(operation.locator(".live-responses-table")).to_contain_text('"ok": true')
    expect(operation.locator(".request-url")).to_contain_text("/agents/ok")
