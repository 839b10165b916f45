"""The door: what LangGraph asks of a run before it starts any task, and what it tells the run in return."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from langgraph._internal._constants import CONF, CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphBubbleUp
from langgraph.types import Interrupt

# Keys of a checkpoint's metadata. A client cannot set a key that starts with two underscores.
AT_BREAKPOINT = "__breakpoint__"  # the step before it ran a node of `interrupt_after`
REJECTED = "__rejected__"  # the nodes that were rejected earlier in this turn


class DoorClosed(GraphBubbleUp):
    """The run may start no more tasks. No retry policy or error handler sees this."""


class NotApproved(GraphBubbleUp):
    """Going on would enter approved work, and the run has no authority for it."""


@dataclass(frozen=True, slots=True)
class Stop:
    """An interrupt or a breakpoint, and where the graph met it."""

    interrupt: Interrupt
    # The names of the subgraph nodes around it, and of its own node.
    path: tuple[str, ...]
    # The namespaces of the tasks that wait for it.
    tasks: tuple[str, ...]
    is_breakpoint: bool = False


class Door(ABC):
    """One attempt at a run. Graphs that run in a sync node call all but `enter` from that node's thread."""

    def __init__(
        self,
        saver: object,
        *,
        steering: bool = False,
        approved_retry: bool = False,
        shown: Mapping[str, str | None] | None = None,
    ) -> None:
        # Only graphs on this saver are gated. One that a node runs on a saver of its own just waits at `enter`.
        self.saver = saver
        # Whose cached results the run may use. Nothing is read from a cache, or put in one, until that is known.
        self.cache_scope: str | None = None
        # Whoever steers may send the graph to a node that lies behind a rejected one.
        self.steering = steering
        # Someone has decided that work which failed may be tried again.
        self.approved_retry = approved_retry
        # By interrupt id, the fingerprint of the only value that its answer counts for. None if it counts for any.
        self.shown = shown or {}
        # For interrupts whose value has changed: their ids by LangGraph's, and the ids whose answers each has voided.
        self.new_ids: dict[str, str] = {}
        self.withheld: dict[str, list[str]] = {}
        # How the tasks of the current step have failed, by id: in this attempt, and before the pause.
        self.failures: dict[str, BaseException] = {}
        self.earlier_failures: dict[str, dict[str, Any]] = {}
        # What the graph has done so far, by interrupt id.
        self.stops: dict[str, Stop] = {}
        self.root_tasks: dict[str, str] = {}
        self.raised_by_middleware: set[str] = set()
        # The ids of the tasks that called a subgraph in which something was rejected, or which is at a breakpoint.
        self.dropped_callers: set[str] = set()
        self.stopped_callers: set[str] = set()
        # For subgraphs with `checkpointer=True`: by checkpoint id, the first task whose call started from it.
        self.first_callers: dict[str, str] = {}
        # The namespaces of the tasks that are running, by id, and for each async subgraph the task that called it.
        self.running: dict[str, str] = {}
        self.open_subgraphs: dict[int, str] = {}
        # Whether any graph or subgraph has stopped early for a hand-over, and the root graph's rejected nodes.
        self.drained = False
        self.rejected_nodes: frozenset[str] = frozenset()
        _DOORS_BY_SAVER[id(saver)] = self

    @abstractmethod
    async def enter(self, configurable: dict[str, Any]) -> None:
        """Return when the task with this config may start, or raise DoorClosed."""

    @abstractmethod
    def enter_blocking(self, configurable: dict[str, Any]) -> None:
        """`enter`, for a graph that is run with `invoke`."""

    @abstractmethod
    async def find_cache_scope(self) -> None:
        """Set `cache_scope`."""

    @abstractmethod
    def find_cache_scope_blocking(self) -> None:
        """`find_cache_scope`, for a graph that is run with `invoke`. It does nothing where it cannot wait."""

    @abstractmethod
    def task_ended(self, name: str, started: float, error: BaseException | None) -> None:
        """`started` is from `time.perf_counter`."""

    @abstractmethod
    def may_go_on(self, metadata: Mapping[str, Any], writes: Sequence[Any], messages: Any, *, forking: bool) -> bool:
        """Whether the tasks that wait at this stored checkpoint may run."""

    @abstractmethod
    def may_take_over(self, metadata: Mapping[str, Any]) -> bool:
        """Whether a subgraph's call may go on with the work that another call has left at this checkpoint."""

    @abstractmethod
    def distrusts(self, metadata: Mapping[str, Any]) -> bool:
        """Whether another graph wrote this checkpoint, and must have no say in this one's gates."""

    @abstractmethod
    def require_input_keys(self, keys: set[str]) -> None:
        """Raise unless input could have set these keys, which a subgraph has found in a distrusted checkpoint."""

    @abstractmethod
    def step_finished(self, messages: Any) -> None:
        """The root graph is about to store a step's checkpoint."""

    @abstractmethod
    def passes(self, breakpoint_id: str) -> bool:
        """Whether this breakpoint has been decided."""

    @abstractmethod
    def rejects(self, task: str) -> bool:
        """Whether the task with this namespace was rejected."""

    @abstractmethod
    def is_gated(self) -> bool:
        """Whether the run has come through a gate. Then no result is cached, and no failed task is tried again."""


current_door: ContextVar[Door | None] = ContextVar("threadgate_door", default=None)
_DOORS_BY_SAVER: WeakValueDictionary[int, Door] = WeakValueDictionary()


def door_for(config: Mapping[str, Any]) -> Door | None:
    """The door of the run that a config belongs to. A thread that a node starts has the config, but not the context."""
    return _DOORS_BY_SAVER.get(id(config.get(CONF, {}).get(CONFIG_KEY_CHECKPOINTER))) or current_door.get()
