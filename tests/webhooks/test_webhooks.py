from tests.helpers import User, eventually, ok, refused, sql
from tests.webhooks.support import SECRET


def test_webhooks_are_signed_durable_retried_and_confined(launch, project, receiver, tag):
    hooks = f"{receiver.url}/hooks"
    config = project(
        "steps",
        "payment",
        "discreet",
        files={"threadgate.toml": f'[graphs.payment]\napproval_webhook = "{hooks}/approvals"\n'},
        env={"LG_WEBHOOK_TOKEN": "let-me-in"},
        webhooks={"headers": {"Authorization": "Bearer ${{ env.LG_WEBHOOK_TOKEN }}"}},
    )
    gateway = launch(config=config, webhook_allowlist=hooks, webhook_secret=f"whsec_{SECRET}")
    alice = User(gateway)
    thread = alice.thread("steps")
    host = receiver.url.removeprefix("http://")
    for address in (
        "/hooks",
        receiver.url,
        f"{hooks}-other",
        f"{hooks}/../admin",
        f"{hooks}/%2e%2e/admin",
        f"https://{host}/hooks",
        f"http://{host}@127.0.0.1/hooks",
        "http://127.0.0.1/hooks",
    ):
        assert "ALLOWLIST" in refused(thread.send({"tag": tag}, webhook=address), 422)
    assert thread.runs() == []

    receiver.status = 307
    values = ok(alice.post("/runs/wait", json={"assistant_id": "steps", "input": {"tag": tag}, "webhook": hooks}))
    eventually(
        lambda: sql(
            gateway.database_url, "SELECT 1 FROM webhook_deliveries WHERE attempts > 0 AND due_at < now() + '3 s'"
        )
    )
    gateway.kill()
    receiver.status = 200
    gateway.start()
    eventually(lambda: gateway.logs(event="webhook_delivered", user_id=alice.name))
    first, *_, last = receiver.received
    assert {one["path"] for one in receiver.received} == {"/hooks"}
    assert first["headers"]["webhook-id"] == last["headers"]["webhook-id"]
    assert last["headers"]["authorization"] == "Bearer let-me-in"
    assert (last["type"], last["status"], last["values"]) == ("run.finished", "success", values)

    receiver.received.clear()
    alice.thread("discreet").wait({"question": "q"}, webhook=hooks)
    (filtered,) = eventually(lambda: receiver.received)
    assert filtered["values"] == {"answer": "42", "log": ["drafted"]} and "scratch" not in str(filtered)

    receiver.received.clear()
    thread.cancel(thread.start({"tag": tag}, webhook=f"{hooks}/runs?secret=1", after_seconds=600))
    paying = alice.thread("payment")
    paying.wait({"tag": tag})
    eventually(lambda: len(receiver.received) == 2)
    approval, run = sorted(receiver.received, key=lambda one: one["type"])
    assert (run["path"], run["status"]) == ("/hooks/runs?secret=1", "interrupted")
    assert (approval["path"], approval["approval_id"]) == ("/hooks/approvals", paying.pending()[0]["approval_id"])
    eventually(lambda: not sql(gateway.database_url, "SELECT 1 FROM webhook_deliveries"))


def test_no_webhook_is_allowed_by_default(alice, receiver):
    refused(alice.thread().send({"messages": []}, webhook=receiver.url), 422)
