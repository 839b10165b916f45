"""The public probes and metrics, and a tenant's audit and usage, which its administrator can read."""

import asyncio
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, Query, Response
from fastapi.responses import PlainTextResponse

from threadgate.auth.tokens import Authenticator
from threadgate.db.pool import Database
from threadgate.errors import NotFound, Unavailable
from threadgate.http.guards import Admin, public
from threadgate.http.limits import RequestLimits
from threadgate.http.parts import Provided
from threadgate.http.responses import reply
from threadgate.http.routing import guarded_router
from threadgate.observability.audit import Audit, AuditFilter
from threadgate.observability.metrics import CONTENT_TYPE, Metrics
from threadgate.observability.models import AuditEntry, Usage
from threadgate.observability.usage import UsageFilter, read_usage
from threadgate.project.manifest import Manifest
from threadgate.worker.worker import Worker

router = guarded_router("meta")
admin_router = guarded_router("admin")
_INFO = {
    "version": version("threadgate"),
    "langgraph_py_version": version("langgraph"),
    "flags": {"assistants": True, "crons": True, "langsmith": False},
    "host": {"kind": "self-hosted"},
}


@router.get("/ok", dependencies=[Depends(public)], response_model=dict[str, bool])
async def alive() -> Response:
    """The process is up. Use it as the liveness probe."""
    return reply({"ok": True})


@router.get("/ready", dependencies=[Depends(public)], response_model=dict[str, bool])
async def ready(worker: Provided[Worker], authenticator: Provided[Authenticator], db: Provided[Database]) -> Response:
    """The process can serve requests. Use it as the readiness probe."""
    if worker.draining:
        raise Unavailable("This replica is shutting down.")
    if not await authenticator.ready():
        raise Unavailable("The identity provider's signing keys cannot be fetched.")
    try:
        async with asyncio.timeout(3):
            await asyncio.shield(db.fetch("SELECT 1"))
    except TimeoutError:
        raise Unavailable from None
    return reply({"ok": True})


@router.get("/info", dependencies=[Depends(public)], response_model=dict[str, Any])
async def info() -> Response:
    return reply(_INFO)


@router.get("/metrics", dependencies=[Depends(public)], response_class=PlainTextResponse)
async def metrics(manifest: Provided[Manifest], registry: Provided[Metrics]) -> Response:
    """Prometheus metrics, with no tenant's or user's name."""
    if manifest.http.disable_meta:
        raise NotFound
    return Response(await registry.page(), media_type=CONTENT_TYPE)


@admin_router.get("/audit", response_model=list[AuditEntry])
async def search_audit(
    admin: Admin, query: Annotated[AuditFilter, Query()], limits: Provided[RequestLimits], audit: Provided[Audit]
) -> Response:
    limits.fit_page(query)
    return reply(await audit.search(admin, query))


@admin_router.get("/usage", response_model=list[Usage])
async def get_usage(
    admin: Admin, query: Annotated[UsageFilter, Query()], limits: Provided[RequestLimits], db: Provided[Database]
) -> Response:
    limits.fit_page(query)
    return reply(await read_usage(db, admin, query))
