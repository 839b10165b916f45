"""From a caller's request to an accepted run: finds the thread and the assistant, at most once for each key."""

import dataclasses

from langgraph.constants import END

from threadgate.approvals.decisions import DecisionRequest, named_interrupts
from threadgate.approvals.records import ApprovalRecord, Approvals
from threadgate.assistants.defaults import default_assistant_id
from threadgate.assistants.records import Assistants, ResolvedAssistant
from threadgate.auth.caller import Caller, Permission
from threadgate.auth.handlers import Handlers, as_id
from threadgate.db.idempotency import IdempotencyKey, at_most_once, find_earlier
from threadgate.db.pool import Database, Row
from threadgate.errors import ApprovalNotFound, AssistantNotFound, BodyTooLarge, GraphUnavailable, ThreadNotFound
from threadgate.logs import current_ids
from threadgate.project.graphs import Graphs
from threadgate.runs.admission import Accepted, CheckedRun, RunAdmitter
from threadgate.runs.authorizing import authorize_run
from threadgate.runs.checking import Cause, ChildRun, RunChecker
from threadgate.runs.models import BatchedRun, RunRequest
from threadgate.runs.resuming import DirectDecision
from threadgate.threads.access import AccessControl, ThreadAccess
from threadgate.worker.turnstile import Turnstile


