"""The inbox, and decisions."""

from typing import Annotated

from fastapi import Query, Response

from threadgate.api import shapes
from threadgate.api.following import locations
from threadgate.api.responses import page, reply
from threadgate.api.routing import Key, Services, caller_with, guarded_router
from threadgate.approvals.decisions import DecisionRequest
from threadgate.approvals.records import InboxFilter
from threadgate.auth.caller import Caller, Permission
from threadgate.errors import ApprovalNotFound

router = guarded_router("approvals")
Viewer = Annotated[Caller, caller_with(Permission.READ, Permission.APPROVE)]


@router.get("/approvals", response_model=list[shapes.Approval])
async def list_approvals(caller: Viewer, query: Annotated[InboxFilter, Query()], gateway: Services) -> Response:
    """What the caller asked for, may decide or has decided, newest first. Questions only with `kind=question`."""
    return page(await gateway.approvals.inbox(caller, query), query.limit, query.offset)


@router.get("/approvals/{approval_id}", response_model=shapes.Approval)
async def get_approval(caller: Viewer, approval_id: str, gateway: Services) -> Response:
    approval = await gateway.approvals.show(caller, approval_id)
    if approval is None:
        raise ApprovalNotFound
    return reply(approval)


@router.post("/approvals/{approval_id}/decision", response_model=shapes.Approval)
async def decide_approval(
    caller: Annotated[Caller, caller_with(Permission.APPROVE, Permission.RESUME)],
    approval_id: str,
    body: DecisionRequest,
    key: Key,
    gateway: Services,
) -> Response:
    """Starts the run that carries the decision out. Its id is the answer's `run_id`."""
    accepted = await gateway.starter.decide(caller, approval_id, body, key)
    return reply(await gateway.approvals.as_decided(approval_id), headers=locations(accepted.access, accepted.run_id))
