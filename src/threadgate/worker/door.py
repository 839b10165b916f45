"""A run's side of the door. Every task starts through `enter`, and no approved work goes on without authority."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from threadgate.approvals.authority import Authority, combined, needed_at
from threadgate.approvals.rules import Plan
from threadgate.checkpoints.saver import FencedSaver
from threadgate.db.changes import Begin
from threadgate.db.pool import Database, until_available
from threadgate.langgraph_adapter.door import Door, DoorClosed
from threadgate.logs import current_ids
from threadgate.observability.audit import last_erasure
from threadgate.state_migration.foreign_state import written_by_another_graph
from threadgate.worker.observer import report_node
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog


@dataclass(frozen=True, slots=True)
class Review:
    """The extra limits that the door puts on a graph whose approvals other people decide."""

    # As `Door.shown`.
    shown: Mapping[str, str | None]
    # The only keys that it may take from another graph. None if it may take any.
    input_keys: set[str] | None


class RunDoor(Door):
    """Answers LangGraph's questions from the run's plan, and keeps the run's authority as it changes."""

    def __init__(
        self, spec: RunSpec, plan: Plan, saver: FencedSaver, watchdog: Watchdog, db: Database, review: Review
    ) -> None:
        super().__init__(saver, steering=plan.steering, approved_retry=plan.approved_retry, shown=review.shown)
        self._graph_id, self._input_keys = spec.graph_id, review.input_keys
        self._actor, self._db = spec.request.actor, db
        self.authority = plan.authority
        self.approved_by = plan.authority.approved_by if plan.authority else None
        self._saver, self._watchdog, self._ids = saver, watchdog, current_ids()
        self._loop = asyncio.get_running_loop()
        self._passes_all, self._passes, self._rejects = plan.passes_all, plan.passes, plan.rejects
        self._may_lag = spec.kwargs.durability == "async"
        self._is_gated = bool(plan.authority or spec.decisions)

    def hand_authority_to_saver(self) -> None:
        """From here on, what the saver stores bears the run's present authority, or none."""
        self._saver.carry(self.authority.labels() if self.authority else {})

    async def enter(self, configurable: dict[str, Any]) -> None:
        if not self._is_open():
            if asyncio.get_running_loop() is self._loop:
                await self._wait_until_open()
            else:
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._wait_until_open(), self._loop))
        self._name_decider(configurable)

    def enter_blocking(self, configurable: dict[str, Any]) -> None:
        # On the run's own loop nothing can be waited for. There, an async node is running a graph with no saver.
        if not self._is_open() and asyncio._get_running_loop() is not self._loop:
            asyncio.run_coroutine_threadsafe(self._wait_until_open(), self._loop).result()
        self._name_decider(configurable)

    async def find_cache_scope(self) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._read_cache_scope(), self._loop))

    def find_cache_scope_blocking(self) -> None:
        if asyncio._get_running_loop() is not self._loop:
            asyncio.run_coroutine_threadsafe(self._read_cache_scope(), self._loop).result()

    def task_ended(self, name: str, started: float, error: BaseException | None) -> None:
        report_node(name, started, error, self._ids)

    def may_go_on(self, metadata: Mapping[str, Any], writes: Sequence[Any], messages: Any, *, forking: bool) -> bool:
        return self.authority is not None or needed_at(metadata, writes, messages, forking=forking) is None

    def may_take_over(self, metadata: Mapping[str, Any]) -> bool:
        # The run's own authority is not enough: it was given for other work, and a copy may have done this already.
        return self.approved_retry or self.steering or needed_at(metadata, (), None, forking=True) is None

    def distrusts(self, metadata: Mapping[str, Any]) -> bool:
        return self._input_keys is not None and metadata.get("graph_id", self._graph_id) != self._graph_id

    def require_input_keys(self, keys: set[str]) -> None:
        if foreign := keys.difference(self._input_keys or ()):
            raise written_by_another_graph(self._graph_id, foreign)

    def step_finished(self, messages: Any) -> None:
        if self.authority and self.authority.has_ended(messages):
            self.authority = None
            self.hand_authority_to_saver()

    def passes(self, breakpoint_id: str) -> bool:
        return self._passes_all or breakpoint_id in self._passes

    def rejects(self, task: str) -> bool:
        return task in self._rejects

    def is_gated(self) -> bool:
        return self._is_gated

    def take_on(self, authority: Authority) -> None:
        """Add a child thread's authority to the run's, and store it with the next commit."""
        self.authority = both = combined([self.authority, authority]) or authority
        self.approved_by, self._is_gated = both.approved_by, True
        self.hand_authority_to_saver()
        self._saver.mark_checkpoint()
        self._saver.writer.changes.begin = Begin(authority=both.labels())

    async def _read_cache_scope(self) -> None:
        """Set the scope of the node cache's keys: the tenant, the user, and the tenant's last erasure.

        An erasure cannot reach each replica's cache, so it changes the keys: all the tenant's, who share memory.
        """
        tenant_id = self._actor.tenant_id
        erased_at = await until_available(lambda: last_erasure(self._db, tenant_id))
        self.cache_scope = self.cache_scope or ascii((tenant_id, self._actor.identity, erased_at))

    def _is_open(self) -> bool:
        return self._saver.is_durable and self._watchdog.is_sure()

    async def _wait_until_open(self) -> None:
        try:
            if self._may_lag and not self.authority:
                self._saver.writer.flush()
            else:
                await self._saver.make_durable()
        except Exception as error:
            raise DoorClosed from error  # the execution knows the reason
        await self._watchdog.confirm()

    def _name_decider(self, configurable: dict[str, Any]) -> None:
        if self.approved_by:
            configurable["approved_by"] = self.approved_by
