"""What anyone may know: whether the server is up, what it speaks, and how busy it is."""

import asyncio
from importlib.metadata import version
from typing import Any

from fastapi import Depends, Response
from fastapi.responses import PlainTextResponse

from threadgate.api.responses import reply
from threadgate.api.routing import Services, guarded_router, public
from threadgate.errors import NotFound, Unavailable
from threadgate.observability.metrics import CONTENT_TYPE

router = guarded_router("meta")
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
async def ready(gateway: Services) -> Response:
    """The process can serve requests. Use it as the readiness probe."""
    if gateway.worker.draining:
        raise Unavailable("This replica is shutting down.")
    if not await gateway.authenticator.ready():
        raise Unavailable("The identity provider's signing keys cannot be fetched.")
    try:
        async with asyncio.timeout(3):
            await asyncio.shield(gateway.db.fetch("SELECT 1"))
    except TimeoutError:
        raise Unavailable from None
    return reply({"ok": True})


@router.get("/info", dependencies=[Depends(public)], response_model=dict[str, Any])
async def info() -> Response:
    return reply(_INFO)


@router.get("/metrics", dependencies=[Depends(public)], response_class=PlainTextResponse)
async def metrics(gateway: Services) -> Response:
    """Prometheus metrics, with no tenant's or user's name."""
    if gateway.manifest.http.disable_meta:
        raise NotFound
    return Response(await gateway.metrics.page(), media_type=CONTENT_TYPE)
