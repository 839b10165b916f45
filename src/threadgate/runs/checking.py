"""From a request on a thread to a run that is ready to be admitted, or to an early refusal."""

import dataclasses
import uuid
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from threadgate.approvals.authority import Authority
from threadgate.approvals.records import Approvals
from threadgate.assistants.records import ResolvedAssistant
from threadgate.auth.caller import Permission
from threadgate.auth.inner_call import inner_call
from threadgate.db.idempotency import IdempotencyKey
from threadgate.encoding import dumps
from threadgate.errors import InvalidRequest, ThreadBusy
from threadgate.fields import check_size, describe
from threadgate.logs import current_ids
from threadgate.project.graphs import FactoryFailed, Graphs
from threadgate.project.invocation import GraphRequest, Loan, user_of
from threadgate.project.policy import Policy
from threadgate.runs.admission import Admission, CheckedRun, CronFiring
from threadgate.runs.models import RunRequest
from threadgate.runs.pinned_config import noting_unused
from threadgate.runs.resuming import DirectDecision, resume_pause
from threadgate.settings import Settings
from threadgate.state_migration.guard import DriftGuard
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import CheckpointRef
from threadgate.threads.state import States
from threadgate.webhooks.allowlist import Allowlist
from threadgate.worker.planner import Planner, is_valid_anywhere
from threadgate.worker.quotas import quotas_for
from threadgate.worker.spec import FORMAT, RunArguments, RunSpec

# How long a stateless run's result waits for a client that has to reconnect.
_LINGER_SECONDS = 300


@dataclass(frozen=True, slots=True)
class ChildRun:
    """A run that a parent starts on its child thread. Its id is the same whenever the parent's call is replayed."""

    run_id: str
    parent_run_id: str
    parent_fence: int
    authority: Authority | None
    # What the parent has borrowed, which is among the values that it passes on.
    loan: Loan | None
    open_keys: list[str] | None


# What makes a run, other than a plain request.
Cause = DirectDecision | ChildRun | CronFiring | None


