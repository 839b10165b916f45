"""What a tenant's administrator can do. None of it shows a conversation."""

from typing import Annotated, Any, Literal

from fastapi import Query, Response

from threadgate.api import shapes
from threadgate.api.responses import no_content, reply
from threadgate.api.routing import Services, caller_with, guarded_router
from threadgate.auth.caller import Caller, Permission
from threadgate.errors import InvalidRequest
from threadgate.fields import Limit, Name, Offset, RequestModel
from threadgate.observability import audit
from threadgate.observability.audit import AuditFilter
from threadgate.observability.usage import UsageFilter, read_usage
from threadgate.threads.search import list_tenant_threads

router = guarded_router("admin")
Admin = Annotated[Caller, caller_with(Permission.ADMIN)]
Blockable = Literal["users", "sessions"]


class ThreadList(RequestModel):
    user_id: Name | None = None
    limit: Limit = 100
    offset: Offset = 0


@router.get("/audit", response_model=list[shapes.AuditEntry])
async def search_audit(admin: Admin, query: Annotated[AuditFilter, Query()], gateway: Services) -> Response:
    return reply(await gateway.audit.search(admin, query))


@router.get("/usage", response_model=list[shapes.Usage])
async def get_usage(admin: Admin, query: Annotated[UsageFilter, Query()], gateway: Services) -> Response:
    return reply(await read_usage(gateway.db, admin, query))


@router.get("/admin/threads", response_model=list[dict[str, Any]])
async def list_threads(admin: Admin, query: Annotated[ThreadList, Query()], gateway: Services) -> Response:
    return reply(await list_tenant_threads(gateway.db, admin, query.user_id, query.limit, query.offset))


@router.get("/admin/blocks", response_model=list[dict[str, Any]])
async def list_blocks(admin: Admin, gateway: Services) -> Response:
    return reply(await gateway.blocks.of_tenant(admin))


@router.put("/admin/blocks/{kind}/{name:path}", status_code=204)
async def block(admin: Admin, kind: Blockable, name: Name, gateway: Services) -> Response:
    """When this answers, every replica refuses the user or session, and their streams send nothing more."""
    if name == (admin.user_id if kind == "users" else admin.session_id):
        raise InvalidRequest("Blocking yourself would leave you unable to undo it.")
    await gateway.blocks.change(admin, kind[:-1], name, True, audit.entries("blocked", kind=kind[:-1], name=name))
    return no_content()


@router.delete("/admin/blocks/{kind}/{name:path}", status_code=204)
async def unblock(admin: Admin, kind: Blockable, name: Name, gateway: Services) -> Response:
    await gateway.blocks.change(admin, kind[:-1], name, False, audit.entries("unblocked", kind=kind[:-1], name=name))
    return no_content()
