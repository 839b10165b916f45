"""Every refusal that a client or an operator can meet. A class's docstring is its default message."""

from typing import ClassVar


class StartupError(Exception):
    """The gateway cannot start as configured. The message names what to change."""


class GatewayError(Exception):
    """The gateway failed. Its log has the cause under this request id."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"

    def __init__(self, detail: str | None = None, *, retry_after: int | None = None) -> None:
        self.detail = detail or type(self).__doc__ or ""
        self.retry_after = retry_after
        super().__init__(self.detail)


class Denied(GatewayError):
    """A refusal on grounds of who is asking. These are logged and audited as denials."""

    def __init__(self, detail: str | None = None, *, reason: str | None = None) -> None:
        """`reason` is logged in place of a `detail` that only the caller may see."""
        super().__init__(detail)
        self.reason = reason or self.detail


class InvalidToken(Denied):
    """Send a bearer token in the Authorization header."""

    status, code = 401, "invalid_token"


class Blocked(Denied):
    """An administrator has blocked this user or session."""

    status, code = 403, "blocked"


class MissingPermission(Denied):
    """The token lacks the permission that this operation needs."""

    status, code = 403, "missing_permission"


class NotAllowed(Denied):
    """You can see this, but you may not do this to it."""

    status, code = 403, "not_allowed"


class AssistantWithdrawn(Denied):
    """This work's assistant has been deleted, or is no longer shared. Reject or abandon it, or send new input."""

    status, code = 403, "assistant_withdrawn"


class GraphNotAllowed(Denied):
    """Policy does not let your role or tenant use this graph."""

    status, code = 403, "graph_not_allowed"


class ThreadNotFound(Denied):
    """There is no such thread."""

    status, code = 404, "thread_not_found"


class ApprovalNotFound(Denied):
    """There is no such approval."""

    status, code = 404, "approval_not_found"


class NotFound(GatewayError):
    """There is nothing at this path."""

    status, code = 404, "not_found"


class RunNotFound(GatewayError):
    """This thread has no such run."""

    status, code = 404, "run_not_found"


class AssistantNotFound(GatewayError):
    """There is no such assistant."""

    status, code = 404, "assistant_not_found"


class CronNotFound(GatewayError):
    """There is no such cron."""

    status, code = 404, "cron_not_found"


class CheckpointNotFound(GatewayError):
    """This thread has no such checkpoint."""

    status, code = 404, "checkpoint_not_found"


class MethodNotAllowed(GatewayError):
    """This path does not take that method."""

    status, code = 405, "method_not_allowed"


class InvalidUpdate(GatewayError):
    """The state edit does not fit the thread's graph."""

    status, code = 400, "invalid_update"


class ThreadExists(GatewayError):
    """A thread with this id already exists."""

    status, code = 409, "thread_exists"


class AssistantExists(GatewayError):
    """An assistant with this id already exists."""

    status, code = 409, "assistant_exists"


class ThreadBusy(GatewayError):
    """The thread has a run that is waiting or running."""

    status, code = 409, "thread_busy"


class ThreadOnHold(GatewayError):
    """The thread is on legal hold, so nothing of it can be deleted."""

    status, code = 409, "thread_on_hold"


class GraphUnavailable(GatewayError):
    """This thread belongs to a graph that the server does not have, or whose factory has failed."""

    status, code = 409, "graph_unavailable"


class ApprovalClosed(GatewayError):
    """This approval has been decided or replaced, or has expired."""

    status, code = 409, "approval_closed"


class NothingToResume(GatewayError):
    """The thread is not waiting for this answer."""

    status, code = 409, "nothing_to_resume"


class DecisionUnclear(GatewayError):
    """Name the interrupt that you are answering: send command.resume as {interrupt_id: value}."""

    status, code = 409, "decision_unclear"


class IdempotencyConflict(GatewayError):
    """This Idempotency-Key was already used for a different request."""

    status, code = 409, "idempotency_conflict"


class BodyTooLarge(GatewayError):
    """The request body is over the limit."""

    status, code = 413, "body_too_large"


class InvalidRequest(GatewayError):
    """The request is not valid."""

    status, code = 422, "invalid_request"


class QueueFull(GatewayError):
    """Too many runs are already waiting."""

    status, code = 429, "queue_full"


class QuotaExceeded(GatewayError):
    """A quota is used up."""

    status, code = 429, "quota_exceeded"


class TooManyOpen(GatewayError):
    """The user has too many streams, or other requests, open at once."""

    status, code = 429, "too_many_open"


class Unavailable(GatewayError):
    """The database cannot be reached. Try again shortly."""

    status, code = 503, "unavailable"

    def __init__(self, detail: str | None = None) -> None:
        super().__init__(detail, retry_after=2)


class ForLaterDeploy(Unavailable):
    """A deploy is under way, and only its new replicas can make this edit. Try again."""


class ArchiveUnavailable(GatewayError):
    """The archive cannot be reached. The server's log has the cause."""

    status, code = 503, "archive_unavailable"


class RunFailure(GatewayError):
    """Why a run ended badly, in words that are safe to show to its caller."""


class UnstorableValue(RunFailure):
    """A node returned a value that cannot be stored."""

    code = "unstorable_value"


class ClassNotAllowed(RunFailure):
    """The thread's state holds a class that no longer exists."""

    status, code = 409, "class_not_allowed"


class SchemaDrift(RunFailure):
    """The graph has changed, and would lose some of this thread's state."""

    status, code = 409, "schema_drift"


class NeedsCheckpoints(RunFailure):
    """This graph uses once() or child_thread(), which cannot work with durability "exit"."""

    code = "needs_checkpoints"


class ChildDepth(RunFailure):
    """Child threads are nested too deep."""

    code = "child_depth"


class StepLimit(RunFailure):
    """The run reached its step limit."""

    code = "step_limit"


class TimeLimit(RunFailure):
    """The run reached its time limit."""

    code = "time_limit"


class EventBacklog(RunFailure):
    """The run produced stream events faster than the database could store them."""

    code = "event_backlog"


class WorkerCrashed(RunFailure):
    """The run's worker stopped on each of three tries."""

    code = "worker_crashed"


class OutcomeUnknown(RunFailure):
    """The worker stopped during approved work, which may have taken effect. Going on needs a new approval."""

    code = "outcome_unknown"
