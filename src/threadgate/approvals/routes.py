"""The routes for the approval inbox, and for decisions."""

from typing import Annotated

from fastapi import Query, Response

from threadgate.approvals.decisions import DecisionRequest
from threadgate.approvals.inbox import Inbox, InboxFilter, approval_json
from threadgate.approvals.models import Approval
from threadgate.auth.caller import Caller, Permission
from threadgate.errors import ApprovalNotFound
from threadgate.http.guards import caller_with
from threadgate.http.limits import RequestLimits
from threadgate.http.listings import listing_response
from threadgate.http.parts import Provided
from threadgate.http.requests import OptionalIdempotencyKey, uuid_named
from threadgate.http.responses import reply
from threadgate.http.routing import guarded_router
from threadgate.runs.responses import locations
from threadgate.runs.submission import RunSubmitter
from threadgate.threads.guards import AccessWatcher

router = guarded_router("approvals")
CallerWithReadOrApprove = Annotated[Caller, caller_with(Permission.READ, Permission.APPROVE)]
ApprovalId = Annotated[str, uuid_named("approval_id")]


@router.get("/approvals", response_model=list[Approval])
async def list_approvals(
    caller: CallerWithReadOrApprove,
    query: Annotated[InboxFilter, Query()],
    limits: Provided[RequestLimits],
    inbox: Provided[Inbox],
    watcher: Provided[AccessWatcher],
) -> Response:
    """What the caller asked for, may decide or has decided, newest first. Questions only with `kind=question`."""
    limits.fit_page(query)
    found = await inbox.search(caller, query)
    return listing_response(found, approval_json, watcher.watch_caller(caller), page=(query.limit, query.offset))


@router.get("/approvals/{approval_id}", response_model=Approval)
async def get_approval(caller: CallerWithReadOrApprove, approval_id: ApprovalId, inbox: Provided[Inbox]) -> Response:
    approval = await inbox.show(caller, approval_id)
    if approval is None:
        raise ApprovalNotFound
    return reply(approval)


@router.post("/approvals/{approval_id}/decision", response_model=Approval)
async def decide_approval(
    caller: Annotated[Caller, caller_with(Permission.APPROVE, Permission.RESUME)],
    approval_id: ApprovalId,
    body: DecisionRequest,
    key: OptionalIdempotencyKey,
    submitter: Provided[RunSubmitter],
    inbox: Provided[Inbox],
) -> Response:
    """Starts the run that carries the decision out. Its id is the answer's `run_id`.

    If the approval takes more people, it stays `pending` and lists the caller in `approved_by`.
    """
    accepted = await submitter.decide(caller, approval_id, body, key)
    return reply(await inbox.as_decided(approval_id), headers=locations(accepted.access, accepted.run_id))
