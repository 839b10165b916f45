"""For a project's own FastAPI routes: the verified caller, and checked access to a thread."""

from typing import Annotated, Any

from fastapi import Request

from threadgate.api.routing import caller_with, gateway_of, requires
from threadgate.auth.caller import Caller, Permission
from threadgate.threads.access import ThreadAccess

__all__ = ["Caller", "CurrentCaller", "Permission", "ThreadAccess", "caller_with", "requires", "thread_values"]

CurrentCaller = Annotated[Caller, caller_with()]


async def thread_values(request: Request, access: ThreadAccess) -> Any:
    """The thread's current state, with the graph's own classes."""
    access.require(Permission.READ)
    return (await gateway_of(request).states.snapshot(access, {})).values
