"""The routes that show when a thread expires, close it, and place it on legal hold."""

from typing import Annotated

from fastapi import Query, Response

from threadgate.auth.caller import Permission
from threadgate.http.guards import Admin
from threadgate.http.limits import RequestLimits
from threadgate.http.parts import Provided
from threadgate.http.responses import no_content, reply
from threadgate.http.routing import guarded_router
from threadgate.retention.models import Hold, HoldList, Retention
from threadgate.retention.thread_settings import ThreadRetention
from threadgate.threads.access import ThreadAccess
from threadgate.threads.guards import DeleteAccess, ReadAccess, requires

router = guarded_router("threads")
admin_router = guarded_router("admin")
AdminAccess = Annotated[ThreadAccess, requires(Permission.ADMIN)]


@router.get("/threads/{thread_id}/retention", response_model=Retention)
async def get_retention(access: ReadAccess, retention: Provided[ThreadRetention]) -> Response:
    return reply(await retention.show(access))


@router.put("/threads/{thread_id}/closed", status_code=204)
async def close_thread(access: DeleteAccess, retention: Provided[ThreadRetention]) -> Response:
    """Retention takes closed threads first. Any activity opens the thread again."""
    await retention.close(access)
    return no_content()


@router.delete("/threads/{thread_id}/closed", status_code=204)
async def reopen_thread(access: DeleteAccess, retention: Provided[ThreadRetention]) -> Response:
    await retention.reopen(access)
    return no_content()


@admin_router.get("/admin/holds", response_model=list[Hold])
async def list_holds(
    admin: Admin,
    query: Annotated[HoldList, Query()],
    limits: Provided[RequestLimits],
    retention: Provided[ThreadRetention],
) -> Response:
    limits.fit_page(query)
    return reply(await retention.holds(admin, query.limit, query.offset))


@admin_router.put("/threads/{thread_id}/hold", status_code=204)
async def place_hold(access: AdminAccess, retention: Provided[ThreadRetention]) -> Response:
    """Until the hold is lifted, nothing deletes or prunes the thread. It can still be used."""
    await retention.set_hold(access, True)
    return no_content()


@admin_router.delete("/threads/{thread_id}/hold", status_code=204)
async def lift_hold(access: AdminAccess, retention: Provided[ThreadRetention]) -> Response:
    await retention.set_hold(access, False)
    return no_content()
