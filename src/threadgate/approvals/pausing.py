"""Which gates and which pause a run leaves its thread with, for each way in which it can stop with work to do."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from threadgate.approvals.gates import Gate, gate_of, gates_stored, retry_gate, unexplained_gate
from threadgate.approvals.position import Position
from threadgate.approvals.records import ApprovalRecord
from threadgate.approvals.rules import StartingPoint
from threadgate.approvals.settling import Settlement, new_pause
from threadgate.project.invocation import GraphRequest


def pause_at(
    position: Position | None,
    request: GraphRequest,
    gates: Sequence[Gate],
    *,
    has_authority: bool,
    not_approved: bool,
    in_child: bool,
) -> Settlement:
    """The graph has stopped by itself at these gates or, with `not_approved`, the door has stopped it."""
    if position is None:
        return Settlement("idle", None, None, None)
    if not position.has_work or position.graph_id not in (None, request.graph_id):
        return Settlement.at(position)
    gates = [*gates, retry_gate(position)] if not_approved else gates or [unexplained_gate(position)]
    pause = new_pause(request, position, gates, with_ticket=has_authority and not not_approved, in_child=in_child)
    return Settlement.at(position, gates, pause)


def pause_again(thread: StartingPoint) -> Settlement:
    """Settle a run that did nothing by repeating the thread's pause. An expired approval is asked anew."""
    assert thread.start is not None
    gates, pause = _open_gates(thread.records, thread.start), thread.pause
    if pause and not all(gate.is_question for gate in gates):  # a question may have become an approval
        pause = dataclasses.replace(pause, pins_config=True)
    return Settlement.at(thread.start, gates, pause, keeps_ticket=True)


def ask_retry(thread: StartingPoint, sender: GraphRequest) -> Settlement:
    """Settle a run that did nothing with a retry gate: the thread is inside approved work, and has no ticket."""
    start = thread.start
    assert start is not None
    still_open = _open_gates(thread.records, start)
    request, gates = thread.pause.request if thread.pause and still_open else sender, _with_retry(still_open, start)
    return Settlement.at(start, gates, new_pause(request, start, gates, with_ticket=False))


def pause_after_halt(
    position: Position,
    request: GraphRequest,
    records: Sequence[ApprovalRecord],
    raised: Sequence[Gate],
    questions: Collection[str],
    error: dict[str, Any] | None,
    *,
    held_authority: bool,
    in_child: bool,
) -> Settlement:
    """The run has failed or been stopped. It gets no ticket: approved work goes on only after a new approval."""
    records = [one for one in records if one.checkpoint_id == position.checkpoint_id]
    gates, authority = [*_open_gates(records, position), *raised], position.authority()
    if in_child and authority and authority.inherited_from:
        return Settlement.at(position, error=error)  # it fails to its parent, whose reviewers approved this work
    if authority is None:  # nothing approved is stored, so whatever was decided here is simply asked again
        gates += gates_stored(position, questions, records)
    if authority or (held_authority and all(gate.is_question for gate in gates)):
        gates = _with_retry(gates, position)
    if not gates or position.graph_id not in (None, request.graph_id):
        return Settlement.at(position, error=error)
    pause = new_pause(request, position, gates, with_ticket=False, in_child=in_child)
    return Settlement.at(position, gates, pause, error=error)


def _open_gates(records: Sequence[ApprovalRecord], position: Position) -> list[Gate]:
    return [gate_of(one, position) for one in records if one.open and one.checkpoint_id == position.checkpoint_id]


def _with_retry(gates: list[Gate], position: Position) -> list[Gate]:
    return gates if any(gate.is_retry for gate in gates) else [*gates, retry_gate(position)]
