"""One attempt's work on the graph: check the run under its fence, use up its decisions, and run the nodes."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.constants import END
from langgraph.runtime import RunControl
from langgraph.types import Command, Send

from threadgate.approvals.gates import Position, locate
from threadgate.approvals.records import Approval, Approved
from threadgate.checkpoints.saver import NULL_TASK_ID, FencedSaver
from threadgate.db.writer import ThreadWriter
from threadgate.errors import EventBacklog, OutcomeUnknown, ThreadNotFound
from threadgate.graph.host import set_host
from threadgate.logs import current_ids
from threadgate.observability import audit
from threadgate.project.graphs import Graph
from threadgate.project.invocation import checkpoint_labels, client_keys
from threadgate.streams.feed import Feed
from threadgate.threads.state import config_at
from threadgate.threads.tool_calls import closing_results, messages_of, with_results_first
from threadgate.worker.handle import RunHandle
from threadgate.worker.observer import Observer
from threadgate.worker.planning import Plan, is_plain_input, passes_quick_check
from threadgate.worker.services import RunServices
from threadgate.worker.spec import Attempt, RunSpec
from threadgate.worker.streaming import Publisher

_COMFORTABLE_BACKLOG_BYTES = 4 * 1024 * 1024
_PATIENCE_SECONDS = 1
_CANCELLED = "This tool call was cancelled before it gave a result."
_DROPPED = "This tool call was not approved, and was not made."


class Work:
    def __init__(
        self, services: RunServices, order: RunSpec, attempt: Attempt, lease: ThreadWriter, feed: Feed,
        confirm_lease: Callable[[], Awaitable[None]],
    ) -> None:  # fmt: skip
        self._services, self.order, self.attempt, self.lease, self._feed = services, order, attempt, lease, feed
        self._confirm_lease = confirm_lease
        self._use = order.invocation()
        labels = checkpoint_labels(order.metadata) | {
            **services.drift.labels(order.graph_id),
            "run_id": order.run_id,
            "assistant_id": order.assistant_id,
            "user_id": order.private.actor.identity,
        }
        self.saver = FencedSaver(services.checkpoints, lease, labels)
        if attempt.thread_stamp != services.drift.stamps[order.graph_id]:
            self.saver.on_first_checkpoint = services.drift.writer(order.graph_id)
        self.publisher = Publisher(feed, self.saver, order.kwargs)
        self.observer = Observer(self._before_node, current_ids())
        self.control = RunControl()
        self.handle = RunHandle(order, lease, self.control, confirm_lease)
        self.graph: Graph | None = None
        self.step_limit = services.settings.max_steps
        self.approved: Approved = None
        self._carry(attempt.approved)
        # False while the run can still be refused with the thread as it was.
        self.begun = attempt.begun
        # The records of a pause that the run reports again, having run nothing.
        self.asking_again: list[Approval] | None = None
        self._eased_at = self._patient_until = float("-inf")

    @property
    def awaited_children(self) -> list[str]:
        awaited = self.handle.awaited
        return [awaited[one] for one in self.saver.raised_interrupts & awaited.keys()] if awaited else []

    async def run(self) -> None:
        services, order = self._services, self.order
        if self.attempt.queued and not self.begun:
            await services.turnstile.enter(order.private.caller.tenant_id)
            await services.blocks.check(order.private.caller)
        async with services.graphs.open(order.graph_id, self._use, "threads.create_run", self.saver) as graph:
            self.graph = graph
            set_host(services.host_for(self.handle))
            if services.planner.may_have_drifted(order, self.attempt.thread_stamp):
                await services.planner.check_drift(order, graph, self.lease)
            if self.attempt.attempt > 1 and await self._take_over(graph):
                return
            plan = await self._plan(graph)
            if plan.action == "ask_again":
                self.asking_again, self.publisher.paused = plan.records, True
                return
            first_input = await self._first_input(graph, plan)  # it reads the thread, which may still refuse the run
            await self._begin(plan)
            if plan.action == "drop":
                await self._drop(graph)
            else:
                await self._stream(graph, first_input, self._place(plan))

    async def _plan(self, graph: Graph) -> Plan:
        services, order = self._services, self.order
        checked = not self.attempt.queued and services.graphs.fixed(order.graph_id) is not None
        plain = is_plain_input(order) and (checked or passes_quick_check(graph, order))
        if plain and not self.attempt.queued:
            return Plan()
        interrupt_ids = [decision.interrupt_id for decision in order.private.decisions]
        access = await services.access.find(order.private.caller, order.thread_id, interrupt_ids=interrupt_ids)
        if access is None:
            raise ThreadNotFound("The thread is no longer shared with this run's caller.")
        services.planner.require_graph_use(access, order)
        return await services.planner.examine(access, order, graph)

    async def _begin(self, plan: Plan) -> None:
        self.begun = True
        self._carry(plan.approved)
        decisions = self.order.private.decisions
        if decisions or plan.approved or plan.action == "drop" or self.attempt.thread_status != "idle":
            if plan.steering:
                self.lease.changes.fields["audit"] = [audit.entry("steered", graph_id=self.order.graph_id)]
            supersede = plan.steering or plan.action == "drop" or not decisions
            await self.lease.commit(begin={"approved": plan.approved, "supersede": supersede})

    async def _take_over(self, graph: Graph) -> bool:
        """Go on from where an earlier attempt stopped. False if that left nothing behind."""
        order, kwargs = self.order, self.order.kwargs
        if self.attempt.broken and order.private.parents and await self._is_part_of_approved_work():
            raise OutcomeUnknown
        position = await locate(graph, order.thread_id)
        moved = position is not None and position.metadata.get("run_id") == order.run_id
        if position is None or not (moved or (self.begun and kwargs.input is None)):
            return False
        self.begun = self.publisher.continuing = True
        if order.abandons or any(decision.drops for decision in order.private.decisions):
            await self._drop(graph)
            return True
        in_doubt = self.attempt.broken and self.approved and (not moved or position.unfinished(self.approved))
        if in_doubt and not self._services.policy.graph(order.graph_id).repeat_approved_work:
            raise OutcomeUnknown
        if await position.nodes_at_breakpoints(kwargs.interrupt_before, kwargs.interrupt_after, order.run_id):
            self.publisher.paused = True  # the attempt stopped between the checkpoint and its pause
        elif moved:
            await self._stream(graph, None, None)
        else:
            await self._stream(graph, self._command(stored=position.has_command), kwargs.checkpoint)
        return True

    async def _is_part_of_approved_work(self) -> bool:
        query = "SELECT approved_ancestors(%(thread_id)s) AS graph_id"
        rows = await self._services.checkpoints.db.fetch(query, {"thread_id": self.order.thread_id})
        return any(not self._services.policy.graph(row["graph_id"]).repeat_approved_work for row in rows)

    async def _first_input(self, graph: Graph, plan: Plan) -> Any:
        new_input = self.order.kwargs.input
        if new_input is None:
            return self._command()
        if self.attempt.thread_status == "idle" and not plan.addressed:
            return new_input
        start = plan.start or await locate(graph, self.order.thread_id)
        return with_results_first(new_input, await _closing_results(start, _CANCELLED)) if start else new_input

    def _command(self, stored: bool = False) -> Command[Any] | None:
        order = self.order
        # Always by id: LangGraph would hand a bare value to whichever interrupt comes next.
        resume = {decision.interrupt_id: decision.answer for decision in order.private.decisions} or None
        if stored or not (order.update or order.goto):
            return resume and Command(resume=resume)
        update = [tuple(pair) for pair in order.update] if isinstance(order.update, list) else order.update
        goto = [target if isinstance(target, str) else Send(target["node"], target["input"]) for target in order.goto]
        return Command(resume=resume, update=update, goto=goto)

    def _place(self, plan: Plan) -> dict[str, Any] | None:
        if not (plan.addressed and plan.start):
            return None
        return self.order.kwargs.checkpoint or {"checkpoint_id": plan.start.checkpoint_id}

    async def _stream(self, graph: Graph, run_input: Any, place: dict[str, Any] | None) -> None:
        kwargs, options = self.order.kwargs, self.order.private.config
        own_limit = (graph.config or {}).get("recursion_limit", self.step_limit)
        self.step_limit = min(self.step_limit, own_limit, options.get("recursion_limit", own_limit))
        config = options | {
            # The name and id of the root of a trace, and of `events`.
            "run_name": options.get("run_name", self.order.graph_id),
            "run_id": uuid.UUID(self.order.run_id),
            "configurable": self._use.configurable() | (place or {}),
            "metadata": client_keys(options.get("metadata", {}) | self.order.metadata),
            "recursion_limit": self.step_limit,
            "callbacks": [self.observer],
        }
        self.handle.keeps_checkpoints = kwargs.durability != "exit" or bool(self.approved)
        parts = self.publisher.parts(
            graph,
            run_input,
            cast(RunnableConfig, config),
            context=self._use.context(graph.context_schema),
            interrupt_before=kwargs.interrupt_before,
            interrupt_after=kwargs.interrupt_after,
            # The saver only queues rows, so LangGraph may as well wait for it. `_before_node` does the real waiting.
            durability="sync" if self.handle.keeps_checkpoints else "exit",
            control=self.control,
        )
        async with aclosing(parts):
            async for _ in parts:
                if self._feed.backlog_bytes > _COMFORTABLE_BACKLOG_BYTES:
                    await self._ease_backlog()

    async def _drop(self, graph: Graph) -> None:
        """Clear the paused work without running it. Clearing may apply a finished sibling, which starts more."""
        while (position := await locate(graph, self.order.thread_id)) and position.has_work:
            config = config_at(self.order.thread_id)
            finished = messages_of(position.snapshot.values)
            if results := closing_results(finished, finished, _DROPPED):
                await self.saver.aput_writes(position.snapshot.config, [("messages", results)], NULL_TASK_ID)
            await graph.aupdate_state(config, None, as_node=END)

    async def _before_node(self) -> None:
        try:
            if self.order.kwargs.durability == "async" and not self.approved:
                self.lease.flush()
            else:
                await self.saver.make_durable()
            await self._confirm_lease()
        except Exception as error:
            raise asyncio.CancelledError from error  # past any retry policy; the execution knows the reason

    async def _ease_backlog(self) -> None:
        """Waiting rides out a burst. It cannot slow a node down, whose events then pile up unseen in LangGraph."""
        now = asyncio.get_running_loop().time
        if now() - self._eased_at > _PATIENCE_SECONDS:
            self._patient_until = now() + _PATIENCE_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._patient_until):
                await self.lease.commit()
        self._eased_at = now()
        if self._feed.backlog_bytes > self._services.settings.max_event_backlog_bytes:
            raise EventBacklog

    def _carry(self, approved: Approved) -> None:
        self.approved = approved
        if approved:
            self.saver.labels["approved"] = approved


async def _closing_results(start: Position, reason: str) -> list[Any]:
    finished = messages_of(start.snapshot.values)
    if not finished:
        return []
    # New input starts from the checkpoint itself, without the results of tasks that finished after it.
    stored = await start.graph.aget_state(start.snapshot.config)
    return closing_results(messages_of(stored.values), finished, reason)
