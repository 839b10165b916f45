"""The console in Chromium, against a real gateway."""

# ruff: noqa: F811
import csv
import itertools
import json
import re

import pytest
from playwright.sync_api import expect

from tests.auth.support import Member
from tests.clients.browsing import browser, go, page, press, say, sees, visit  # noqa: F401
from tests.helpers import ADMIN, APPROVE, CLERK, READ, User, eventually, ok, said, sql, unique

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script></textarea><a href="javascript:alert(3)">'
WORDS = "".join(f"w{number} " for number in range(20))


def paused(user, graph, input):
    thread = user.thread(graph)
    thread.wait(input)
    return thread


def review(page, user, thread, **filters):
    visit(page, user, f"approvals/{thread.pending(**filters)[0]['approval_id']}")


def assert_fits(page):
    boxes = page.locator("html, main, .detail, .master, .log")
    assert boxes.evaluate_all("all => all.filter(box => box.scrollWidth > box.clientWidth).map(b => b.className)") == []


def test_a_reply_streams_and_survives_a_reload(page, alice, effects, tag):
    visit(page, alice, "threads")
    sees(page, ".empty", "No threads yet")
    press(page, "New thread", "link")
    more, tokens = (page.get_by_role("button", name=name, exact=True) for name in ("Show more", "tokens"))
    while not tokens.is_visible():
        shown = page.get_by_role("button").count()
        more.click()
        expect(page.get_by_role("button")).not_to_have_count(shown)
    tokens.click()
    answer = page.locator("[data-speaker=Assistant] p")
    with effects.holding(tag):
        say(page, tag)
        expect(answer).to_have_text(WORDS[:30])
        with page.expect_request(re.compile("/stream$")) as rejoining:
            page.reload()
        assert rejoining.value.headers["last-event-id"] == "-1"
        expect(answer).to_have_text(WORDS[:30])
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    expect(page.locator(".message p")).to_have_text([tag, WORDS])
    sees(page, ".links a", tag)
    press(page, "Runs", "tab")
    expect(page.locator(".timeline .badge")).to_have_text(["success"])
    press(page, "Checkpoints", "tab")
    expect(page.locator(".timeline summary")).to_contain_text(["finished", "before speak", "input"])


def test_a_broken_stream_goes_on_after_its_last_event(page, alice, effects, tag):
    thread = alice.thread("tokens")
    with effects.holding(tag):
        run_id = thread.start(said(tag), stream_mode=["values", "messages-tuple"])
        with thread.rejoining(run_id) as events:
            early = list(itertools.islice(events, 6))
        frames = "".join(f"event: {one.name}\ndata: {json.dumps(one.data)}\nid: {one.id}\n\n" for one in early)
        page.route("**/stream", lambda route: route.fulfill(body=frames + "event: messages\ndata: [{"), times=1)
        with page.expect_request(lambda request: request.headers.get("last-event-id") == str(early[-1].id)):
            visit(page, alice, f"threads/{thread.id}")
        expect(page.locator("[data-speaker=Assistant] p")).to_have_text(WORDS[:30])
        press(page, "Stop")
        sees(page, ".log", "Stopped before speak.")
    press(page, "Continue")
    expect(page.locator(".message p")).to_have_text([tag, WORDS])


def test_a_reviewer_decides_on_a_phone(page, gateway, effects, tag):
    tenant = unique()
    clerk = User(gateway, tenant=tenant, permissions=CLERK)
    thread = paused(clerk, "transfer", {"tag": tag, "amount": 250, "log": ["x" * 300]})
    page.set_viewport_size({"width": 340, "height": 640})
    visit(page, clerk, f"threads/{thread.id}")
    sees(page, ".card", "Waiting for someone who has thread:approve")
    assert_fits(page)
    reviewer = User(gateway, tenant=tenant, permissions=[READ, APPROVE], roles=["finance"])
    visit(page, reviewer, "approvals")
    expect(page.locator(".count")).to_have_text("1")
    page.get_by_role("link", name="pay: 250").click()
    sees(page, ".card", f"Request from {clerk.name}")
    sees(page, ".facts", tag)
    assert_fits(page)
    press(page, "Open the thread", "link")
    expect(page.locator(".node[data-mark=paused] text")).to_have_text(["ask"])
    page.get_by_label("Comment").fill("Matches the invoice")
    press(page, "Approve")
    sees(page, ".facts", "paid:250")
    (approval,) = clerk.inbox()
    assert (approval["decided_by"], approval["comment"]) == (reviewer.name, "Matches the invoice")
    assert effects.of(tag) == ["pay"]
    press(page, "← Approvals", "link")
    sees(page, ".empty", "Nothing is waiting")
    assert ok(User(gateway, tenant=tenant, permissions=[ADMIN]).get("/audit?action=denied")) == []


