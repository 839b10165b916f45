"""Commands become run requests. What they may do is decided where every other run's is: in the RunSubmitter."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from threadgate.approvals.decisions import named_interrupts
from threadgate.approvals.records import Approvals
from threadgate.auth.caller import Caller, Permission
from threadgate.db.idempotency import IdempotencyKey
from threadgate.errors import (
    ApprovalClosed,
    AssistantNotFound,
    CheckpointNotFound,
    DecisionUnclear,
    GatewayError,
    InvalidRequest,
    NothingToResume,
    ThreadNotFound,
)
from threadgate.fields import describe
from threadgate.protocols.thread_scoped.models import Command, InputRespond, RunOptions, RunStart
from threadgate.runs.models import RunRequest
from threadgate.runs.queries import Runs
from threadgate.runs.submission import RunSubmitter
from threadgate.runs.timeline import Timeline, epoch_microseconds
from threadgate.threads.access import AccessControl

# All that translation.py reads.
_STREAMING = {"stream_mode": ["values", "updates", "messages-tuple", "tools", "custom"], "stream_subgraphs": True}
# Other refusals keep their HTTP status, which is what clients and proxies act on.
_ERROR_CODES: dict[type[GatewayError], str] = {
    InvalidRequest: "invalid_argument",
    AssistantNotFound: "invalid_argument",
    DecisionUnclear: "invalid_argument",
    NothingToResume: "no_such_interrupt",
    ApprovalClosed: "no_such_interrupt",
    CheckpointNotFound: "no_such_checkpoint",
}


class _CommandedRun(RunRequest):
    thread_scoped = True


@dataclass(frozen=True, slots=True)
class CommandHandler:
    submitter: RunSubmitter
    control: AccessControl
    approvals: Approvals
    runs: Runs
    timeline: Timeline

    async def execute(
        self, caller: Caller, thread_id: str, command: Command, key: IdempotencyKey | None
    ) -> dict[str, Any]:
        to_request = {"run.start": self._run_start, "input.respond": self._input_respond}.get(command.method)
        if to_request is None:
            return _failure(command, "unknown_command", "This server takes the commands run.start and input.respond.")
        try:
            request = await to_request(caller, thread_id, command.params)
            accepted = await self.submitter.start(caller, thread_id, request, key)
        except tuple(_ERROR_CODES) as error:
            return _failure(command, _ERROR_CODES[type(error)], error.detail)
        self.timeline.wake(accepted.access.thread_id)
        run = accepted.run or await self.runs.get(accepted.access, accepted.run_id)
        meta = {"applied_through_seq": epoch_microseconds(run["created_at"]) - 1}
        return {"type": "success", "id": command.id, "result": {"run_id": accepted.run_id}, "meta": meta}

    async def _run_start(self, caller: Caller, thread_id: str, params: dict[str, Any]) -> RunRequest:
        """Makes the request for `run.start`.

        Its input answers a lone question. It never decides an approval: there it is new input, which supersedes that.
        """
        start = _validated(RunStart, params)
        request = _request(start, assistant_id=start.assistant_id, input=start.input)
        if start.input is None:
            return request
        request.if_not_exists = "create"
        access = await self.control.find(caller, thread_id)
        forks = request.config and "checkpoint_id" in request.config.configurable
        if access and access.status == "interrupted" and access.may(Permission.RESUME) and not forks:
            match [one for one in await self.approvals.of_thread(access.thread_id) if one.is_pending]:
                case [asked] if asked.is_question and start.assistant_id in (asked.graph_id, asked.assistant_id):
                    answer = {"resume": {asked.interrupt_id: start.input}}
                    return _request(start, assistant_id=start.assistant_id, command=answer)
        return request

    async def _input_respond(self, caller: Caller, thread_id: str, params: dict[str, Any]) -> RunRequest:
        caller.require(Permission.APPROVE, Permission.RESUME)
        respond = _validated(InputRespond, params if "responses" in params else params | {"responses": [params]})
        resume = {answer.interrupt_id: answer.response for answer in respond.responses}
        if len(resume) < len(respond.responses):
            raise InvalidRequest("responses: an interrupt is answered twice.")
        access = await self.control.find(caller, thread_id, interrupt_ids=named_interrupts(resume))
        if access is None:
            raise ThreadNotFound
        # The command names no assistant, so the one that asked goes on.
        asked = [one for one in await self.approvals.of_thread(access.thread_id) if one.interrupt_id in resume]
        assistant_id = asked[0].assistant_id if asked else access.graph_id
        if assistant_id is None or not named_interrupts(resume):
            raise NothingToResume("The interrupt is unknown, or has been answered or replaced.")
        command = {"resume": resume, "update": respond.update, "goto": respond.goto}
        return _request(respond, assistant_id=assistant_id, command=command)


def _request(options: RunOptions, **fields: Any) -> RunRequest:
    return _validated(
        _CommandedRun, {name: vars(options)[name] for name in RunOptions.model_fields} | _STREAMING | fields
    )


def _validated[Model: BaseModel](model: type[Model], given: dict[str, Any]) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InvalidRequest(f"{describe(error.errors())}.") from None


def _failure(command: Command, code: str, message: str) -> dict[str, Any]:
    return {"type": "error", "id": command.id, "error": code, "message": message}
