"""An accepted run, as its row holds it: all that any replica needs to execute it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import orjson
from langgraph.constants import END

from threadgate.approvals.answers import is_no
from threadgate.approvals.authority import Authority
from threadgate.approvals.decisions import Decision
from threadgate.auth.caller import PERSONAL_PERMISSIONS, Caller
from threadgate.db.pool import Row
from threadgate.encoding import dumps
from threadgate.logs import Ids
from threadgate.project.invocation import GraphRequest, Invocation

# The version of the JSON in `runs.kwargs` and `runs.private`. Raise it when an earlier release would misread a run: a
# replica claims only the formats that it knows.
FORMAT = 2
# A graph's requests end with its run, and not with a token. JSON has no infinity.
_NEVER = 2.0**53
# The fields of RunSpec that are stored in `runs.private`. Each of the others has a column of its own.
PRIVATE_FIELDS = (
    "caller",
    "request_id",
    "request",
    "decisions",
    "edit_ticket_id",
    "answers_after_edit",
    "inherited",
    "parents",
    "linger_seconds",
    "traceparent",
    "thread_scoped",
    "calling_run_id",
    "waiting_threads",
)


@dataclass(frozen=True, slots=True)
class RunArguments:
    """The part of a run that anyone who can read the thread may see. The API and the column call it `kwargs`."""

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


@dataclass(frozen=True, slots=True)
class RunSpec:
    """What a run was asked to do, by whom and for whom. It does not change once the run is accepted."""

    run_id: str
    thread_id: str
    metadata: dict[str, Any]
    kwargs: RunArguments
    # The rest are the PRIVATE_FIELDS, which are never shown, and are erased when the run ends.
    caller: Caller
    request_id: str | None
    # Whom the graph works for: the caller or, after a decision, the requester.
    request: GraphRequest
    decisions: Sequence[Decision] = ()
    # After a state edit: its ticket, and by node the answers for the gates that it replaced.
    edit_ticket_id: str | None = None
    answers_after_edit: dict[str, Any] = field(default_factory=dict)
    # On a child thread: the parent's authority, and its ids for the log.
    inherited: Authority | None = None
    parents: dict[str, str] = field(default_factory=dict)
    linger_seconds: float = 0
    traceparent: str | None = None
    # The thread-scoped protocol streams the whole state, and the tokens of every kind of model call.
    thread_scoped: bool = False
    # The run whose graph started this one with `get_client()`, and the threads whose runs wait for this one.
    calling_run_id: str | None = None
    waiting_threads: Sequence[str] = ()

    @classmethod
    def from_row(cls, row: Row) -> Self:
        kwargs, private = RunArguments(**orjson.loads(row["kwargs"])), orjson.loads(row["private"])
        if row["format"] == 1:
            private = _from_format_1(row, kwargs, private)
        private |= {
            "caller": Caller.from_json(private["caller"]),
            "request": GraphRequest.from_json(private["request"], row["graph_id"], str(row["assistant_id"])),
            "decisions": [Decision(**decision) for decision in private["decisions"]],
            "inherited": Authority.from_labels(private["inherited"]),
        }
        return cls(str(row["run_id"]), row["thread_id"], row["metadata"], kwargs, **private)

    def private_json(self) -> bytes:
        private = {name: getattr(self, name) for name in PRIVATE_FIELDS}
        private |= {"caller": self.caller.to_json(), "request": self.request.to_store().to_json()}
        return dumps(private | {"inherited": self.inherited and self.inherited.labels()})

    @property
    def graph_id(self) -> str:
        return self.request.graph_id

    @property
    def resume(self) -> Any:
        return (self.kwargs.command or {}).get("resume")

    @property
    def update(self) -> Any:
        return (self.kwargs.command or {}).get("update")

    @property
    def sent_state(self) -> list[tuple[str, Any]]:
        """The keys and values of the input, or of the update and the Sends."""
        sent = self.kwargs.input if isinstance(self.kwargs.input, dict) else self.update or {}
        pairs = [(key, value) for key, value in (sent.items() if isinstance(sent, dict) else sent)]
        sends = [target["input"] for target in self.goto if isinstance(target, dict)]
        return pairs + [pair for one in sends if isinstance(one, dict) for pair in one.items()]

    @property
    def goto(self) -> list[Any]:
        return [target for target in (self.kwargs.command or {}).get("goto", ()) if target != END]

    @property
    def abandons(self) -> bool:
        """Whether it is `goto: "__end__"` alone, as a frontend's "mark as resolved" sends."""
        return bool(self.kwargs.command) and self.resume is None and not (self.update or self.goto)

    @property
    def is_plain_input(self) -> bool:
        """Whether it is new input at the newest checkpoint, which takes `thread:run` however the thread stands."""
        kwargs = self.kwargs
        return kwargs.input is not None and not (kwargs.checkpoint or kwargs.interrupt_before or kwargs.interrupt_after)

    @property
    def on_behalf_of(self) -> str | None:
        """The requester, if that is not the caller."""
        actor = self.request.actor.identity
        return None if actor == self.caller.user_id else actor

    def acting_caller(self) -> Caller:
        """Whom the graph works for, as a caller. It has nothing of a reviewer's but the session, and cannot approve."""
        actor = self.request.actor
        return replace(
            self.caller.bare(),
            user_id=actor.identity,
            roles=frozenset(actor.roles),
            permissions=frozenset(actor.permissions) - PERSONAL_PERMISSIONS,
            fields=actor.own_fields(),
            headers=self.request.headers,
        )

    def invocation(self, approved_by: str | None = None) -> Invocation:
        ids = {
            "thread_id": self.thread_id,
            "run_id": self.run_id,
            "session_id": self.caller.session_id,
            "request_id": self.request_id,
            "graph_id": self.graph_id,
            "assistant_id": self.request.assistant_id,
        }
        if approved_by:
            ids["approved_by"] = approved_by
        return self.request.invocation(ids)

    def actor_as_caller(self) -> Caller:
        """Whom the graph acts as when it calls the API. It can neither decide, steer nor administer."""
        actor = self.request.actor
        return Caller(
            actor.tenant_id,
            actor.identity,
            self.request.session_id or self.caller.session_id,
            frozenset(actor.permissions) - PERSONAL_PERMISSIONS,
            frozenset(actor.roles),
            _NEVER,
            actor.own_fields(),
        )

    def log_ids(self) -> Ids:
        caller, requester = self.caller, self.on_behalf_of
        extra = self.parents | ({"parent_run_id": self.calling_run_id} if self.calling_run_id else {})
        return Ids(
            caller.tenant_id,
            caller.user_id,
            caller.session_id,
            self.thread_id,
            self.run_id,
            self.request_id,
            extra=extra | ({"on_behalf_of": requester} if requester else {}),
            private=self.request.private_values(),
            traceparent=self.traceparent,
        )


