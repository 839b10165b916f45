"""For a project's own FastAPI routes: the verified caller, and checked access to a thread."""

from typing import Annotated, Any

from fastapi import Request

from threadgate.auth.caller import Caller, Permission
from threadgate.http.guards import caller_with
from threadgate.http.parts import part_of
from threadgate.threads.access import ThreadAccess
from threadgate.threads.guards import requires
from threadgate.threads.state import States

__all__ = ["Caller", "CurrentCaller", "Permission", "ThreadAccess", "caller_with", "requires", "thread_values"]

CurrentCaller = Annotated[Caller, caller_with()]


async def thread_values(request: Request, access: ThreadAccess) -> Any:
    """Returns the thread's current state, with the graph's own classes."""
    access.require(Permission.READ)
    return (await part_of(request, States).snapshot(access, {})).values
