"""The run behind a request that a graph makes in process, with the SDK's `get_client()`."""

from contextvars import ContextVar
from dataclasses import dataclass

from threadgate.auth.caller import Caller
from threadgate.errors import ThreadBusy


@dataclass(frozen=True, slots=True)
class CallingRun:
    # Whom the run works for. It stands in for a token.
    caller: Caller
    run_id: str
    # If the request waits for a run: the threads that are held up meanwhile, the calling run's last. Else empty.
    held_threads: tuple[str, ...]

    def require_unheld(self, thread_id: str) -> None:
        if thread_id in self.held_threads:
            raise ThreadBusy("This run would wait for ever, because it holds that thread up. Use runs.create.")


# Set only in the task that serves such a request. Nothing that a client sends can set it.
calling_run: ContextVar[CallingRun | None] = ContextVar("threadgate_calling_run", default=None)
