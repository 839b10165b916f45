"""The manual's examples run, and its tables match the code."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import APPROVE, READ, User, ok, said, sql
from threadgate import errors
from threadgate.project.policy import load_policy
from threadgate.settings import Settings

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
BANK = """
charges = {}
async def charge(invoice, headers):
    charges[headers["Idempotency-Key"]] = f"receipt {len(charges)} for {headers['X-User-ID']}"
    raise TimeoutError
async def find_charge(key):
    return charges.get(key)
"""


def page(name):
    return (ROOT / "docs" / name).read_text()


def files_in(name):
    """The code blocks that begin with a file's name."""
    return {file: block for block, file in re.findall(r"```\w+\n(# (\S+)\n.*?)```", page(name), re.DOTALL)}


def test_the_readme(gateway):
    environment = os.environ | {"URL": gateway.url, "TOKEN": gateway.token()}
    script = files_in("../README.md")["hello.py"]
    assert "'type': 'ai'" in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_a_transfer_is_approved_days_later_after_a_deploy(launch, project):
    files = files_in("approvals.md")
    config = project(graphs={"transfer": "./agent.py:graph"}, files=files)
    before = launch(config=config)
    exec(files["clerk.py"], {"clerk": before.client("clerk", session="desk")})
    assert before.stop() == 0
    sql(before.database_url, "UPDATE approvals SET created_at = created_at - interval '3 days'")
    (config.parent / "agent.py").write_text(
        files["agent.py"].replace("    receipt: str", "    receipt: str\n    note: str")
    )
    reviewer = launch(config=config).client("reviewer", roles=["finance"], permissions=[READ, APPROVE], session="phone")
    exec(files["reviewer.py"], {"reviewer": reviewer})


def test_the_effect_the_routes_and_the_migration(launch, project):
    files = files_in("effects.md") | files_in("own-code.md") | files_in("schema-changes.md") | {"bank.py": BANK}
    config = project(
        "chat", "payment", graphs={"order": "./agent.py:graph"}, files=files, http={"app": "./webapp.py:app"}
    )
    alice = User(launch(config=config), "alice")
    order = alice.thread("order")
    assert "__error__" in order.wait({"invoice": "7"})
    assert order.wait() == order.wait({"invoice": "7"}) == {"invoice": "7", "receipt": "receipt 0 for alice"}

    chat = alice.thread()
    chat.wait(said("hi"))
    assert [ok(alice.get(path)) for path in ("/greeting", f"{chat.path}/length")] == ["Hello, alice of acme", 2]

    payment = alice.thread("payment")
    payment.wait({"tag": "manual"})
    as_version_one = (
        "metadata = metadata - 'state_version', checkpoint = jsonb_set(checkpoint, '{channel_values,total}', '1.5')"
    )
    sql(alice.gateway.database_url, f"UPDATE checkpoints SET {as_version_one}; UPDATE threads SET stamp = NULL")
    assert ok(payment.resume(True))["log"] == ["paid:150"]


def test_the_policy(tmp_path):
    (tmp_path / "threadgate.toml").write_text(files_in("permissions.md")["threadgate.toml"])
    assert load_policy(tmp_path, ["payment"]).limits_of("acme").keys() == {"runs_per_minute", "tenant_tokens_per_day"}


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_following_a_failed_request_with_jq(gateway, alice):
    request_id = alice.thread("odd").wait({"how": "raise"})["__error__"]["request_id"]
    script = re.search(r"```sh\n(.*?)```", page("logs.md"), re.DOTALL)[1]
    environment = os.environ | {"REQUEST_ID": request_id}
    shown = subprocess.check_output(["sh", "-c", script], cwd=gateway.log_file.parent, env=environment, text=True)
    assert '"event":"node_finished"' in shown
    assert "\nValueError: internal detail" in shown


def test_every_setting_is_listed_with_its_default():
    listed = dict(re.findall(r"^\| `(\w*[^_])` \| (.+?) \|", page("settings.md"), re.MULTILINE))
    assert set(map(str.lower, listed)) <= Settings.model_fields.keys()
    for name, field in Settings.model_fields.items():
        if name.upper() not in listed:
            assert name.upper() in page("identity.md") + page("console.md")
        elif field.default not in (None, []):
            assert listed[name.upper()] == str(field.default).lower()


def test_every_error_code_is_listed():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.GatewayError)]
    listed = set(re.findall(r"\| `(\w+)` \| [A-Z]", page("errors.md"))) - {"code"}
    assert listed == {kind.code for kind in kinds} | {"graph_failed", "child_failed"}


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", file.read_text()):
        path = file.parent / target if target else file
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
