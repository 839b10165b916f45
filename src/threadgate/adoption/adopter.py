"""Gives owners to threads that the stock PostgresSaver wrote."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.pregel import Pregel

from threadgate.adoption.owners_file import Claim
from threadgate.approvals.gates import gates_stored, retry_gate, unexplained_gate
from threadgate.approvals.position import locate
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.settling import Settlement, new_pause
from threadgate.assistants.defaults import default_assistant_id
from threadgate.checkpoints.reader import Checkpoints, ThreadReader
from threadgate.db.changes import AuditRow, ThreadState
from threadgate.db.packing import as_parameters, pack
from threadgate.db.pool import Row
from threadgate.errors import StartupError
from threadgate.fields import canonical_uuid
from threadgate.langgraph_adapter.internals import INTERRUPT, RESUME
from threadgate.observability import audit
from threadgate.project.graphs import FactoryFailed, Graphs, with_subgraphs
from threadgate.project.invocation import GraphRequest, Invocation, User
from threadgate.project.policy import Policy

_PAGE = 1000
_READS_AT_ONCE = 8


@dataclass(slots=True)
class Survey:
    new: list[Claim] = field(default_factory=list)
    paused: int = 0
    adopted_before: int = 0
    # Threads with checkpoints that neither the database nor the file gives an owner.
    left_out: int = 0
    problems: list[tuple[int, str]] = field(default_factory=list)


@dataclass
class Adoption:
    """One thread and its new owner, as `adopt_thread` in functions.sql reads it."""

    thread_id: str
    stored_id: str
    tenant_id: str
    user_id: str
    # The newest checkpoint, which must not have changed since it was read.
    checkpoint_id: str | None
    # Whether the graph may have gates that leave no trace, and whether the unfinished turn has passed one.
    gated: bool
    inside_approved_work: bool
    metadata: dict[str, str]
    state: ThreadState
    audit: list[AuditRow]


class _Unfit(Exception):
    pass


def _served_id(claim: Claim) -> str:
    """The API finds a UUID under its usual spelling, however a client spells it."""
    return canonical_uuid(claim.thread_id) or claim.thread_id


class Adopter:
    def __init__(self, checkpoints: Checkpoints, graphs: Graphs, policy: Policy) -> None:
        self._db, self._checkpoints, self._graphs, self._policy = checkpoints.db, checkpoints, graphs, policy
        self._migrated = True

    async def survey(self, claims: list[Claim]) -> Survey:
        """Changes nothing, and works before the database has been migrated."""
        (tables,) = await self._db.fetch(
            """
            SELECT bool_or(tablename = 'checkpoints') AS stock, bool_or(tablename = 'threadgate_migrations') AS ours
            FROM pg_tables WHERE schemaname = coalesce(%(schema)s, current_schema())
            """,
            {"schema": self._db.schema},
        )
        if not tables["stock"]:
            raise StartupError("There are no PostgresSaver tables. Check THREADGATE_DATABASE_URL and _DATABASE_SCHEMA.")
        self._migrated = tables["ours"]
        survey, first_claims = Survey(), dict[str, Claim]()
        for claim in claims:
            first = first_claims.setdefault(_served_id(claim), claim)
            if dataclasses.replace(claim, line=first.line) != first:
                survey.problems.append((claim.line, f"line {first.line} says something else about this thread"))
        distinct = list(first_claims.values())
        for start in range(0, len(distinct), _PAGE):
            page = distinct[start : start + _PAGE]
            for claim, facts in zip(page, await self._facts(page), strict=True):
                if (facts["tenant_id"], facts["user_id"]) == claim.owner:
                    survey.adopted_before += 1
                elif problem := self._objection(claim, facts):
                    survey.problems.append((claim.line, problem))
                else:
                    survey.new.append(claim)

        async def read(claim: Claim) -> None:
            settlement, _ = await self._settlement(claim)
            survey.paused += bool(settlement.gates)

        survey.problems += await _for_each(survey.new, read)
        survey.left_out = await self._count_unowned() - len(survey.new)
        return survey

    async def adopt(self, claims: list[Claim], on_done: Callable[[], None]) -> list[tuple[int, str]]:
        """Adopt each thread in one statement, so that a killed adoption can be repeated. Returns the problems."""
        self._migrated = True

        gated = {graph_id: self._has_gates(graph_id) for graph_id in {claim.graph_id for claim in claims}}

        async def adopt_one(claim: Claim) -> None:
            settlement, inside_approved_work = await self._settlement(claim)
            thread_id = _served_id(claim)
            entry = audit.entry("thread_adopted", owner_id=claim.user_id, graph_id=claim.graph_id)
            adoption = Adoption(
                thread_id=thread_id,
                tenant_id=claim.tenant_id,
                stored_id=claim.thread_id,
                user_id=claim.user_id,
                checkpoint_id=settlement.checkpoint_id,
                gated=gated[claim.graph_id],
                inside_approved_work=inside_approved_work,
                metadata={"graph_id": claim.graph_id, "assistant_id": default_assistant_id(claim.graph_id)},
                state=settlement.thread_state(self._policy),
                audit=[dataclasses.replace(entry, thread_id=thread_id, tenant_id=claim.tenant_id)],
            )
            query = "SELECT adopt_thread(%(batch)s::jsonb -> 0, %(payload)b) AS adopted"
            (row,) = await self._db.fetch(query, as_parameters([pack(adoption)]))
            if not row["adopted"]:
                raise _Unfit("the thread changed meanwhile. Stop whatever still writes to it")
            on_done()

        return await _for_each(claims, adopt_one)

    def _has_gates(self, graph_id: str) -> bool:
        """Whether the graph may have gates that leave no trace in a checkpoint. A factory's graph may have any."""
        unknown = self._graphs.fixed(graph_id) is None
        return unknown or needs_other_people(self._policy.graph(graph_id)) or self._has_breakpoints(graph_id)

    def _has_breakpoints(self, graph_id: str) -> bool:
        graph = self._graphs.fixed(graph_id)
        return graph is not None and any(
            isinstance(one, Pregel) and (one.interrupt_before_nodes or one.interrupt_after_nodes)
            for one in with_subgraphs(graph)
        )

    def _objection(self, claim: Claim, facts: Row) -> str | None:
        if claim.graph_id not in self._graphs:
            return f"there is no graph named {claim.graph_id!r}. There are: {', '.join(self._graphs.ids)}"
        if facts["user_id"] is not None:
            return f"the thread {claim.thread_id!r} already has another owner"
        if not facts["stored"]:
            hint = " A spreadsheet may have dropped its leading zeros" if claim.thread_id.isdigit() else ""
            return f"the database has no checkpoint of the thread {claim.thread_id!r}.{hint}".removesuffix(".")
        if "/" in claim.thread_id or claim.thread_id in (".", ".."):
            return f"the id {claim.thread_id!r} cannot be part of a URL's path. Change it in the database first"
        if facts["spelled_twice"]:
            return f"the database also has a thread {_served_id(claim)}, which is the same UUID"
        return None

    async def _facts(self, claims: list[Claim]) -> list[Row]:
        owners = (
            "threads" if self._migrated else "(VALUES (NULL, NULL, NULL)) AS threads (thread_id, tenant_id, user_id)"
        )
        return await self._db.fetch(
            f"""
            SELECT tenant_id, user_id,
                (SELECT true FROM checkpoints WHERE thread_id = stored_id AND checkpoint_ns = '' LIMIT 1) AS stored,
                stored_id <> id AND (SELECT true FROM checkpoints WHERE thread_id = id LIMIT 1) AS spelled_twice
            FROM unnest(%(stored)s::text[], %(served)s::text[]) WITH ORDINALITY AS wanted (stored_id, id, number)
            LEFT JOIN {owners} ON threads.thread_id = id ORDER BY number
            """,
            {"stored": [claim.thread_id for claim in claims], "served": list(map(_served_id, claims))},
        )

    async def _count_unowned(self) -> int:
        (row,) = await self._db.fetch(
            COUNT_UNOWNED if self._migrated else "SELECT count(DISTINCT thread_id) FROM checkpoints"
        )
        return int(row["count"])

    async def _settlement(self, claim: Claim) -> tuple[Settlement, bool]:
        """Where the thread stands, and whether that is inside approved work."""
        graph_id, assistant_id = claim.graph_id, default_assistant_id(claim.graph_id)
        owner = User(claim.user_id, claim.tenant_id, [], [], claim.user_id)
        use = Invocation(owner, {"thread_id": claim.thread_id, "graph_id": graph_id, "assistant_id": assistant_id})
        try:
            async with self._reader(claim) as reader, self._graphs.open(graph_id, use, "threads.read", reader) as graph:
                position = await locate(graph, claim.thread_id)
                assert position is not None
        except Exception as error:
            cause = error.__cause__ if isinstance(error, FactoryFailed) else error
            raise _Unfit(f"the graph {graph_id} cannot read the thread: {cause!r:.300}") from error
        if not position.has_work:
            if any(channel == INTERRUPT for _, channel, _ in position.saved.pending_writes or ()):
                raise _Unfit(f"the thread is paused in a node that the graph {graph_id} does not have")
            return dataclasses.replace(Settlement.at(position), graph_id=graph_id), False
        answered = await self._has_answers_in_its_turn(claim)
        inside = answered or self._has_breakpoints(graph_id)
        gates = gates_stored(position, self._policy.graph(graph_id).questions)
        # Nothing stored tells a breakpoint of the old caller from a crash, so all unfinished work gets a gate.
        if not gates or not {gate.node for gate in gates} >= set(position.next_nodes):
            gates.append(retry_gate(position) if answered else unexplained_gate(position))
        clean = inside and not any(gate.is_retry for gate in gates)
        pause = new_pause(GraphRequest(graph_id, assistant_id, owner), position, gates, with_ticket=clean)
        return dataclasses.replace(Settlement.at(position, gates, pause), graph_id=graph_id), inside

    async def _has_answers_in_its_turn(self, claim: Claim) -> bool:
        """Whether an interrupt has been answered since the last input, in the graph or in a subgraph."""
        row = await self._db.fetch_one(
            """
            SELECT 1 FROM checkpoint_writes
            WHERE thread_id = %(thread_id)s AND channel = %(channel)s AND checkpoint_id >= (
                SELECT coalesce(max(checkpoint_id), '') FROM checkpoints
                WHERE thread_id = %(thread_id)s AND checkpoint_ns = '' AND metadata ->> 'source' = 'input'
            ) LIMIT 1
            """,
            {"thread_id": claim.thread_id, "channel": RESUME},
        )
        return row is not None

    @asynccontextmanager
    async def _reader(self, claim: Claim) -> AsyncIterator[AsyncPostgresSaver]:
        if self._migrated:
            yield ThreadReader(self._checkpoints, claim.thread_id)
            return
        async with self._db.connection() as conn:
            yield AsyncPostgresSaver(conn, serde=cast(Any, self._checkpoints.lenient_serde))


COUNT_UNOWNED = """
    SELECT count(DISTINCT thread_id) FROM checkpoints
    WHERE NOT EXISTS (SELECT FROM threads WHERE threads.thread_id = checkpoints.thread_id)
"""


async def _for_each(claims: list[Claim], act: Callable[[Claim], Any]) -> list[tuple[int, str]]:
    problems, remaining = [], iter(claims)

    async def work() -> None:
        for claim in remaining:
            try:
                await act(claim)
            except _Unfit as error:
                problems.append((claim.line, str(error)))

    await asyncio.gather(*(work() for _ in range(_READS_AT_ONCE)))
    return problems
