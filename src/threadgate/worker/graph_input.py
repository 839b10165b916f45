"""What LangGraph is given to start with: new input, a command, or nothing."""

from typing import Any

from langgraph.types import Command, Send

from threadgate.approvals.position import Position
from threadgate.approvals.rules import Plan
from threadgate.project.graphs import Graph
from threadgate.threads.tool_calls import closing_results, messages_of, with_results_first
from threadgate.worker.spec import RunSpec

_CANCELLED = "This tool call was cancelled before it gave a result."


async def input_after(graph: Graph, start: Position | None, new_input: Any) -> Any:
    """New input, behind a result for each tool call that an unfinished turn has left open."""
    if start is None or not (finished := start.finished_messages()):
        return new_input
    # New input starts from the checkpoint itself, without the results of tasks that finished after it.
    stored = await graph.aget_state(start.snapshot.config)
    return with_results_first(new_input, closing_results(messages_of(stored.values), finished, _CANCELLED))


def command_for(spec: RunSpec, plan: Plan, *, answers_only: bool = False) -> Command[Any] | None:
    # Always by id: LangGraph would hand a bare value to whichever interrupt comes next.
    resume = plan.answers or None
    if answers_only or not (spec.update or spec.goto):
        return Command(resume=resume) if resume else None
    update = [tuple(pair) for pair in spec.update] if isinstance(spec.update, list) else spec.update
    goto = [target if isinstance(target, str) else Send(target["node"], target["input"]) for target in spec.goto]
    return Command(resume=resume, update=update, goto=goto)
