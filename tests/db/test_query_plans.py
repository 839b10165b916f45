"""What a request reads does not grow with the tables, whichever kind of plan PostgreSQL settles on."""

import asyncio
import math
from contextlib import contextmanager

import psycopg
import pytest
from psycopg.rows import dict_row
from pydantic import SecretStr

from benchmarks.population import CLAIM, PAGE, QUESTIONS, populate
from threadgate.approvals.inbox import Inbox, InboxFilter
from threadgate.auth.caller import Caller, Permission
from threadgate.db.functions import versioned
from threadgate.db.pool import Database
from threadgate.loading import migrate_all
from threadgate.memory.store import Memory
from threadgate.observability.audit import Audit, AuditFilter
from threadgate.observability.gauges import QUERY as GAUGES
from threadgate.observability.usage import UsageFilter, read_usage
from threadgate.project.policy import GraphPolicy, Policy
from threadgate.settings import Settings
from threadgate.threads.models import ThreadFilter, ThreadSearch
from threadgate.threads.search import count_threads, found_json, list_tenant_threads, search_threads

THREADS = 20_000
# The heavy user has 4,000 threads and 1,200 approvals.
MOST_ROWS = 300
POLICY = Policy(graphs={"transfer": GraphPolicy(reviewers={"finance"})})
CASES = {f"{whose}: {question.name}": question for whose, some in QUESTIONS.items() for question in some}
# Counting all of someone's threads has to read an index entry for each.
COUNT_OF_ALL = CASES.pop("heavy: count")


class OneConnection:
    """In place of the pool, so that the backend's own counters show what the statements read."""

    def __init__(self, conn):
        self.conn = conn

    async def fetch(self, query, params=None):
        return self.conn.execute(versioned(query), params, binary=True, prepare=True).fetchall()

    async def fetch_one(self, query, params=None):
        return next(iter(await self.fetch(query, params)), None)

    @contextmanager
    def counting(self, counter="tuples_returned"):
        """By table or index. What is written meanwhile is rolled back."""
        query = (
            f"SELECT relname, pg_stat_get_xact_{counter}(oid) AS count FROM pg_class"
            " WHERE relnamespace = 'public'::regnamespace"
        )
        counts = {}
        with self.conn.transaction(force_rollback=True):
            before = {row["relname"]: row["count"] for row in self.conn.execute(query)}
            yield counts
            after = {row["relname"]: row["count"] for row in self.conn.execute(query)}
        counts.update({name: count - before[name] for name, count in after.items() if count > before[name]})


@pytest.fixture(scope="module")
def populated(new_database):
    async def migrate():
        db = Database(Settings.model_construct(database_url=SecretStr(url)))
        await db.open()
        await migrate_all(db, Memory(db, frozenset(), None, None))
        await db.close()

    url = new_database()
    asyncio.run(migrate())
    populate(url, 0, THREADS)
    return url


@pytest.fixture(scope="module", params=["force_custom_plan", "force_generic_plan"])
def db(populated, request):
    options = f"-c plan_cache_mode={request.param} -c max_parallel_workers_per_gather=0"
    with psycopg.connect(populated, autocommit=True, row_factory=dict_row, options=options) as conn:
        yield OneConnection(conn)


def ask(db, question):
    roles = frozenset({"finance"} if question.user == "reviewer" else ())
    caller, options = (
        Caller(question.tenant, question.user, "", frozenset(Permission), roles, math.inf),
        question.options,
    )
    match question.path.split("/")[1:]:
        case ["threads", "search"]:
            return search_threads(db, caller, ThreadSearch(**options))
        case ["threads", "count"]:
            return count_threads(db, caller, ThreadFilter(**options))
        case ["approvals"]:
            return Inbox(db, POLICY).search(caller, InboxFilter(**options))
        case ["approvals", approval_id]:
            return Inbox(db, POLICY).show(caller, approval_id)
        case ["audit"]:
            return Audit(db).search(caller, AuditFilter(**options))
        case ["usage"]:
            return read_usage(db, caller, UsageFilter(**options))
        case ["admin", "threads"]:
            return list_tenant_threads(db, caller, options.get("user_id"), PAGE, 0)


@pytest.mark.parametrize("name", CASES)
async def test_an_answer_takes_few_rows(db, name):
    with db.counting() as rows:
        answer = await ask(db, CASES[name])
    assert answer
    assert 0 < sum(rows.values()) <= MOST_ROWS, rows


async def test_a_count_reads_only_an_index(db):
    with db.counting("blocks_fetched") as blocks:
        assert await ask(db, COUNT_OF_ALL) == THREADS / 5
    assert blocks["threads_by_activity"] + blocks.get("threads", 0) < 50, blocks


@pytest.mark.parametrize("statement", [CLAIM, GAUGES], ids=["claim", "gauges"])
async def test_the_queue_and_the_gauges_read_only_open_work(db, statement):
    with db.counting() as rows:
        assert len(await db.fetch(statement)) == 1
    assert 0 < sum(rows.values()) <= 2 * MOST_ROWS, rows


async def test_the_order_by_updated_at_is_exact_within_and_across_hours(db):
    caller = Caller("big", "heavy", "", frozenset(Permission), frozenset(), math.inf)
    everything = await db.fetch("SELECT thread_id FROM threads WHERE user_id = 'heavy' ORDER BY updated_at, thread_id")
    for order, expected in {"asc": everything, "desc": everything[::-1]}.items():
        for offset in (0, 7, 500):
            search = ThreadSearch(sort_by="updated_at", sort_order=order, offset=offset, limit=29, select=["thread_id"])
            found = [found_json(row, search) async for row in await search_threads(db, caller, search)]
            assert found == expected[offset : offset + 30]


async def test_a_turn_within_the_hour_writes_to_no_index_of_threads(db):
    with db.counting("tuples_hot_updated") as updates:
        await db.fetch(
            """
            UPDATE threads SET updated_at = active_hour + interval '59 minutes', open_runs = 1, status = status,
                metadata = metadata || jsonb_build_object('graph_id', graph_id)
            WHERE thread_id = md5('thread5000')::uuid::text RETURNING 1
            """
        )
    assert updates == {"threads": 1}
