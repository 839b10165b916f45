"""Answers that follow a run or a thread, for as long as the caller is still allowed to."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from urllib.parse import quote

from fastapi import Response

from threadgate.api.responses import BreakConnection, LongResponse
from threadgate.auth.blocks import MAX_STALENESS_SECONDS
from threadgate.encoding import dumps
from threadgate.errors import Denied, InvalidToken, ThreadNotFound, Unavailable
from threadgate.gateway import Gateway
from threadgate.logs import current_ids
from threadgate.runs.following import NO_EVENTS, ShuttingDown
from threadgate.runs.timeline import Cursor, ThreadEvent
from threadgate.streams.feed import Feed
from threadgate.streams.frames import HEARTBEAT, frame, only_modes
from threadgate.threads.access import ThreadAccess
from threadgate.worker.ending import error_json


class Watch:
    """Raises Denied once the token has expired, its user is blocked, or the thread is no longer shared."""

    def __init__(self, gateway: Gateway, access: ThreadAccess, run_id: str | None) -> None:
        self._gateway, self._access, self._run_id = gateway, access, run_id
        self._checked_at = time.monotonic()
        self._expires_at = access.caller.expires_at
        if self._expires_at < time.time():  # accepted by the leeway for clocks, which then holds here too
            self._expires_at += gateway.settings.jwt_leeway_seconds

    async def check(self) -> None:
        access, now = self._access, time.monotonic()
        try:
            if time.time() > self._expires_at:
                raise InvalidToken("The token has expired. Join again with a new one.")
            with suppress(Unavailable):  # nothing can be revoked during an outage
                await self._gateway.blocks.check(access.caller)
                if not access.is_owner and now - self._checked_at > MAX_STALENESS_SECONDS:
                    if not await self._gateway.access.find(access.caller, access.thread_id, run_id=self._run_id):
                        raise ThreadNotFound("The thread is no longer shared with you.")
                    self._checked_at = now
        except Denied as denial:
            await self._gateway.audit.denied(denial, "follow")
            raise


async def follow_thread(
    gateway: Gateway, access: ThreadAccess, cursor: Cursor, state_version: int
) -> AsyncGenerator[ThreadEvent]:
    """Raises Denied when the caller may no longer read the thread. At shutdown it makes the client reconnect."""
    watch = Watch(gateway, access, None)
    try:
        async with aclosing(gateway.timeline.follow(access, cursor, state_version)) as happenings:
            async for happening in happenings:
                await watch.check()
                yield happening
    except ShuttingDown:
        raise BreakConnection from None


def locations(access: ThreadAccess, run_id: str, rejoin: str | None = None) -> dict[str, str]:
    """Relative to the API's base URL, which is how the SDKs read them."""
    path = f"/threads/{quote(access.thread_id, safe='')}/runs/{run_id}"
    headers = {"content-location": f"/runs/{run_id}" if access.temporary else path}
    return headers | {"location": f"{path}/{rejoin}"} if rejoin else headers


class RunResponses:
    def __init__(
        self, gateway: Gateway, access: ThreadAccess, run_id: str, feed: Feed | None = None, *,
        cancel_on_disconnect: bool = False, discard: bool = False,
    ) -> None:  # fmt: skip
        self._gateway = gateway
        self._access, self._run_id, self._feed = access, run_id, feed
        self._watch = Watch(self._gateway, access, run_id)
        self._on_disconnect = self._cancel if cancel_on_disconnect else None
        self._on_delivered: Callable[[], Awaitable[None]] | None = self._discard if discard else None

    def stream(self, after_id: int = 0, modes: Collection[str] = ()) -> Response:
        return self._respond(self._frames(after_id, modes), "text/event-stream", HEARTBEAT, "stream")

    def wait(self, *, with_result: bool = True) -> Response:
        return self._respond(self._outcome(with_result), "application/json", b"\n", "join")

    def _respond(self, chunks: AsyncGenerator[bytes], media_type: str, keep_alive: bytes, rejoin: str) -> Response:
        headers = locations(self._access, self._run_id, rejoin)
        return LongResponse(chunks, media_type, keep_alive, headers, self._on_disconnect, self._on_delivered)

    async def _frames(self, after_id: int, modes: Collection[str]) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self._gateway.follower.events(self._run_id, after_id, self._feed)) as events:
                async for frames in events:
                    await self._watch.check()
                    yield only_modes(frames, modes) if modes else frames
        except Denied as denial:
            yield frame("error", error_json(denial, current_ids().request_id))
        except ShuttingDown:
            return  # clients see that the run is not over, and rejoin it

    async def _outcome(self, with_result: bool) -> AsyncGenerator[bytes]:
        follower = self._gateway.follower
        try:
            async with aclosing(follower.events(self._run_id, NO_EVENTS, self._feed)) as ticks:
                async for tick in ticks:
                    await self._watch.check()
                    yield tick
            result = await follower.result(self._access, self._run_id, self._feed) if with_result else b"{}"
            await self._watch.check()
            yield result
        except Denied as denial:
            yield dumps({"__error__": error_json(denial, current_ids().request_id)})
        except ShuttingDown:
            raise BreakConnection from None

    async def _cancel(self) -> None:
        if not self._gateway.worker.draining:  # then it is a proxy that has let go of this replica
            await self._gateway.runs.cancel(self._access, [self._run_id], "interrupt")
            self._gateway.worker.wake()

    async def _discard(self) -> None:
        with suppress(Unavailable):
            await self._gateway.threads.discard(self._access)