def test_a_refused_decision_says_why_and_keeps_the_comment(page, alice, tag):
    review(page, alice, paused(alice, "transfer", {"tag": tag}))
    page.get_by_label("Comment").fill("Trust me")
    press(page, "Approve")
    sees(page, "[role=alert]", "one of the roles: finance")
    expect(page.get_by_label("Comment")).to_have_value("Trust me")


def test_rejecting_by_keyboard_alone(page, alice, effects, tag):
    older = paused(alice, "payment", {"tag": tag, "amount": 1})
    paused(alice, "payment", {"tag": unique(), "amount": 2})
    visit(page, alice, "approvals")
    expect(page.locator(".links a")).to_have_count(2)
    for key in ("Tab", "Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    sees(page, ".card", "pay1")
    for key in ("Tab", "Tab", "N", "o", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    sees(page, ".card .badge", "rejected")
    assert [one["comment"] for one in alice.inbox(thread_id=older.id)] == ["No"]
    assert effects.of(tag) == []


def test_an_edited_answer_keeps_numbers_exact(page, alice, tag):
    thread = paused(alice, "payment", {"tag": tag, "amount": 2**53 + 1})
    review(page, alice, thread)
    sees(page, ".card", str(2**53 + 1))
    press(page, "Edit")
    page.get_by_label("pay", exact=True).fill("12,5")
    press(page, "Approve with this answer")
    sees(page, "[role=alert]", "pay is not valid JSON")
    page.get_by_label("pay", exact=True).fill(str(2**53 + 3))
    press(page, "Approve with this answer")
    sees(page, "h3", "State after this decision")
    assert thread.get()["values"]["answer"] == {"pay": 2**53 + 3}


def test_an_answer_follows_its_schema(page, alice, tag):
    thread = paused(alice, "typed_answer", {"tag": tag})
    review(page, alice, thread)
    page.get_by_label("limit").fill("true")
    press(page, "Approve with this answer")
    sees(page, "[role=alert]", "value.limit must satisfy type: integer")
    page.get_by_label("limit").fill("40")
    press(page, "Approve with this answer")
    eventually(lambda: thread.get()["values"].get("answer") == 40)


def test_a_question_is_answered_without_the_right_to_approve(page, alice, tag):
    thread = paused(alice, "clarifying", {"tag": tag})
    visit(page, alice.but(permissions=CLERK), "approvals")
    press(page, "Questions", "tab")
    page.get_by_role("link", name="which account?").click()
    page.get_by_label("Answer").fill("0042")
    press(page, "Answer")
    sees(page, "h3", "State after this decision")
    assert thread.get()["values"]["log"] == ["0042"]


@pytest.mark.parametrize("graph", ["reviewed_agent", "per_call_agent"])
def test_tool_calls_are_edited_and_refused_one_by_one(page, alice, effects, graph):
    first, second, edited = unique(), unique(), unique()
    thread = paused(alice, graph, said(f"send {first} {second}"))
    visit(page, alice, f"threads/{thread.id}")
    card = page.locator(".card").filter(has_text=first)
    press(card, "Edit")
    card.get_by_label("tag").first.fill(edited)
    if graph == "per_call_agent":
        press(card, "Send decisions")
        expect(card).to_be_hidden()
        card = page.locator(".card").filter(has_text=second)
        press(card, "Edit")
    card.get_by_label("Decision").last.select_option("reject")
    card.get_by_label("Reason for the model").fill("Wrong customer")
    press(card, "Send decisions")
    sees(page, "[data-speaker=Tool]", "Wrong customer")
    sees(page, "[data-speaker=Assistant]", "I heard")
    assert [effects.of(tag) for tag in (first, second, edited)] == [[], [], ["send"]]


def test_a_breakpoint_and_a_retry_are_edited_through_the_state(page, alice, effects, tag):
    thread = alice.thread("gated", metadata={"graph_id": "gated"})
    visit(page, alice, f"threads/{thread.id}")
    expect(page.get_by_label("Send as JSON")).to_be_checked()
    say(page, json.dumps({"tag": tag, "amount": 100}))

    def edit_and_approve(amount):
        press(page, "Edit")
        page.get_by_label("amount").fill(amount)
        press(page, "Save state")
        press(page, "Approve")

    sees(page, ".card", "Breakpoint")
    with effects.holding(f"{tag}-fails"):
        edit_and_approve("70")
        sees(page, ".card", "may have taken effect")
        sees(page, "[role=alert]", "Request ")
        expect(page.locator(".node[data-mark=failed] text")).to_have_text(["pay"])
    edit_and_approve("60")
    sees(page, ".log", "paid:60")
    assert thread.get()["values"]["log"] == ["prepared", "paid:60"]


def test_two_reviewers_approve_one_after_the_other(page, gateway, effects, tag):
    tenant = unique("tenant")
    thread = paused(User(gateway, tenant=tenant, permissions=CLERK), "two_people", {"tag": tag})
    for given in (0, 1):
        reviewer = User(gateway, tenant=tenant, permissions=[READ, APPROVE], roles=["finance"])
        page.goto("about:blank")
        review(page, reviewer, thread)
        sees(page, ".card", f"{given} of 2")
        assert effects.of(tag) == []
        press(page, "Approve")
        sees(page, ".card", f"{given + 1} of 2")
    effects.reach(tag, "pay")


def test_sharing_and_deleting(page, alice, bob):
    thread = paused(alice, "chat", said("ours"))
    visit(page, alice, f"threads/{thread.id}")
    press(page, "Sharing", "tab")
    page.get_by_label("User id").fill(bob.name)
    page.get_by_label("Send messages").check()
    press(page, "Share")
    sees(page, ".inspector li", "read, run")
    thread.by(bob).wait(said("from bob"))
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    sees(page, ".message", "ours | from bob")
    press(page, f"Remove {bob.name}")
    sees(page, ".inspector", "Not shared with anyone")
    assert bob.get(thread.path).status_code == 404
    press(page, "Delete")
    page.keyboard.press("Enter")  # the focus starts on Cancel
    expect(page.get_by_role("dialog")).to_be_hidden()
    ok(alice.get(thread.path))
    press(page, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    sees(page, ".empty", "No threads yet")
    assert alice.get(thread.path).status_code == 404


def test_markup_stays_text(page, gateway, tag):
    user = User(gateway, MARKUP, unique(), permissions=[*CLERK, APPROVE, ADMIN])
    chat = user.thread(metadata={"title": MARKUP, MARKUP: MARKUP})
    image = {"type": "image_url", "image_url": {"url": f"{gateway.url}/tracker.png"}}
    chat.wait(said([{"type": "text", "text": MARKUP}, image]), metadata={"note": MARKUP})
    asking = paused(user, "reviewed_agent", said("send <img/src=x>\u202e"))

    def assert_text(*selectors, text=MARKUP):
        for selector in selectors:
            sees(page, selector, text)
        assert page.locator("main :is(img, script, [onerror], [href^=javascript])").count() == 0

    visit(page, user, f"threads/{chat.id}")
    press(page, "State", "tab")
    assert_text("h2", ".links a", ".message", ".inspector dt", ".inspector dd", ".account")
    go(page, f"approvals/{asking.pending()[0]['approval_id']}")
    assert_text(".card .call", ".links a", ".message", text="<img/src=x><U+202E>")
    page.get_by_label("Comment").fill(MARKUP)
    press(page, "Reject")
    assert_text(".card h3", ".verdict", "[data-speaker=Tool]")
    for place in ("audit", "usage"):
        go(page, place)
        assert_text(".page td")
    refusal = page.evaluate("() => { try { document.body.innerHTML = 'x' } catch (error) { return error.message } }")
    assert "TrustedHTML" in refusal
    assert "TrustedHTML" in eventually(lambda: page.title() and page.faults).pop()


def test_loading_then_an_error_then_a_retry(page, alice):
    paused(alice, "chat", said("still here"))
    held = []
    page.route("**/threads/search", lambda route: held.append(route))
    visit(page, alice, "threads")
    sees(page, ".master [role=status]", "Loading")
    eventually(lambda: page.title() and held)[0].abort()
    sees(page, "[role=alert]", "The gateway cannot be reached.")
    page.unroute("**/threads/search")
    press(page, "Try again")
    sees(page, ".links a", "still here")
    go(page, "threads/%E0")
    sees(page, ".detail [role=alert]", "thread_id must be a UUID")


def test_a_graph_with_loops_is_drawn_without_overlaps(page, alice):
    visit(page, alice, "threads")
    names = ["__start__", "supervisor", "a", "a_worker_with_a_long_name", "b", "orphan", "__end__"]
    pairs = [(0, 1), (1, 2), (1, 3), (1, 4), (2, 1), (3, 1), (4, 4), (4, 2), (1, 6)]
    graph = {"nodes": [{"id": n} for n in names], "edges": [{"source": names[a], "target": names[b]} for a, b in pairs]}
    draw = """async graph => {
        const { drawing } = await import("./console/parts/drawing.js");
        document.body.replaceChildren(drawing(graph, new Map()));
        return [...document.querySelectorAll(".node")].map(node => node.getBoundingClientRect().toJSON());
    }"""
    boxes = page.evaluate(draw, graph)
    assert (len(boxes), page.locator(".edge").count()) == (len(names), len(pairs))
    for one, other in itertools.combinations(boxes, 2):
        assert one["top"] != other["top"] or one["right"] < other["left"] or other["right"] < one["left"]
    assert boxes[0]["top"] < boxes[1]["top"] < boxes[4]["top"] < boxes[2]["top"] < boxes[6]["top"]


def exported(page):
    with page.expect_download() as download:
        press(page, "Export CSV")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_audit_is_searched_by_each_id_and_exported_as_text(page, gateway, tag):
    admin = User(gateway, tenant=unique(), permissions=[ADMIN])
    names = {"=1+1": "'=1+1", "@SUM(A1)": "'@SUM(A1)", "-2": "'-2", 'Zoë, "Z";+1': 'Zoë, "Z";\'+1'}
    for name in names:
        user = User(gateway, name, admin.tenant)
        ok(user.decide(paused(user, "payment", {"tag": tag}).pending()[0]))
    entry = ok(admin.get("/audit?action=approved"))[0]
    visit(page, admin, "audit")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Audit", "Usage"])
    for label in ("User", "Session", "Thread", "Run", "Request"):
        expect(page.locator("tbody tr")).to_have_count(len(names))
        page.get_by_label(label).fill(entry[f"{label.lower()}_id"])
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_contain_text([entry["request_id"]])
        expect(page.locator("tbody tr")).to_have_count(1)
        page.go_back()
    expect(page.locator("tbody tr")).to_have_count(len(names))
    assert {row["user_id"] for row in exported(page)} == set(names.values())
    go(page, "audit?user_id=nobody")
    sees(page, ".empty", "No entries match")


def test_the_usage_chart_counts_every_page(page, gateway):
    admin = User(gateway, tenant=unique(), permissions=[ADMIN])
    visit(page, admin, "usage")
    sees(page, ".empty", "No usage")
    rows = """
        INSERT INTO usage (tenant_id, day, user_id, graph_id, runs, input_tokens, output_tokens)
        SELECT %s, (now() AT TIME ZONE 'UTC')::date - ago, 'user' || number, 'chat', ago, 3, 7
        FROM generate_series(1, 600) AS number, generate_series(1, 2) AS ago
    """
    sql(gateway.database_url, rows, admin.tenant)
    page.get_by_label("Period").select_option("7")
    expect(page.locator(".figure")).to_have_text(["1,800", "3,600", "8,400", "12,000"])
    heights = page.locator(".chart li span").evaluate_all("bars => bars.map(bar => bar.style.height)")
    assert [height for height in heights if height != "0%"] == ["100%", "50%"]
    assert len(exported(page)) == 1200


def test_a_user_of_a_projects_own_auth_starts_a_thread(page, guarded):
    ann = Member(guarded)
    page.goto(f"{guarded.url}/console")
    page.get_by_label("Access token").fill(ann.http.headers["Authorization"])
    press(page, "Use this token")
    press(page, "New thread", "link")
    page.get_by_label("Name of a graph").fill("use")
    press(page, "Start")
    page.get_by_role("tab", name="Runs", exact=True).wait_for()
    (thread,) = ok(ann.post("/threads/search"))
    assert thread["metadata"] == {"graph_id": "use", "assistant_id": "use", "owner": ann.name}
