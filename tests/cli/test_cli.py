"""The commands, as someone at a terminal uses them."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys

import httpx
import jwt
import psutil
import pytest

from tests import commands
from tests.auth.support import AUTH_PROJECT, bearer
from tests.helpers import ADMIN, APPROVE, CLERK, DELETE, READ, RUN, User, eventually, ok, refused, said, sql, texts
from threadgate.auth.keys import secret_key
from threadgate.cli.development import DEMO
from threadgate.db.migrate import migration_files
from threadgate.testing import GatewayProcess

IDENTITY = {"jwt_issuer": "test", "jwt_audience": "api", "jwt_secret": "s" * 32}


class Dev:
    """`threadgate dev` in a process group of its own, as a shell starts it."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "output"
        self.transport = httpx.HTTPTransport(verify=False)

    def start(self):
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "threadgate", "dev", "--port", "0"],
                cwd=self.folder,
                env=commands.environment_with({}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(lambda: '"listening"' in self.log.read_text() or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log.read_text()
        self.url = self.printed(r"starting at (\S+),")
        self.children = psutil.Process(self.process.pid).children(recursive=True)

    def printed(self, pattern):
        return re.search(pattern, self.log.read_text())[1]

    def end(self, number):
        os.killpg(self.process.pid, number)
        return self.process.wait(60)

    def wait_for_postgres_to_stop(self):
        eventually(lambda: not any(map(is_running, self.children)))

    def client(self, user, tenant, roles=()):
        options = [part for role in roles for part in ("--role", role)]
        headers = {"Authorization": f"Bearer {token_in(self.folder, '--user', user, '--tenant', tenant, *options)}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, transport=self.transport, trust_env=False)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def token_in(folder, *arguments, **settings):
    status, output = commands.run(folder, "token", *arguments, **settings)
    assert status == 0, output
    (token,) = output.splitlines()
    return token


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    dev = Dev(tmp_path_factory.mktemp("a project's folder"))
    # Settings for production, which `dev` must not pick up.
    (dev.folder / ".env").write_text(
        "THREADGATE_DATABASE_URL=production\nTHREADGATE_JWKS_URL=keys\nTHREADGATE_FIXED_TENANT=acme\n"
        'THREADGATE_JWT_REQUIRED_CLAIMS={"azp": "web"}\n'
    )
    try:
        dev.start()
        yield dev
    finally:
        dev.process.kill()
        dev.process.wait()
    dev.wait_for_postgres_to_stop()
    dev.transport.close()
    shutil.rmtree(dev.folder / dev.printed("Data: (.*)"))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_token_and_curl_line_work(dev):
    pasted = dev.printed("(export TOKEN=.*)") + "\n" + dev.printed("(curl .*)")
    answer = subprocess.run(["sh", "-c", pasted], capture_output=True, check=True, timeout=60)
    assert texts(json.loads(answer.stdout)) == ["Hello", 'You said: "Hello". That was your first message here.']


def test_dev_is_private_and_keeps_authentication_on(dev):
    refused(User(dev).post("/threads", json={}, headers={"Authorization": ""}), 401)
    processes = [psutil.Process(dev.process.pid), *filter(is_running, dev.children)]
    sockets = [one for process in processes for one in process.net_connections() if one.status == "LISTEN"]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    assert (dev.folder / ".threadgate/secret").stat().st_mode & 0o077 == 0


def test_dev_says_which_interrupts_need_approval(dev):
    ok(User(dev).post("/threads", json={}))
    assert "transfer needs thread:approve and one of the roles finance to go on from: " in dev.log.read_text()


def test_the_demo_graphs(dev):
    alice, reviewer = User(dev), User(dev, roles=["finance"])
    words = [event.data[0]["content"] for event in alice.thread().stream(said("hi"), stream_mode="messages-tuple")[1:3]]
    assert words == ["You ", "said: "]

    payment, transfer = alice.thread("payment"), alice.thread("transfer")
    for thread in (payment, transfer):
        assert thread.wait({"amount": 5})["__interrupt__"][0]["value"] == {"amount": 5, "payee": "Example Ltd"}
    assert texts(ok(payment.resume(True))) == ["Paid 5 to Example Ltd."]
    refused(transfer.resume(True), 403)
    (approval,) = reviewer.inbox(status="pending")
    assert reviewer.decide(approval).is_success
    eventually(lambda: transfer.state()["values"].get("paid"))

    notes = [texts(user.thread("notes").wait(said(text)))[-1] for user, text in [(alice, "a"), (reviewer, "b")] * 2]
    assert notes[2:] == ["Your notes: a; a", "Your notes: b; b"]


def test_commands_beside_dev_use_its_database_unless_they_have_their_own(dev):
    thread = User(dev).thread()
    assert commands.run(dev.folder, "inspect", thread.id)[0] == 1  # .env names another
    status, output = commands.run(dev.folder, "inspect", thread.id, env_file=os.devnull)
    assert status == 0, output


def test_a_second_dev_in_the_same_folder_is_refused(dev):
    status, output = commands.run(dev.folder, "dev", "--port", "0")
    assert (status, "already running" in output) == (1, True), output
    assert User(dev).thread().wait(said("still here"))["messages"]


@pytest.mark.slow
def test_data_and_tokens_outlive_ctrl_c_and_a_kill(dev):
    alice = User(dev)
    thread = alice.thread()
    thread.wait(said("one"))

    assert dev.end(signal.SIGINT) == 0
    dev.wait_for_postgres_to_stop()
    assert not re.search('Traceback|Aborted|"level":"(error|critical)"', dev.log.read_text())
    dev.start()
    alice.http.base_url = dev.url
    assert texts(thread.wait(said("two")))[-1].endswith('Before that you said: "one".')

    dev.end(signal.SIGKILL)
    orphans = dev.children
    dev.start()
    assert not any(map(is_running, orphans))
    alice.http.base_url = dev.url
    assert texts(thread.wait(said("three")))[::2] == ["one", "two", "three"]


@pytest.mark.slow
def test_dev_takes_its_own_tokens_beside_a_projects_auth(tmp_path):
    manifest = {
        "graphs": {"use": f"{AUTH_PROJECT}/callers.py:using"},
        "auth": {"path": f"{AUTH_PROJECT}/security.py:auth"},
        "env": {"EFFECTS": str(tmp_path)},
    }
    (tmp_path / "langgraph.json").write_text(json.dumps(manifest))
    dev = Dev(tmp_path)
    try:
        dev.start()
        token = dev.printed("export TOKEN=(.*)")

        def create(headers):
            return httpx.post(f"{dev.url}/threads", headers=headers, trust_env=False)

        assert ok(create({"Authorization": f"Bearer {token}"}))["metadata"] == {"owner": "alice"}
        assert ok(create(bearer("ann")))["metadata"] == {"owner": "ann"}
        refused(create({"Authorization": f"Bearer {token[:-8]}AAAAAAAA"}), 401)
    finally:
        dev.end(signal.SIGINT)
    dev.wait_for_postgres_to_stop()
    shutil.rmtree(dev.folder / dev.printed("Data: (.*)"))


@pytest.mark.slow
def test_dev_reloads_on_edits_and_outlives_a_bad_one(tmp_path):
    def write(reply):
        (tmp_path / "agent.py").write_text(
            "from langgraph.graph import START, MessagesState, StateGraph\n"
            f"graph = StateGraph(MessagesState).add_node('n', lambda _: {{'messages': {reply}}}).add_edge(START, 'n')"
        )

    write("'one'")
    (tmp_path / "langgraph.json").write_text('{"graphs": {"chat": "./agent.py:graph"}}')
    dev = Dev(tmp_path)
    try:
        dev.start()
        thread = User(dev).thread()
        thread.wait(said("hi"))
        write("(")
        eventually(lambda: "SyntaxError" in dev.log.read_text())
        write("'two'")
        assert texts(thread.wait(said("hi"))) == ["hi", "one", "hi", "two"]
    finally:
        status = dev.end(signal.SIGTERM)
        shutil.rmtree(tmp_path / dev.printed("Data: (.*)"))
    assert status == 0


def test_dev_names_a_mistake_in_the_project(tmp_path):
    (tmp_path / "langgraph.json").write_text("{")
    status, output = commands.run(tmp_path, "dev", "--port", "0")
    assert (status, output.startswith("Error: langgraph.json cannot be read")) == (1, True), output


def test_token(tmp_path):
    def claims(*arguments):
        token = token_in(tmp_path, "--user", "pat", "--tenant", "acme", *arguments, **IDENTITY)
        return jwt.decode(token, secret_key(IDENTITY["jwt_secret"], "HS256"), ["HS256"], audience="api", issuer="test")

    plain = claims()
    assert (plain["sub"], plain["tenant_id"], {*plain["scope"].split()}) == ("pat", "acme", {*CLERK, APPROVE, DELETE})
    narrow = claims("--scope", f"{READ},{RUN}", "--scope", ADMIN, "--role", "a b", "--session", "s", "--expires-in=60")
    assert ({*narrow["scope"].split()}, narrow["roles"], narrow["sid"]) == ({READ, RUN, ADMIN}, ["a b"], "s")
    assert narrow["exp"] < plain["exp"]
    status, output = commands.run(tmp_path, "token", "--user", "pat", "--tenant", "acme")
    assert (status, output.startswith("Error: Set THREADGATE_JWT_SECRET")) == (1, True)


def test_migrate(tmp_path, new_database):
    url = new_database()
    status, output = commands.run(tmp_path, "migrate", database_url=url)
    assert (status, output.splitlines()[-1]) == (0, f"Applied {len(migration_files()) + 1} migrations.")
    assert sql(url, "SELECT count(*) FROM threads, checkpoints, store") == [{"count": 0}]
    assert commands.run(tmp_path, "migrate", database_url=url) == (0, "The database is up to date.\n")
    serve = ("serve", "--config", str(DEMO), "--port", "0")
    _, output = commands.run(tmp_path, *serve, until="listening", database_url=url, migrate_on_start="0", **IDENTITY)
    assert "listening" in output
    status, output = commands.run(tmp_path, "migrate")
    assert (status, output.startswith("Error: Set THREADGATE_DATABASE_URL")) == (1, True)


@pytest.mark.slow
def test_two_workers_share_a_port_and_stop_together(launch):
    gateway = launch(config=DEMO, arguments=["--workers", "2"])
    eventually(lambda: sql(gateway.database_url, "SELECT count(*) FROM workers") == [{"count": 2}], 90)
    thread = User(gateway).thread()
    children = psutil.Process(gateway.process.pid).children()
    for frozen in [child for child in children if "--multiprocessing-fork" in child.cmdline()]:
        frozen.suspend()  # so the other one has to answer
        try:
            with httpx.Client(base_url=gateway.url, headers=thread.user.http.headers, verify=False, timeout=60) as http:
                ok(http.post(f"{thread.path}/runs/wait", json={"assistant_id": "chat", "input": said("hello")}))
        finally:
            frozen.resume()
    assert len(thread.state()["values"]["messages"]) == 4
    assert gateway.stop() == 0
    eventually(lambda: not any(map(is_running, children)))
    assert {line["level"] for line in gateway.logs()} == {"info"}


def test_serve_raises_a_low_limit_on_open_files(new_database):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] - 1, limits[1]))
    try:
        with GatewayProcess(DEMO, new_database()) as started:
            assert resource.prlimit(started.process.pid, resource.RLIMIT_NOFILE) == (limits[1], limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