@dataclass(frozen=True)
class RunChecker:
    """Checks that a caller may start a run on a thread, and builds what RunAdmitter stores. It writes nothing."""

    _settings: Settings
    _policy: Policy
    _graphs: Graphs
    _states: States
    _approvals: Approvals
    _planner: Planner
    _drift: DriftGuard
    _allowlist: Allowlist

    async def check(
        self,
        access: ThreadAccess,
        assistant: ResolvedAssistant,
        request: RunRequest,
        key: IdempotencyKey | None,
        cause: Cause,
        run_id: str | None = None,
    ) -> CheckedRun:
        """Raises unless the caller may start this run.

        Every check in this method is enforcement. A plain message that starts at once is never shown to the rules in
        approvals/rules.py, so nothing later would refuse it.
        """
        check_size("metadata", request.metadata, self._settings.max_metadata_bytes)
        if request.webhook:
            self._allowlist.require(request.webhook)
        if access.temporary and access.exists:
            raise ThreadBusy("This thread belongs to a stateless run.")
        if calling := inner_call.get():
            calling.require_unheld(access.thread_id)
            if len(calling.waiting_threads) > self._settings.max_child_depth:
                raise InvalidRequest(
                    f"Runs that wait for each other nest at most {self._settings.max_child_depth} deep."
                )
        linger = self._settings.idempotency_retention_seconds if key else _LINGER_SECONDS
        spec = _spec(access, assistant, request, linger, cause if isinstance(cause, ChildRun) else None)
        if run_id:
            spec = dataclasses.replace(spec, run_id=run_id)
        if spec.kwargs.input is not None:
            access.require(Permission.RUN)  # enforces: a plain message's only check of this on the thread
        else:
            direct = cause if isinstance(cause, DirectDecision) else None
            own = _own_config(request)
            spec = noting_unused(await resume_pause(self._approvals, self._policy, access, spec, *own, direct), *own)
            spec = await self._planner.with_loan(spec)
        # Enforces: a plain message's only check of the graph's `roles` and `tenants`, unless it has to queue.
        self._planner.require_graph_use(access, spec)
        version = await self._drift.version_for(spec.graph_id, dict(spec.sent_state))
        is_for_later_deploy = version > self._drift.versions[spec.graph_id]
        try:
            await self._validate_and_ask_rules(access, spec, is_for_later_deploy)
        except FactoryFailed:  # it may still work for the run, which asks the rules itself
            _require_any_part(access, spec)
        if not isinstance(cause, ChildRun) and (spec.update or spec.goto or not spec.decisions):
            access.require_independence()
        if (bare := spec.caller.bare()) is not spec.caller:  # a reviewer's credentials must not go along
            spec = dataclasses.replace(spec, caller=bare)
        return CheckedRun(
            access, spec, self._admission(access, spec, request, key, cause, version), is_for_later_deploy
        )

    async def _validate_and_ask_rules(self, access: ThreadAccess, spec: RunSpec, is_for_later_deploy: bool) -> None:
        """Validate the input, and refuse now what the rules would refuse when the run starts.

        The rules and the check for drift are asked again under the fence. Validation is not always: the runner trusts
        this method with a plain message to a compiled graph, if that starts at once.
        """
        graphs, planner = self._graphs, self._planner
        may_have_drifted = access.graph_id and planner.may_have_drifted(spec, access.stamp)
        if is_for_later_deploy or (
            may_have_drifted and await self._drift.is_for_newer_replica(access.thread_id, spec.graph_id)
        ):
            _require_any_part(access, spec)
            return  # this replica's graph would misread the thread or the input, so the one that takes the run judges
        if may_have_drifted:
            async with graphs.open(spec.graph_id, spec.invocation(), "threads.read") as graph:
                await planner.check_drift(spec, graph)
        # Enforces: for a compiled graph, input that fails here goes on to `planner.plan`, which says what is wrong.
        fixed = graphs.fixed(spec.graph_id)
        if spec.is_plain_input and (is_valid_anywhere(fixed, spec) if fixed else access.status == "idle"):
            return  # a factory's input is checked when the run starts: building a graph may be costly
        if access.busy and spec.decisions and not (spec.update or spec.goto):
            return  # the thread is on the move, so only its run's start can tell
        async with self._states.open(access, spec.graph_id, spec.invocation()) as graph:
            thread = await planner.read(access, spec, graph)
            if access.busy and spec.kwargs.input is None and not (spec.kwargs.command or thread.replays):
                access.require(
                    *([Permission.RESUME, Permission.RUN] if spec.kwargs.checkpoint else [Permission.RESUME])
                )
            else:
                planner.plan(access, spec, graph, thread, starting=False)

    def _admission(
        self,
        access: ThreadAccess,
        spec: RunSpec,
        request: RunRequest,
        key: IdempotencyKey | None,
        cause: Cause,
        version: int,
    ) -> Admission:
        settings, policy, caller = self._settings, self._policy, access.caller
        strategy = request.multitask_strategy
        if strategy in ("interrupt", "rollback") and not access.may(Permission.RUN):
            strategy = "reject"  # cancelling takes thread:run
        # A child's parent has been counted, and would otherwise keep its children out.
        limits = quotas_for(policy, spec, tokens_only=isinstance(cause, ChildRun))
        return Admission(
            run_id=spec.run_id,
            thread_id=access.thread_id,
            tenant_id=caller.tenant_id,
            owner_id=access.owner_id,
            user_id=caller.user_id,
            on_behalf_of=spec.on_behalf_of,
            stamp=self._drift.stamp(spec.graph_id),
            state_version=version,
            assistant_id=spec.request.assistant_id,
            metadata=spec.metadata,
            format=FORMAT,
            kwargs=dumps(spec.kwargs),
            private=spec.private_json(),
            strategy=strategy,
            webhook=request.webhook or None,
            delay=request.after_seconds,
            create=None if access.exists else "temporary" if access.temporary else "lasting",
            thread_queue=settings.max_waiting_runs_per_thread,
            tenant_queue=settings.max_waiting_runs_per_tenant,
            limits=limits or None,
            votes=[one.vote(caller.user_id, policy.graph(spec.graph_id)) for one in spec.decisions],
            audit=[one.audit_entry(spec.graph_id, spec.run_id) for one in spec.decisions],
            key=key.row(spec.run_id) if key else None,
            cron=cause if isinstance(cause, CronFiring) else None,
            may_exist=isinstance(cause, ChildRun),
            parent_fence=cause.parent_fence if isinstance(cause, ChildRun) else None,
        )