@dataclasses.dataclass(frozen=True)
class RunSubmitter:
    """The way in for every run, whether a route, a protocol, a cron or a parent thread asks for it."""

    _db: Database
    _graphs: Graphs
    _access: AccessControl
    _assistants: Assistants
    _approvals: Approvals
    _turnstile: Turnstile
    _checker: RunChecker
    _admitter: RunAdmitter
    _handlers: Handlers

    async def start(
        self, caller: Caller, thread_id: str | None, request: RunRequest, key: IdempotencyKey | None = None
    ) -> Accepted:
        """Check a run and accept it, or return the one that an earlier request with this `key` started.

        With no `thread_id` the run is stateless, and gets a thread of its own.
        """

        async def accept() -> Accepted:
            await self._turnstile.enter(caller.tenant_id, caller.user_id)
            return await self._admitter.admit(await self.check(caller, thread_id, request, key))

        return await at_most_once(self._db, key, accept, lambda earlier: self._recall(caller, earlier))

    async def check(
        self,
        caller: Caller,
        thread_id: str | None,
        request: RunRequest,
        key: IdempotencyKey | None = None,
        cause: Cause = None,
    ) -> CheckedRun:
        """Find the thread and the assistant, and check the run. Nothing is stored."""
        access = await self._open(caller, thread_id, request)
        return await self._checked(access, await self._assistant(access, request), request, key, cause)

    async def start_for(self, cause: Cause, caller: Caller, thread_id: str | None, request: RunRequest) -> None:
        """Start a run that a cron or a parent thread asks for."""
        await self._admitter.admit(await self.check(caller, thread_id, request, cause=cause))

    async def start_all(
        self, caller: Caller, requests: list[BatchedRun], key: IdempotencyKey | None, max_bytes: int
    ) -> list[Accepted]:
        """Accept all of these runs, or none."""
        # No client's key has a control character.
        keys = [key and dataclasses.replace(key, key=f"{key.key}\x1f{number}") for number in range(1, len(requests))]

        async def accept() -> list[Accepted]:
            runs, size = [], 0
            for request, own_key in zip(requests, [key, *keys], strict=True):
                run = await self.check(caller, request.thread_id, request, own_key)
                runs.append((run.access, run.admission))
                size += len(run.admission.kwargs) + len(run.admission.private)
                if size > max_bytes:
                    raise BodyTooLarge(
                        f"With its assistant's config and context in each run, the batch is over the limit of"
                        f" {max_bytes} bytes. Send at most {len(runs) - 1} of these runs at a time."
                    )
            return await self._admitter.admit_all(runs)

        async def recall(first: Row) -> list[Accepted]:
            others = [await find_earlier(self._db, one) for one in keys if one]
            return [await self._recall(caller, earlier) for earlier in (first, *others) if earlier]

        return await at_most_once(self._db, key, accept, recall)

    async def decide(
        self, caller: Caller, approval_id: str, decision: DecisionRequest, key: IdempotencyKey | None
    ) -> Accepted:
        """Accept the run that casts the caller's vote on an approval and, if that completes it, carries it out."""

        async def accept() -> Accepted:
            approval, access = await self.open_approval(caller, approval_id)
            if approval.graph_id not in self._graphs:
                raise GraphUnavailable(
                    f"This approval belongs to the graph {approval.graph_id}, which the server lacks."
                )
            request = RunRequest(assistant_id=approval.graph_id, stream_mode=["values"])
            assistant = ResolvedAssistant(approval.assistant_id, approval.graph_id)
            return await self._admitter.admit(
                await self._checked(access, assistant, request, key, DirectDecision(approval, decision))
            )

        return await at_most_once(self._db, key, accept, lambda earlier: self._recall(caller, earlier))

    async def open_approval(self, caller: Caller, approval_id: str) -> tuple[ApprovalRecord, ThreadAccess]:
        approval = await self._approvals.find(caller, approval_id)
        access = approval and await self._access.find(caller, approval.thread_id, interrupt_ids=[approval.interrupt_id])
        if not approval or not access:
            raise ApprovalNotFound
        current_ids().thread_id = access.thread_id
        return approval, access

    async def _checked(
        self,
        access: ThreadAccess,
        assistant: ResolvedAssistant,
        request: RunRequest,
        key: IdempotencyKey | None,
        cause: Cause,
    ) -> CheckedRun:
        """Asks the project's handlers, then makes our own checks. A child is a part of a run that has passed them."""
        if not self._handlers.active or isinstance(cause, ChildRun):
            return await self._checker.check(access, assistant, request, key, cause)
        run = await authorize_run(self._handlers, self._access, access, assistant, request)
        # Input from the handler would make a new turn of a decision.
        request = run.request.model_copy(update={"input": None}) if isinstance(cause, DirectDecision) else run.request
        checked = await self._checker.check(run.access, assistant, request, key, cause, run.run_id)
        if not access.exists:  # without the handler's labels, its filter would hide the thread from its owner
            admission = dataclasses.replace(checked.admission, thread_metadata=run.request.metadata)
            return dataclasses.replace(checked, admission=admission)
        return checked

    async def _open(self, caller: Caller, thread_id: str | None, request: RunRequest) -> ThreadAccess:
        control, resume = self._access, request.command and request.command.resume
        if thread_id is None:
            return control.to_create(caller, None, temporary=request.on_completion == "delete")
        # What the token could never do is refused before anything is looked up.
        if resume is not None:
            caller.require(Permission.APPROVE, Permission.RESUME)
        elif request.input is not None and request.command is None:
            caller.require(Permission.RUN)
        if access := await control.find(caller, thread_id, interrupt_ids=named_interrupts(resume)):
            return access
        if request.if_not_exists == "create" and resume is None:
            return control.to_create(caller, thread_id)
        raise ThreadNotFound

    async def _assistant(self, access: ThreadAccess, request: RunRequest) -> ResolvedAssistant:
        try:
            found = await self._assistants.resolve(access.caller, request.assistant_id)
            if self._handlers.active and found.assistant_id != default_assistant_id(found.graph_id):
                value = {"assistant_id": as_id(found.assistant_id)}
                reader = await self._handlers.ask(access.caller, "assistants", "read", value)
                return await self._assistants.resolve(reader, found.assistant_id)
            return found
        except AssistantNotFound:
            # A pause names what it needs, so it can be decided or abandoned by someone who cannot see its assistant.
            command = request.command
            if command and (command.resume is not None or (command.goto == [END] and not command.update)):
                for one in await self._approvals.of_thread(access.thread_id):
                    if one.assistant_id == request.assistant_id and one.graph_id in self._graphs:
                        return ResolvedAssistant(one.assistant_id, one.graph_id)
            raise

    async def _recall(self, caller: Caller, earlier: Row) -> Accepted:
        ids = current_ids()
        ids.thread_id, ids.run_id = earlier["thread_id"], earlier["created_id"]
        caller = await self._handlers.ask(caller, "threads", "read", {"thread_id": as_id(earlier["thread_id"])})
        access = await self._access.find(caller, earlier["thread_id"], run_id=earlier["created_id"])
        if access is None:
            raise ThreadNotFound
        return Accepted(access, earlier["created_id"])
