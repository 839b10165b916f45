"""Checks a caller's access to a thread: when a request arrives, and again while a long response lasts."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Path, Request

from threadgate.auth.blocks import MAX_STALENESS_SECONDS, BlockList
from threadgate.auth.caller import THREAD_PERMISSIONS, Caller, Permission, SignIn
from threadgate.auth.handlers import Handlers, as_id
from threadgate.errors import Denied, InvalidToken, ThreadNotFound, Unavailable
from threadgate.fields import canonical_uuid
from threadgate.http.guards import Guard, authenticate
from threadgate.http.parts import part_of
from threadgate.http.routing import GuardedRoute
from threadgate.logs import log
from threadgate.observability.audit import Audit
from threadgate.threads.access import AccessControl, ThreadAccess

_RECHECK_TIMEOUT_SECONDS = 30
_ACTIONS = dict.fromkeys(THREAD_PERMISSIONS, "update") | {Permission.READ: "read", Permission.DELETE: "delete"}


class ThreadGuard(Guard):
    """The guard that gives a ThreadAccess for the `thread_id` of the path."""

    def __init__(self, *any_of: Permission, for_run: bool = False) -> None:
        super().__init__(*any_of)
        self._for_run = for_run

    async def check(self, request: Request) -> ThreadAccess:
        opened: dict[ThreadGuard, ThreadAccess] = request.scope.setdefault("threadgate.access", {})
        if self not in opened:
            caller, path = await authenticate(request), request.path_params
            if (handlers := part_of(request, Handlers)).active and not isinstance(
                request.scope.get("route"), GuardedRoute
            ):
                for action in {_ACTIONS[one] for one in self.any_of if one in _ACTIONS}:  # a project's own route
                    caller = await handlers.ask(caller, "threads", action, {"thread_id": as_id(path["thread_id"])})
            run_id = canonical_uuid(path["run_id"]) if self._for_run else None
            opened[self] = await part_of(request, AccessControl).open(
                caller, path["thread_id"], *self.any_of, run_id=run_id
            )
        return opened[self]

    async def __call__(self, request: Request, thread_id: Annotated[str, Path()]) -> Any:  # type: ignore[override]
        return await self.check(request)


def requires(*any_of: Permission) -> Any:
    """Declares a parameter as the ThreadAccess of a caller who has one of these permissions on the path's thread."""
    return Depends(ThreadGuard(*any_of))


def requires_for_run(*any_of: Permission) -> Any:
    """Like `requires`, for a route that shows or changes only the path's `run_id`, and nothing else of the thread.

    It also admits the reviewer whose decision started that run, for good, and finds a stateless run's ended thread.
    """
    return Depends(ThreadGuard(*any_of, for_run=True))


ReadAccess = Annotated[ThreadAccess, requires(Permission.READ)]
RunAccess = Annotated[ThreadAccess, requires(Permission.RUN)]
DeleteAccess = Annotated[ThreadAccess, requires(Permission.DELETE)]
ReadOneRun = Annotated[ThreadAccess, requires_for_run(Permission.READ)]


@dataclass(frozen=True, slots=True)
class AccessWatcher:
    """Makes an AccessWatch for each long response."""

    control: AccessControl
    blocks: BlockList
    audit: Audit
    leeway_seconds: float
    recheck_seconds: float

    def watch(self, access: ThreadAccess, run_id: str | None = None) -> AccessWatch:
        return AccessWatch(self, access, run_id)

    def watch_caller(self, caller: Caller) -> CallerWatch:
        return CallerWatch(self, caller)


class CallerWatch:
    """The caller behind one long response, who can be checked again before each write."""

    def __init__(self, watcher: AccessWatcher, caller: Caller) -> None:
        self._watcher, self._caller, self._expires_at = watcher, caller, caller.expires_at
        if self._expires_at < time.time():  # accepted by the leeway for clocks, which then holds here too
            self._expires_at += watcher.leeway_seconds
        self._signed_in_at = time.monotonic()

    async def check(self) -> None:
        """Raises Denied once the token has expired, its user is blocked, or what they read is no longer shared."""
        try:
            if time.time() > self._expires_at:
                raise InvalidToken("The token has expired. Join again with a new one.")
            if self._caller.sign_in and time.monotonic() - self._signed_in_at > self._watcher.recheck_seconds:
                await self._sign_in_again(self._caller.sign_in)
            with suppress(Unavailable):  # nothing can be revoked during an outage
                await self._check_still_allowed()
        except Denied as denial:
            await self._watcher.audit.denied(denial, "follow")
            raise

    async def _sign_in_again(self, sign_in: SignIn) -> None:
        """Call the project's `authenticate` again: only it can tell that a credential has expired or been revoked."""
        try:
            async with asyncio.timeout(_RECHECK_TIMEOUT_SECONDS):
                now = await sign_in.repeat()
        except Denied:
            raise InvalidToken("The credential is no longer accepted. Join again with a new one.") from None
        except Exception:  # some functions refuse by failing. A new request will tell, and costs the run nothing
            log.warning("auth_recheck_failed", exc_info=True)
            raise InvalidToken("The credential could not be checked again. Join again.") from None
        before = self._caller
        if (now.key(), now.permissions, now.roles) != (before.key(), before.permissions, before.roles):
            raise InvalidToken("The user's permissions have changed. Join again.")
        self._signed_in_at = time.monotonic()

    async def _check_still_allowed(self) -> None:
        await self._watcher.blocks.check(self._caller)


class AccessWatch(CallerWatch):
    """Also checks the caller's access to one thread."""

    def __init__(self, watcher: AccessWatcher, access: ThreadAccess, run_id: str | None) -> None:
        super().__init__(watcher, access.caller)
        self.access, self._run_id = access, run_id
        self._checked_at = time.monotonic()
        # A reviewer's view of the whole thread ends with the approval, and the next turn may follow at once.
        self._max_staleness = 0 if access.by_review and run_id is None else MAX_STALENESS_SECONDS

    async def _check_still_allowed(self) -> None:
        await super()._check_still_allowed()
        access, now = self.access, time.monotonic()
        if not access.is_owner and now - self._checked_at >= self._max_staleness:
            if not await self._watcher.control.find(access.caller, access.thread_id, run_id=self._run_id):
                raise ThreadNotFound("The thread is no longer shared with you.")
            self._checked_at = now
