"""The routes that export and erase threads, users and tenants."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

from fastapi import Query, Response

from threadgate.auth.caller import Caller, Permission
from threadgate.auth.handlers import Handlers
from threadgate.db.pool import Database
from threadgate.encoding import dumps
from threadgate.errors import GatewayError, NotAllowed
from threadgate.fields import Name
from threadgate.http.guards import Admin, CallerWithDelete, CallerWithRead, caller_with
from threadgate.http.parts import Provided
from threadgate.http.responses import LongResponse, reply
from threadgate.http.routing import guarded_router
from threadgate.privacy.erasure import Eraser
from threadgate.privacy.export import Exporter, Line, as_json_lines
from threadgate.privacy.export_filter import readable_lines
from threadgate.privacy.models import Deleted, ExportFilter, Pruned
from threadgate.threads.guards import AccessWatcher, CallerWatch, ReadAccess
from threadgate.threads.models import ThreadDeletion, ThreadPrune
from threadgate.threads.search import own_thread_ids

router = guarded_router("threads")
admin_router = guarded_router("admin")
_JSON_LINES = "application/x-ndjson"


@router.post("/threads/prune", response_model=Pruned)
async def prune_threads(
    caller: Annotated[Caller, caller_with(Permission.DELETE, Permission.ADMIN)],
    body: ThreadPrune,
    eraser: Provided[Eraser],
) -> Response:
    prune = eraser.erase_listed if body.strategy == "delete" else eraser.prune_history
    return reply({"pruned_count": await prune(caller, body.thread_ids)})


@router.post("/threads/delete", response_model=Deleted)
async def delete_threads(
    caller: CallerWithDelete, body: ThreadDeletion, db: Provided[Database], eraser: Provided[Eraser]
) -> Response:
    """Deletes the caller's own threads that match."""
    if body.metadata or body.values:
        caller.require(Permission.READ)  # the count would tell what they hold
    thread_ids = await own_thread_ids(db, caller, body)
    return reply({"deleted_count": await eraser.erase_own(caller, thread_ids)})


@router.get("/threads/{thread_id}/export", responses={200: {"content": {_JSON_LINES: {}}}})
async def export_thread(
    access: ReadAccess,
    query: Annotated[ExportFilter, Query()],
    exporter: Provided[Exporter],
    watcher: Provided[AccessWatcher],
) -> Response:
    return _download(exporter.thread(access), watcher.watch_caller(access.caller))


@router.get("/export", responses={200: {"content": {_JSON_LINES: {}}}})
async def export_user(
    caller: CallerWithRead,
    query: Annotated[ExportFilter, Query()],
    exporter: Provided[Exporter],
    watcher: Provided[AccessWatcher],
    db: Provided[Database],
    handlers: Provided[Handlers],
) -> Response:
    """The caller's threads, archived ones too, with their memory, assistants and crons."""
    return _download(readable_lines(db, handlers, caller, exporter.user(caller)), watcher.watch_caller(caller))


@admin_router.delete("/admin/users/{user_id:path}", response_model=Deleted)
async def erase_user(admin: Admin, user_id: Name, eraser: Provided[Eraser]) -> Response:
    """Their threads, memory, assistants and crons, from the database and the archive."""
    return reply({"deleted_count": await eraser.erase_user_or_tenant(admin, user_id)})


@admin_router.delete("/admin/tenants/{tenant_id:path}", response_model=Deleted)
async def erase_tenant(admin: Admin, tenant_id: Name, eraser: Provided[Eraser]) -> Response:
    """Everything of the administrator's own tenant, which the path names as a confirmation."""
    if tenant_id != admin.tenant_id:
        raise NotAllowed("An administrator can erase their own tenant only.")
    return reply({"deleted_count": await eraser.erase_user_or_tenant(admin, None)})


def _download(lines: AsyncIterator[Line], watch: CallerWatch) -> Response:
    async def while_allowed() -> AsyncGenerator[bytes]:
        try:
            async for line in as_json_lines(lines):
                if line:
                    await watch.check()
                yield line
        except GatewayError as error:
            yield dumps({"type": "error", "code": error.code, "detail": error.detail}) + b"\n"

    return LongResponse(while_allowed(), _JSON_LINES, b"", {"content-disposition": "attachment"})
