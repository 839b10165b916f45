"""An accepted run, as its row holds it: all that any replica needs to execute it."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Self

import orjson
from langgraph.constants import END
from pydantic import ValidationError

from threadgate.approvals.decisions import Decision
from threadgate.approvals.records import Approval, Approved
from threadgate.approvals.settling import Origin
from threadgate.assistants.records import Assistant
from threadgate.auth.caller import Caller
from threadgate.db.pool import Row
from threadgate.encoding import dumps
from threadgate.errors import InvalidRequest
from threadgate.fields import describe
from threadgate.logs import Ids, current_ids
from threadgate.project.invocation import Invocation, User, secrets_in, user_of
from threadgate.runs.models import RunRequest
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import CheckpointRef


@dataclass(slots=True)
class Kwargs:
    """The part that anyone who can read the thread may see."""

    input: Any = None
    command: dict[str, Any] | None = None
    checkpoint: dict[str, Any] | None = None
    stream_mode: list[str] = field(default_factory=list)
    subgraphs: bool = False
    resumable: bool = False
    interrupt_before: Any = None
    interrupt_after: Any = None
    durability: str = "sync"
    temporary: bool = False


@dataclass(slots=True)
class Private:
    """The part that is never shown, and is erased when the run ends."""

    caller: Caller
    request_id: str | None
    # Whom the graph works for: the caller, or, after a decision, the requester.
    actor: User
    values: dict[str, Any]
    config: dict[str, Any]
    decisions: list[Decision] = field(default_factory=list)
    linger_seconds: float = 0
    traceparent: str | None = None
    # On a child thread, for the log.
    parents: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class RunSpec:
    run_id: str
    thread_id: str
    graph_id: str
    assistant_id: str
    metadata: dict[str, Any]
    kwargs: Kwargs
    private: Private

    @classmethod
    def from_request(cls, access: ThreadAccess, assistant: Assistant, request: RunRequest) -> Self:
        config = request.config.model_dump(exclude_none=True) if request.config else {}
        given = (request.config.configurable if request.config else {}) | (request.context or {})
        config.pop("configurable", None)
        command = _command(request)
        kwargs = Kwargs(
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
        caller = access.caller
        private = Private(
            caller, current_ids().request_id, user_of(caller), assistant.values | given, assistant.options | config
        )
        private.traceparent = current_ids().traceparent
        if access.parent_id:
            private.parents = {"parent_thread_id": access.parent_id}
        return cls(
            str(uuid.uuid4()),
            access.thread_id,
            assistant.graph_id,
            assistant.assistant_id,
            request.metadata,
            kwargs,
            private,
        )

    @classmethod
    def from_row(cls, row: Row) -> Self:
        private = orjson.loads(row["private"])
        private |= {
            "caller": Caller.from_json(private["caller"]),
            "actor": User(**private["actor"]),
            "decisions": [Decision(**decision) for decision in private["decisions"]],
        }
        return cls(
            str(row["run_id"]),
            row["thread_id"],
            row["graph_id"],
            str(row["assistant_id"]),
            row["metadata"],
            Kwargs(**orjson.loads(row["kwargs"])),
            Private(**private),
        )

    @property
    def resume(self) -> Any:
        return (self.kwargs.command or {}).get("resume")

    @property
    def update(self) -> Any:
        return (self.kwargs.command or {}).get("update")

    @property
    def goto(self) -> list[Any]:
        return [target for target in (self.kwargs.command or {}).get("goto", ()) if target != END]

    @property
    def abandons(self) -> bool:
        """`goto: "__end__"` alone, as a frontend's "mark as resolved" sends."""
        return bool(self.kwargs.command) and self.resume is None and not (self.update or self.goto)

    def pin_to(self, approval: Approval) -> None:
        """Go on with the request that was shown, whatever config this one came with."""
        self.assistant_id = approval.assistant_id
        self.private.actor = User(**approval.pinned["actor"])
        self.private.values, self.private.config = approval.pinned["values"], approval.pinned["config"]

    def origin(self, carries: Approved) -> Origin:
        pinned = {
            "actor": self.private.actor,
            "values": self.private.values,
            "config": self.private.config,
            "interrupt_before": self.kwargs.interrupt_before,
            "interrupt_after": self.kwargs.interrupt_after,
        }
        return Origin(self.graph_id, self.assistant_id, self.private.actor.identity, pinned, carries)

    def invocation(self) -> Invocation:
        private = self.private
        ids = {
            "thread_id": self.thread_id,
            "run_id": self.run_id,
            "session_id": private.caller.session_id,
            "request_id": private.request_id,
            "graph_id": self.graph_id,
            "assistant_id": self.assistant_id,
        }
        if any(decision.status == "approved" for decision in private.decisions):
            ids["approved_by"] = private.caller.user_id
        return Invocation(private.actor, ids, private.values)

    def log_ids(self) -> Ids:
        caller, actor = self.private.caller, self.private.actor.identity
        return Ids(
            caller.tenant_id,
            caller.user_id,
            caller.session_id,
            self.thread_id,
            self.run_id,
            self.private.request_id,
            extra=self.private.parents | ({} if actor == caller.user_id else {"on_behalf_of": actor}),
            secrets=tuple(secrets_in([self.private.values, self.private.config])),
            traceparent=self.private.traceparent,
        )

    def encoded(self) -> tuple[bytes, bytes]:
        return dumps(self.kwargs), dumps(self.private)


@dataclass(frozen=True, slots=True)
class Attempt:
    """What `claim_runs` says about this try at a run. The defaults are those of a first try."""

    fence: int
    thread_status: str
    thread_stamp: str | None
    attempt: int = 1
    crashes: int = 0
    breaks: int = 0
    broken: bool = False
    begun: bool = False
    approved: Approved = None
    cancel: str | None = None
    seconds_used: float = 0
    seconds_waited: float = 0
    last_event_id: int = 0
    queued: bool = False

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls(**{name: row[name] for name in cls.__slots__ if name in row}, queued=True)


def _command(request: RunRequest) -> dict[str, Any] | None:
    command = request.command
    if command is None:
        return None
    if command.resume is None and not command.update and not command.goto:
        return None
    goto = [target if isinstance(target, str) else vars(target) for target in command.goto]
    return {"resume": command.resume, "update": command.update, "goto": goto}


def _checkpoint(request: RunRequest) -> dict[str, Any] | None:
    place = request.place()
    if "checkpoint_id" not in place and request.config and "checkpoint_id" in request.config.configurable:
        try:
            place = CheckpointRef.model_validate(request.config.configurable).configurable()
        except ValidationError as error:
            raise InvalidRequest(f"config.configurable.{describe(error.errors())}.") from None
    return place if "checkpoint_id" in place else None
