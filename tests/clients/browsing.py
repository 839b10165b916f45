"""Chromium tabs that fail their test on a script error, a blocked load, or a request that strays."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=15_000)


# Playwright's event loop counts as running for as long as this lives, which would break other modules' async tests.
@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "These tests need Chromium on PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 800}, locale="en-US")
    context.set_default_timeout(15_000)
    page = context.new_page()
    page.faults, urls = [], []
    page.on("pageerror", lambda error: page.faults.append(error.message))
    # An answer of 4xx or 5xx is logged too, and is for each test to judge.
    page.on("console", lambda m: m.type == "error" and "Failed to load" not in m.text and page.faults.append(m.text))
    page.on("request", lambda request: urls.append(urlsplit(request.url)))
    yield page
    context.close()
    assert page.faults == []
    assert {url.hostname for url in urls if url.scheme.startswith("http")} == {"127.0.0.1"}
    assert not [url for url in urls if "eyJ" in url.path + url.query]


def visit(page, user, place):
    """Signs in as a User of tests.helpers, and opens `#/place`."""
    page.goto("about:blank")
    page.goto(f"{user.gateway.url}/console#tokens={user.gateway.token(user.name, user.tenant, **user.claims)}")
    page.get_by_role("navigation").wait_for(state="attached")
    go(page, place)


def go(page, place):
    page.evaluate("place => { location.hash = `#/${place}` }", place)


def press(scope, name, role="button"):
    scope.get_by_role(role, name=name, exact=True).click()


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def sees(page, selector, text):
    expect(page.locator(selector).filter(has_text=text).first).to_be_visible()