def _from_format_1(row: Row, kwargs: RunArguments, private: dict[str, Any]) -> dict[str, Any]:
    """The private part of a run that release 0.1 queued. It took any answer for a yes."""
    request = {name: private.pop(name) for name in ("actor", "values", "config")} | {"metadata": row["metadata"]}
    request |= {"interrupt_before": kwargs.interrupt_before, "interrupt_after": kwargs.interrupt_after}
    for decision in () if row["begun"] else private["decisions"]:
        if decision["status"] == "approved" and is_no(decision["answer"]):
            by_other = request["actor"]["identity"] != private["caller"]["user_id"]
            decision.update(status="rejected", drops=by_other)
    authority = Authority.from_labels(row["authority"])  # the migration has put what a child inherits there
    return private | {"request": request, "inherited": row["authority"] if authority and not authority.own else None}


@dataclass(frozen=True, slots=True)
class Attempt:
    """What `claim_runs` says about this try at a run. The defaults are those of a first try."""

    fence: int
    thread_status: str
    thread_stamp: str | None
    # The thread's revision until this attempt took it: see checkpoints/hot_threads.py.
    revision: str | None = None
    attempt: int = 1
    crashes: int = 0
    # How many attempts ended inside a node, and whether one has since the run got its authority.
    breaks: int = 0
    broken: bool = False
    # Whether the run has used up its decisions, and the labels of the authority that it got then.
    begun: bool = False
    authority: dict[str, Any] | None = None
    cancel: str | None = None
    seconds_used: float = 0
    seconds_waited: float = 0
    last_event_id: int = 0
    queued: bool = False

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls(**{name: row[name] for name in cls.__slots__ if name in row}, queued=True)
