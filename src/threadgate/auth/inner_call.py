"""Who is behind a request that a graph or a project's route makes in process, with the SDK's `get_client()`."""

from contextvars import ContextVar
from dataclasses import dataclass

from threadgate.auth.caller import Caller
from threadgate.errors import ThreadBusy
from threadgate.langgraph_adapter.sdk_client import Sender


@dataclass(frozen=True, slots=True)
class InnerCall:
    # Whom the code works for, without the permissions to approve and to administer. It stands in for a token.
    caller: Caller
    # Whether that user has `thread:approve` themselves.
    user_may_approve: bool
    # How the request was sent. A project's route that serves it sends its own requests the same way.
    send: Sender
    # None if a route calls, and no graph.
    run_id: str | None = None
    # If the request waits for a run: the threads that are held up meanwhile, the calling run's last. Else empty.
    waiting_threads: tuple[str, ...] = ()
    # Whether a factory calls, on behalf of a request that waits for its graph.
    from_factory: bool = False

    def require_unheld(self, thread_id: str) -> None:
        if thread_id in self.waiting_threads:
            raise ThreadBusy("This run would wait for ever, because it holds that thread up. Use runs.create.")


# Set only in the task that serves such a request. Nothing that a client sends can set it.
inner_call: ContextVar[InnerCall | None] = ContextVar("threadgate_inner_call", default=None)