def _require_any_part(access: ThreadAccess, spec: RunSpec) -> None:
    """Stops a mere reader from queueing a run whose exact permission is known only when it starts."""
    if spec.kwargs.input is None and not spec.decisions:
        access.require(Permission.RESUME, Permission.RUN, Permission.APPROVE)


def _own_config(request: RunRequest) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values and the rest of the config that the client itself has sent."""
    values = request.context or {}
    if request.config is None:
        return values, {}
    config = request.config.model_dump(exclude_none=True, exclude={"configurable"})
    return request.config.configurable | values, config


def _spec(
    access: ThreadAccess, assistant: ResolvedAssistant, request: RunRequest, linger: float, child: ChildRun | None
) -> RunSpec:
    """The run as its sender's own work."""
    caller, ids, command = access.caller, current_ids(), _command(request)
    values, config = _own_config(request)
    kwargs = RunArguments(
        input=None if command else request.input,
        command=command,
        checkpoint=_checkpoint(request),
        stream_mode=list(dict.fromkeys(request.stream_mode or ())),
        subgraphs=request.stream_subgraphs,
        resumable=request.stream_resumable,
        interrupt_before=request.interrupt_before,
        interrupt_after=request.interrupt_after,
        durability=request.durability or ("exit" if request.checkpoint_during is False else "sync"),
        temporary=access.temporary,
    )
    asked = GraphRequest(
        assistant.graph_id,
        assistant.assistant_id,
        user_of(caller),
        caller.session_id,
        assistant.values,
        assistant.options | config,
        request.interrupt_before,
        request.interrupt_after,
        request.metadata,
        assistant.open_keys,
        child.loan if child else assistant.loan,
        assistant.metadata | access.labels,
    )
    if values or caller.headers:
        asked = asked.with_own(values, caller.headers, caller)
    if child:  # its values are its parent's, and so is what may be added to them later
        asked = dataclasses.replace(asked, open_keys=child.open_keys)
    parents = {"parent_thread_id": access.parent_id} if access.parent_id else {}
    calling = inner_call.get()
    # A child thread's parent waits for it, as a run that has called `runs.wait` does.
    waiting = calling.waiting_threads if calling else [access.parent_id] if access.parent_id else []
    return RunSpec(
        child.run_id if child else str(uuid.uuid4()),
        access.thread_id,
        request.metadata,
        kwargs,
        caller,
        ids.request_id,
        asked,
        inherited=child.authority if child else None,
        parents=parents | {"parent_run_id": child.parent_run_id} if child else parents,
        linger_seconds=linger,
        traceparent=ids.traceparent,
        thread_scoped=request.thread_scoped,
        calling_run_id=calling.run_id if calling else None,
        waiting_threads=waiting,
    )


def _command(request: RunRequest) -> dict[str, Any] | None:
    command = request.command
    if command is None or (command.resume is None and not command.update and not command.goto):
        return None
    goto = [target if isinstance(target, str) else vars(target) for target in command.goto]
    return {"resume": command.resume, "update": command.update, "goto": goto}


def _checkpoint(request: RunRequest) -> dict[str, Any] | None:
    address = request.address()
    if "checkpoint_id" not in address and request.config and "checkpoint_id" in request.config.configurable:
        try:
            address = CheckpointRef.model_validate(request.config.configurable).configurable()
        except ValidationError as error:
            raise InvalidRequest(f"config.configurable.{describe(error.errors())}.") from None
    return address if "checkpoint_id" in address else None
