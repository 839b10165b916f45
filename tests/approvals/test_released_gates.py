"""What 0.1.0 left at a gate is finished exactly once after the upgrade, and what it had used stays used."""

import gzip
import json
import shutil

import pytest

from tests import commands
from tests.helpers import CLERK, Thread, User, eventually, ok, refused, sql
from tests.lifecycle import settings_of
from tests.released.support import FOLDER, postgres_program

DATA = FOLDER / "0.1.0-gates"
PLACES = json.loads((DATA / "places.json").read_text())


def done(*effects, by="rita", account="PINNED"):
    return [[what, "clerk", account, by] for what in effects]


PAID = done("pay 100")


class Upgraded:
    def __init__(self, gateway, folder):
        self.gateway, self.folder, self.url = gateway, folder, gateway.database_url
        self.clerk, self.reviewer = User(gateway, "clerk", permissions=CLERK), User(gateway, "rita", roles=["finance"])

    def thread(self, name):
        return Thread(self.clerk, *PLACES[name])

    def effects(self, name):
        """Since the upgrade."""
        file = self.folder / name
        return sorted(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def settled(self, name):
        thread = self.thread(name)
        eventually(lambda: thread.get()["status"] != "busy")
        return thread

    def decide(self, name, kind, decision="approve"):
        thread = self.thread(name)
        approval = thread.pending()[-1]
        assert approval["kind"] == kind
        refused(self.clerk.decide(approval), 403)
        result = thread.join(ok(self.reviewer.decide(approval, decision))["run_id"])
        assert "__error__" not in result
        assert self.reviewer.decide(approval).status_code == 409

    def start_delayed(self, name):
        sql(self.url, "UPDATE runs SET start_at = now() WHERE thread_id = %s AND status = 'pending'", PLACES[name][0])
        return self.settled(name)

    def restore(self, name):
        status, output = commands.run(self.folder, "restore", PLACES[name][0], **settings_of(self.gateway))
        assert status == 0, output

    def assert_finished(self, name, effects):
        assert self.effects(name.partition(":")[0]) == effects
        assert self.thread(name).get()["status"] == "idle"
        self.assert_no_replay(name)

    def assert_no_replay(self, name):
        """The clerk goes on from every checkpoint, newest first, and answers any question that this brings up."""
        thread, tag = self.thread(name), name.partition(":")[0]
        before = self.effects(tag)
        for state in thread.history():
            replay = thread.send(checkpoint_id=state["checkpoint_id"], route="/runs")
            assert replay.status_code in (200, 403, 409)
            if replay.is_success:
                self._let_run(thread, replay.json()["run_id"])
            for question in thread.pending(kind="question"):
                thread.resume({question["interrupt_id"]: "again"})
            assert self.effects(tag) == before, f"replayed from before {state['next']}"

    def _let_run(self, thread, run_id):
        query = "SELECT waiting_for FROM runs WHERE run_id = %s AND (private IS NULL OR waiting_for IS NOT NULL)"
        if eventually(lambda: sql(self.url, query, run_id))[0]["waiting_for"]:  # its child has asked anew
            thread.cancel(run_id)


@pytest.fixture(scope="module")
def site(new_database, tmp_path_factory):
    url, folder = new_database(), tmp_path_factory.mktemp("upgraded")
    dump = gzip.decompress((DATA / "database.sql.gz").read_bytes())
    postgres_program("psql", url, "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=dump)
    # As if the upgrade came at once, so that no run is out of time.
    sql(url, "UPDATE runs SET start_at = now(), started_at = now() WHERE started_at IS NOT NULL")
    archive = shutil.copytree(DATA / "archive", folder / "archive")
    variables = {"EFFECTS": str(folder), "THREADGATE_ARCHIVE_URL": str(archive), "LANGSMITH_TRACING": "false"}
    with commands.ForkedGateway(FOLDER / "gates" / "langgraph.json", url, variables) as gateway:
        sql(url, "UPDATE workers SET steady_since = now() - lease")  # so that it takes the killed runs back now
        yield Upgraded(gateway, folder)


@pytest.mark.parametrize(
    ("name", "kinds", "effects"),
    [
        ("payment", ["interrupt"], PAID),
        ("nested", ["interrupt"], PAID),
        ("before", ["breakpoint"], PAID),
        ("after", ["breakpoint"], PAID),
        ("nested_before", ["breakpoint"], PAID),
        ("two_gates", ["breakpoint", "breakpoint"], done("pay 100", "reserve")),
        ("retry", ["retry"], PAID),
        ("retry_at_breakpoint", ["retry"], PAID),
        ("retry_of_tools", ["retry"], done("x", "y")),
        ("batch", ["interrupt"], done("x", "y")),
        ("per_call", ["interrupt", "interrupt"], done("x", "y")),
        ("per_call_half", ["interrupt"], done("y")),
        ("tool_node", ["interrupt"] * 3, done("x", "y")),
        ("killed", ["retry"], PAID),
        ("edited_at_gate", ["breakpoint"], done("pay 5")),
    ],
)
def test_a_pending_approval(site, name, kinds, effects):
    thread = site.settled(name)
    thread.send(context={"account": "OTHER"})
    assert site.effects(name) == []
    for kind in kinds:
        site.decide(name, kind)
    site.assert_finished(name, effects)


def test_a_half_answered_tool_node_asks_about_each_call_again(site):
    """0.1 stored no result for the call that it had run."""
    site.decide("tool_node_half", "interrupt")
    assert (site.effects("tool_node_half"), len(site.thread("tool_node_half").pending())) == ([], 1)


def test_a_question(site):
    ok(site.thread("question").resume("ref"))
    assert site.effects("question") == done("pay 100", by=None)


def test_an_approval_beside_a_question(site):
    site.decide("parallel", "interrupt")
    ok(site.thread("parallel").resume("ref", context={"account": "OTHER"}))
    site.assert_finished("parallel", PAID)


def test_a_question_beside_a_used_approval(site):
    ok(site.thread("parallel_approved").resume("ref", context={"account": "OTHER"}))
    site.assert_finished("parallel_approved", PAID)


def test_a_question_inside_approved_work_and_its_copy_have_one_future(site):
    copy, original = site.thread("question_inside:copy"), site.thread("question_inside")
    for thread in (copy, original):
        ok(thread.resume("ref", context={"account": "OTHER"}))
    assert [approval["kind"] for approval in original.pending()] == ["retry"]
    site.assert_finished("question_inside:copy", PAID)
    site.assert_no_replay("question_inside")


@pytest.mark.parametrize("name", ["copy_went_on", "parallel_copy_went_on"])
def test_a_question_whose_copy_has_already_paid(site, name):
    ok(site.thread(name).resume("ref"))
    assert [approval["kind"] for approval in site.thread(name).pending()] == ["retry"]
    site.assert_finished(f"{name}:copy", [])


def test_a_childs_approval_with_its_parent_waiting(site):
    site.decide("child_asks:child", "interrupt")
    site.settled("child_asks")
    site.assert_finished("child_asks", PAID)


def test_a_child_that_was_killed_inside_its_parents_approved_work_does_not_run_again(site):
    parent = site.settled("killed_in_child")
    child = site.settled("killed_in_child:child")
    assert [run["error"]["code"] for run in (parent.runs()[0], child.runs()[0])] == ["outcome_unknown"] * 2
    assert site.effects("killed_in_child") == []
    site.decide("killed_in_child", "retry")
    site.assert_finished("killed_in_child", PAID)
    site.assert_no_replay("killed_in_child:child")


@pytest.mark.parametrize("name", [name for name in PLACES if name.startswith(("paid_", "rejected"))])
def test_a_used_approval(site, name):
    site.assert_no_replay(name)


def test_a_state_edit_is_good_for_one_continuation_which_stays_with_the_original(site):
    for name in ("edited:copy", "edited", "edited"):
        site.thread(name).wait()
    site.assert_finished("edited", done("pay 5", by=None, account=None))


def test_a_queued_run(site):
    site.start_delayed("queued")
    assert site.effects("queued") == done("pay 100", by=None)


@pytest.mark.parametrize("name", ["delayed", "delayed_breakpoint"])
def test_a_delayed_decision(site, name):
    site.start_delayed(name)
    site.assert_finished(name, PAID)


def test_a_delayed_no_is_a_no(site):
    """0.1 stored `resume: false` as an approval."""
    site.start_delayed("delayed_no")
    assert [one["status"] for one in site.clerk.inbox(thread_id=PLACES["delayed_no"][0])] == ["rejected"]
    site.assert_finished("delayed_no", [])


def test_a_run_that_was_handed_over_inside_approved_work(site):
    site.settled("handed_over")
    site.assert_finished("handed_over", PAID)


def test_the_archive_of_a_paid_thread(site):
    site.restore("archived_paid")
    site.assert_finished("archived_paid", [])


def test_the_archive_of_a_thread_at_a_question(site):
    site.restore("archived_question")
    ok(site.thread("archived_question").resume("ref"))
    assert site.effects("archived_question") == done("pay 100", by=None)
