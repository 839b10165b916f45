"""What a running graph can ask of the gateway. `threadgate.graph` uses nothing else of the server."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Effect:
    tries: int = 0
    in_doubt: bool = False
    done: bool = False
    result: Any = None
    inherited: bool = False


@dataclass(frozen=True, slots=True)
class Call:
    """One call of `child_thread`. Its id is the same on a replay, and `retry` counts its node's tries."""

    id: str
    retry: int
    graph_id: str
    key: str
    input: Any


class ChildFailed(Exception):
    """A child thread ended without a result.

    `code` is its run's error code, "rejected", "cancelled", "deleted" or "input_changed".
    """

    def __init__(self, thread_id: str, code: str) -> None:
        super().__init__(f"The child thread {thread_id} gave no result: {code}.")
        self.thread_id, self.code = thread_id, code


class Host(Protocol):
    def identity(self) -> dict[str, Any]: ...

    def answer_to_doubt(self, effect_id: str, interrupt_id: str) -> Any:
        """The decision that this run carries about an effect in doubt. None if a person has to be asked."""

    def count_call(self, name: str, attempt: object) -> int:
        """How often this attempt at a task has made this call before."""

    async def read_effect(self, effect_id: str) -> Effect: ...

    async def write_effect(self, effect_id: str, effect: Effect) -> None: ...

    async def run_child(self, call: Call) -> Any: ...


_host: ContextVar[Host] = ContextVar("threadgate_host")
set_host = _host.set


def current_host() -> Host:
    try:
        return _host.get()
    except LookupError:
        raise RuntimeError(
            "This works only in a run of a Threadgate server. In tests, use threadgate.testing."
        ) from None
