"""Child threads. A parent that would wait long gives up its slot, and goes back to the queue until they settle."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, NoReturn, cast

import orjson
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from threadgate.approvals.authority import Authority
from threadgate.approvals.quorum import needs_other_people
from threadgate.approvals.records import Approvals
from threadgate.approvals.shown import is_reviewed
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.claims import is_identifier
from threadgate.db.fence import fetch_fenced
from threadgate.db.pool import Database, Row, until_available
from threadgate.encoding import dumps
from threadgate.errors import ChildDepth, InvalidRequest
from threadgate.graph.host import Call, ChildFailed
from threadgate.logs import current_ids
from threadgate.project.policy import Policy
from threadgate.runs.checking import ChildRun
from threadgate.runs.following import NO_EVENTS, Follower, ShuttingDown
from threadgate.runs.models import RunRequest
from threadgate.runs.submission import RunSubmitter
from threadgate.threads.access import AccessControl
from threadgate.threads.state import States
from threadgate.worker.handle import ChildWaits, RunHandle

# How long a parent holds its slot for a child that has none.
_PATIENCE_SECONDS = 1.5
_LEAVE_TO_LATER_DEPLOY = (
    "SELECT leave_to_later_deploy(%(thread_id)s, %(fence)s, %(run)s, %(graph)s, %(version)s::integer) AS served"
)


class Children:
    def __init__(
        self,
        db: Database,
        access: AccessControl,
        policy: Policy,
        submitter: RunSubmitter,
        follower: Follower,
        states: States,
        max_depth: int,
    ) -> None:
        self._db, self._access, self._policy, self._submitter = db, access, policy, submitter
        self._follower, self._states, self._max_depth = follower, states, max_depth

    async def thread(self, parent: RunHandle, call: Call) -> str:
        """The child for the call's key, made if need be."""
        if call.input is None or not is_identifier(call.key):
            raise InvalidRequest("child_thread() needs an input, and a key of at most 256 printable characters.")
        self._policy.require_use(_caller(parent), call.graph_id)
        most = self._max_depth
        query = "SELECT child_thread(%(thread_id)s, %(fence)s, %(key)s, %(most)s) AS thread_id"
        (row,) = await fetch_fenced(self._db, parent.writer, query, key=call.key, most=most)
        if row["thread_id"] is None:
            raise ChildDepth(f"Child threads nest at most {most} deep.")
        return str(row["thread_id"])

    async def run(
        self,
        parent: RunHandle,
        waits: ChildWaits,
        thread_id: str,
        call: Call,
        before_start: Callable[[bool], Awaitable[None]],
    ) -> tuple[str, Authority | None]:
        """The checkpoint at which the child finished, and the authority of the decisions that it took to get there.

        `before_start` is awaited before each new run of the child, with whether that run brings the input, and may
        raise to prevent it. If the child takes long, it is added to `waits`, and the node is stopped.
        """
        if waits.has_thread(thread_id):
            _park(waits, thread_id)  # an earlier call waits for it, and new input would replace what that asked
        # The same call always names the same run, so a replay finds it and starts no other.
        first = uuid.uuid5(uuid.UUID(thread_id), call.id)
        child = await self._status(thread_id, first)
        if child["started_by"] is None:
            await before_start(True)
            await self._start(parent, thread_id, first, call, input_of=first)
        elif (
            not child["unsettled"]
            and child["failure"]
            and (call.retry > 1 or child["started_by"] != parent.spec.run_id)
        ):
            # It failed before this retry of its parent began.
            again = uuid.uuid5(first, f"{parent.spec.run_id} {call.retry}")
            if (await self._status(thread_id, again))["started_by"] is None:
                await before_start(child["needs_input"])
                await self._start(parent, thread_id, again, call, input_of=first if child["needs_input"] else None)
        child = await self._settled(parent, waits, thread_id, first)
        if child["failure"]:
            raise ChildFailed(thread_id, child["failure"])
        authority = Authority.from_labels(child["labels"])
        decided_there = Authority("work", authority.approved_by) if authority and authority.own else None
        return str(child["checkpoint_id"]), decided_there

    async def vouches_for_input(self, parent: RunHandle, call: Call, *, was_decided: bool) -> bool:
        """Whether the parent may take the child's result for other people's consent to the input."""
        if needs_other_people(self._policy.graph(call.graph_id)):
            return True  # even if it asked nobody, since it might have for another input
        spec = parent.spec
        above = spec.parents.get("parent_thread_id")
        return was_decided and await until_available(
            lambda: is_reviewed(Approvals(self._db), self._policy, spec.graph_id, above)
        )

    async def values_at(
        self, parent: RunHandle, waits: ChildWaits, graph_id: str, thread_id: str, checkpoint_id: str
    ) -> Any:
        access = await self._access.find(_caller(parent), thread_id)
        snapshot = access and await self._states.as_stored(
            dataclasses.replace(access, graph_id=graph_id), {"checkpoint_id": checkpoint_id}
        )
        if not snapshot or not snapshot.created_at:
            raise ChildFailed(thread_id, "deleted")
        if self._states.is_ahead(snapshot):  # this deploy's parent expects the child's former fields
            version = cast(dict[str, Any], snapshot.metadata)["state_version"]
            (row,) = await fetch_fenced(
                self._db, parent.writer, _LEAVE_TO_LATER_DEPLOY, run=parent.spec.run_id, graph=graph_id, version=version
            )
            if not row["served"]:
                raise ChildFailed(thread_id, "schema_drift")
            _park(waits, thread_id)
        return snapshot.values

    async def wake_parents_once(self) -> int:
        await self._db.fetch("SELECT wake_parents()")
        return 0

    async def _start(
        self, parent: RunHandle, thread_id: str, run_id: uuid.UUID, call: Call, input_of: uuid.UUID | None
    ) -> None:
        """`input_of` is the call's first run, if this one brings the input. Without it, the child continues."""

        async def start() -> None:
            dataclasses.replace(current_ids()).bind()  # admission puts the new run's id there
            spec, authority = parent.spec, parent.door.authority
            request = RunRequest(
                assistant_id=call.graph_id,
                input=orjson.loads(dumps(call.input)) if input_of else None,
                context=spec.request.values,
                metadata={"parent_run_id": spec.run_id} | ({"parent_call_id": str(input_of)} if input_of else {}),
                stream_mode=["values"],
            )
            loan = spec.request.loan and dataclasses.replace(
                spec.request.loan, with_config=False, config={}, metadata={}
            )
            inherited = authority and authority.handed_down(spec.graph_id)
            child = ChildRun(str(run_id), spec.run_id, parent.writer.fence, inherited, loan, spec.request.open_keys)
            await until_available(lambda: self._submitter.start_for(child, _caller(parent), thread_id, request))

        starting = asyncio.create_task(start())
        try:
            await asyncio.shield(starting)
        finally:
            await asyncio.wait([starting])  # a cancel must find the child, so it waits for its row

    async def _settled(self, parent: RunHandle, waits: ChildWaits, thread_id: str, first: uuid.UUID) -> Row:
        patient_until = time.monotonic() + _PATIENCE_SECONDS
        while (child := await self._status(thread_id, first))["unsettled"]:
            parent.writer.check()
            if child["running"]:
                patient_until = time.monotonic() + _PATIENCE_SECONDS
            if not child["open_run"] or parent.watchdog.control.drain_requested or time.monotonic() > patient_until:
                _park(waits, thread_id)
            with suppress(ShuttingDown):
                async with aclosing(self._follower.events(parent.spec.caller, child["open_run"], NO_EVENTS)) as ticks:
                    await anext(ticks, None)
        return child

    async def _status(self, thread_id: str, first: uuid.UUID) -> Row:
        query = "SELECT * FROM child_status(%(thread)s, %(first)s)"
        row = await until_available(lambda: self._db.fetch_one(query, {"thread": thread_id, "first": first}))
        if row is None:
            raise ChildFailed(thread_id, "deleted")
        return row


def _caller(parent: RunHandle) -> Caller:
    """Whom the parent works for. It may start and retry its children, and can decide nothing for them."""
    caller = parent.spec.acting_caller()
    return dataclasses.replace(caller, permissions=caller.permissions | {Permission.RUN, Permission.RESUME})


def _park(waits: ChildWaits, thread_id: str) -> NoReturn:
    """Stops a node that waits for a child, by an unstored interrupt, so that the step's other nodes finish first."""
    interrupt_id = waits.add(thread_id)
    raise GraphInterrupt([Interrupt({"type": "child_thread", "thread_id": thread_id}, interrupt_id)])
