"""What a state edit does to a thread's gates.

An edit changes what a gate would ask, so it replaces the thread's approvals. Whoever may steer can then answer a gate
that it replaced: the graph asks again with the edited values, and the answer goes to that.
"""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from threadgate.approvals.decisions import decide_with, named_interrupts
from threadgate.approvals.gates import Gate, retry_gate, unexplained_gate
from threadgate.approvals.position import Position
from threadgate.approvals.records import ApprovalRecord, Pause
from threadgate.approvals.rules import Plan, granted
from threadgate.approvals.settling import Settlement, new_pause
from threadgate.db.changes import GateSource
from threadgate.encoding import dumps
from threadgate.errors import DecisionUnclear, InvalidRequest, NothingToResume
from threadgate.project.invocation import GraphRequest
from threadgate.project.policy import Policy
from threadgate.threads.access import ThreadAccess


def settle_edit(
    position: Position, editor: GraphRequest, earlier: Pause | None, replaced: list[ApprovalRecord]
) -> Settlement:
    """Where an edit that steers leaves the thread. `replaced` are the approvals that were open before it."""
    if not position.has_work:
        return Settlement.at(position)
    request = earlier.request if earlier and earlier.request.graph_id == editor.graph_id else editor
    held = [one for one in replaced if not one.is_asked_by_node and one.node in position.next_nodes]
    if held:  # no node would ask these again. The edited work is the editor's to ask for
        in_doubt = any(one.is_retry for one in held)
        gate = retry_gate(position) if in_doubt else unexplained_gate(position)
        gates = [dataclasses.replace(gate, source=GateSource((), by_edit=True))]
        request = request if request.actor.identity == editor.actor.identity else editor
        return Settlement.at(position, gates, new_pause(request, position, gates, with_ticket=not in_doubt))
    edit = {one.interrupt_id: one.node for one in replaced} or (earlier and earlier.edit) or {}
    return Settlement.at(position, (), Pause(request, position.checkpoint_id, True, str(uuid.uuid4()), edit))


def answers_for(edit: Mapping[str, str], resume: Any) -> dict[str, Any]:
    """By node, what `resume` says to the gates that an edit replaced."""
    if not named_interrupts(resume):
        if len(edit) != 1:
            raise DecisionUnclear if edit else NothingToResume("The thread has no pending interrupt.")
        resume = dict.fromkeys(edit, resume)
    if unknown := resume.keys() - edit.keys():
        raise NothingToResume(f"The interrupt {min(unknown)[:64]} is unknown, or has been answered or replaced.")
    return {edit[interrupt_id]: answer for interrupt_id, answer in resume.items()}


def decide_after_edit(
    access: ThreadAccess,
    policy: Policy,
    plan: Plan,
    request: GraphRequest,
    start: Position,
    gates: Sequence[Gate],
    answers: Mapping[str, Any],
) -> Plan | None:
    """The plan that carries `answers` out. None if they fit none of the gates, which then simply stay open."""
    decided = []
    for node, answer in answers.items():
        asking = [gate for gate in gates if gate.node == node]
        if len(asking) == 1:  # of several tasks of one node, nothing says which was meant
            approval = _unrecorded(asking[0], access, request, start)
            try:
                decided.append((decide_with(access, policy, approval, request.actor, answer), approval))
            except InvalidRequest:
                return None
    if not decided:
        return None
    return dataclasses.replace(plan, authority=granted(access, decided, plan.authority), decided=decided).passing(())


def _unrecorded(gate: Gate, access: ThreadAccess, request: GraphRequest, start: Position) -> ApprovalRecord:
    return ApprovalRecord(
        approval_id=None,
        thread_id=access.thread_id,
        graph_id=request.graph_id,
        assistant_id=request.assistant_id,
        kind=gate.kind,
        node=gate.node,
        checkpoint_id=start.checkpoint_id,
        interrupt_id=gate.interrupt.id,
        value=orjson.loads(dumps(gate.interrupt.value)),
        response_schema=gate.interrupt.response_schema,
        source=gate.source,
        status="pending",
        open=True,
        requested_by="",  # the caller is steering, which has been checked, and not deciding a request of their own
        approved_by=[],
        run_id=None,
    )
