"""The end of a thread's life: closing, legal hold, export and erasure."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Query, Response
from pydantic import BaseModel

from threadgate.api.admin import Admin
from threadgate.api.responses import LongResponse, no_content, reply
from threadgate.api.routing import Services, caller_with, guarded_router, requires
from threadgate.api.threads import Deleter, Reader, Reading
from threadgate.auth.caller import Caller, Permission
from threadgate.errors import NotAllowed
from threadgate.fields import Limit, Name, Offset, RequestModel
from threadgate.privacy.export import Line, as_json_lines
from threadgate.threads.access import ThreadAccess
from threadgate.threads.models import Strategy, ThreadDeletion, ThreadPrune
from threadgate.threads.search import own_thread_ids

router = guarded_router("threads")
admin_router = guarded_router("admin")
Closing = Annotated[ThreadAccess, requires(Permission.DELETE)]
Holding = Annotated[ThreadAccess, requires(Permission.ADMIN)]
_JSON_LINES = "application/x-ndjson"


class Expiry(BaseModel):
    strategy: Strategy
    ttl_minutes: float
    expires_at: datetime


class Retention(BaseModel):
    ttl: Expiry | None
    closed_at: datetime | None
    marked_at: datetime | None
    kept_for: Literal["hold", "run", "approval", "cron"] | None


class Pruned(BaseModel):
    pruned_count: int


class Deleted(BaseModel):
    deleted_count: int


class Hold(BaseModel):
    thread_id: str
    user_id: str
    held_at: datetime


class Page(RequestModel):
    limit: Limit = 100
    offset: Offset = 0


@router.get("/threads/{thread_id}/retention", response_model=Retention)
async def get_retention(access: Reading, gateway: Services) -> Response:
    return reply(await gateway.keeping.show(access))


@router.put("/threads/{thread_id}/closed", status_code=204)
async def close_thread(access: Closing, gateway: Services) -> Response:
    """Retention takes closed threads first. Any activity opens the thread again."""
    await gateway.keeping.close(access)
    return no_content()


@router.delete("/threads/{thread_id}/closed", status_code=204)
async def reopen_thread(access: Closing, gateway: Services) -> Response:
    await gateway.keeping.reopen(access)
    return no_content()


@router.post("/threads/prune", response_model=Pruned)
async def prune_threads(caller: Deleter, body: ThreadPrune, gateway: Services) -> Response:
    prune = gateway.eraser.erase_listed if body.strategy == "delete" else gateway.eraser.prune_history
    return reply({"pruned_count": await prune(caller, body.thread_ids)})


@router.post("/threads/delete", response_model=Deleted)
async def delete_threads(
    caller: Annotated[Caller, caller_with(Permission.DELETE)], body: ThreadDeletion, gateway: Services
) -> Response:
    """Those of the caller's own threads that match."""
    if body.metadata or body.values:
        caller.require(Permission.READ)  # the count would tell what they hold
    thread_ids = await own_thread_ids(gateway.db, caller, body)
    return reply({"deleted_count": await gateway.eraser.erase_own(caller, thread_ids)})


@router.get("/threads/{thread_id}/export", responses={200: {"content": {_JSON_LINES: {}}}})
async def export_thread(access: Reading, gateway: Services) -> Response:
    return _download(gateway.exporter.thread(access))


@router.get("/export", responses={200: {"content": {_JSON_LINES: {}}}})
async def export_user(caller: Reader, gateway: Services) -> Response:
    """The caller's threads, archived ones too, with their memory, assistants and crons."""
    return _download(gateway.exporter.user(caller))


@admin_router.get("/admin/holds", response_model=list[Hold])
async def list_holds(admin: Admin, query: Annotated[Page, Query()], gateway: Services) -> Response:
    return reply(await gateway.keeping.holds(admin, query.limit, query.offset))


@admin_router.put("/threads/{thread_id}/hold", status_code=204)
async def place_hold(access: Holding, gateway: Services) -> Response:
    """Until the hold is lifted, nothing deletes or prunes the thread. It can still be used."""
    await gateway.keeping.set_hold(access, True)
    return no_content()


@admin_router.delete("/threads/{thread_id}/hold", status_code=204)
async def lift_hold(access: Holding, gateway: Services) -> Response:
    await gateway.keeping.set_hold(access, False)
    return no_content()


@admin_router.delete("/admin/users/{user_id:path}", response_model=Deleted)
async def erase_user(admin: Admin, user_id: Name, gateway: Services) -> Response:
    """Their threads, memory, assistants and crons, from the database and the archive."""
    return reply({"deleted_count": await gateway.eraser.erase_people(admin, user_id)})


@admin_router.delete("/admin/tenants/{tenant_id:path}", response_model=Deleted)
async def erase_tenant(admin: Admin, tenant_id: Name, gateway: Services) -> Response:
    """Everything of the administrator's own tenant, which the path names as a confirmation."""
    if tenant_id != admin.tenant_id:
        raise NotAllowed("An administrator can erase their own tenant only.")
    return reply({"deleted_count": await gateway.eraser.erase_people(admin, None)})


def _download(lines: AsyncIterator[Line]) -> Response:
    return LongResponse(as_json_lines(lines), _JSON_LINES, b"", {"content-disposition": "attachment"})
