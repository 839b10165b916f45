"""Responses that follow a run or a thread for as long as the caller is allowed to."""

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import Response

from threadgate.auth.caller import Permission
from threadgate.auth.inner_call import inner_call
from threadgate.encoding import dumps
from threadgate.errors import Denied, InvalidToken, Unavailable
from threadgate.fields import require_uuid
from threadgate.http.responses import BreakConnection, LongResponse
from threadgate.logs import current_ids
from threadgate.runs.admission import Accepted
from threadgate.runs.following import NO_EVENTS, Follower, ShuttingDown
from threadgate.runs.queries import Runs
from threadgate.runs.timeline import Cursor, ThreadEvent, Timeline
from threadgate.streams.feed import Feed
from threadgate.streams.frames import HEARTBEAT, frame, only_modes
from threadgate.threads.access import ThreadAccess
from threadgate.threads.guards import AccessWatch, AccessWatcher
from threadgate.threads.queries import Threads
from threadgate.worker.ending import error_json
from threadgate.worker.worker import Worker


def locations(access: ThreadAccess, run_id: str, rejoin: str | None = None) -> dict[str, str]:
    """Makes the headers that name a run. Their paths are relative to the API's base URL, as the SDKs read them."""
    path = f"/threads/{quote(access.thread_id, safe='')}/runs/{run_id}"
    headers = {"content-location": f"/runs/{run_id}" if access.temporary else path}
    return headers | {"location": f"{path}/{rejoin}"} if rejoin else headers


async def follow_thread(
    timeline: Timeline, watch: AccessWatch, cursor: Cursor, state_updated_us: int
) -> AsyncGenerator[ThreadEvent]:
    """Yields a thread's events until access is denied. A shutdown or an expired token makes the client reconnect."""
    try:
        async with aclosing(timeline.follow(watch.access, cursor, state_updated_us)) as events:
            async for event in events:
                await watch.check()
                yield event
    except ShuttingDown, InvalidToken:
        raise BreakConnection from None


@dataclass(frozen=True, slots=True)
class RunResponder:
    """Makes a FollowedRun for each request that streams a run or waits for it."""

    follower: Follower
    watcher: AccessWatcher
    runs: Runs
    threads: Threads
    worker: Worker

    def follow_new(
        self, accepted: Accepted, *, cancel_on_disconnect: bool = False, discard_thread: bool = False
    ) -> FollowedRun:
        """Follow the run that RunSubmitter has just accepted.

        `cancel_on_disconnect` holds only for a caller who may cancel, and `discard_thread` only for a stateless run.
        """
        access, run_id = accepted.access, accepted.run_id
        cancel, discard = cancel_on_disconnect and access.may(Permission.RUN), discard_thread and access.temporary
        return FollowedRun(self, self.watcher.watch(access, run_id), run_id, accepted.feed, cancel, discard)

    async def follow_existing(
        self, access: ThreadAccess, run_id: str, *, cancel_on_disconnect: bool = False
    ) -> FollowedRun:
        """Follow a run that the client names. Raises RunNotFound unless it is a run of the thread of `access`."""
        run_id = require_uuid("run_id", run_id)
        if cancel_on_disconnect:
            access.require(Permission.RUN)
        # Events are read by the run's id alone, so only this ties it to the thread.
        run = await self.runs.get(access, run_id)
        if (calling := inner_call.get()) and run["status"] in ("pending", "running"):
            calling.require_unheld(access.thread_id)
            self.worker.note_awaited(access.thread_id)
        watch = self.watcher.watch(access, run_id)
        return FollowedRun(self, watch, run_id, None, cancel_on_disconnect, _discard_thread=False)


@dataclass(slots=True)
class FollowedRun:
    """One client's view of one run, as an event stream or as the run's result. Only RunResponder makes one."""

    _responder: RunResponder
    _watch: AccessWatch
    _run_id: str
    _feed: Feed | None
    _cancel_on_disconnect: bool
    _discard_thread: bool  # once the response has been delivered

    def stream(self, after_id: int = 0, modes: Collection[str] = ()) -> Response:
        return self._respond(self._event_stream(after_id, modes), "text/event-stream", HEARTBEAT, "stream")

    def wait(self, *, with_result: bool = True) -> Response:
        return self._respond(self._outcome(with_result), "application/json", b"\n", "join")

    async def frames(self, after_id: int = 0) -> AsyncGenerator[bytes]:
        """The run's events, for `streams.frames.parse`. An empty chunk says that nothing has happened.

        Raises Denied once access ends, and ShuttingDown when the client must go to another replica. Unlike `stream`
        and `wait`, it does not act on `cancel_on_disconnect` or `discard_thread`.
        """
        follower, caller = self._responder.follower, self._watch.access.caller
        async with aclosing(follower.events(caller, self._run_id, after_id, self._feed)) as events:
            async for frames in events:
                await self._watch.check()
                yield frames

    def _respond(self, chunks: AsyncGenerator[bytes], media_type: str, keep_alive: bytes, rejoin: str) -> Response:
        headers = locations(self._watch.access, self._run_id, rejoin)
        on_disconnect = self._cancel if self._cancel_on_disconnect else None
        on_delivered = self._discard if self._discard_thread else None
        return LongResponse(chunks, media_type, keep_alive, headers, on_disconnect, on_delivered)

    async def _event_stream(self, after_id: int, modes: Collection[str]) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self.frames(after_id)) as events:
                async for frames in events:
                    yield only_modes(frames, modes) if modes else frames
        except InvalidToken:
            raise BreakConnection from None  # an `error` event would be taken for the run's, and nobody would rejoin
        except Denied as denial:
            yield frame("error", error_json(denial, current_ids().request_id))
        except ShuttingDown:
            return  # clients see that the run is not over, and rejoin it

    async def _outcome(self, with_result: bool) -> AsyncGenerator[bytes]:
        follower = self._responder.follower
        try:
            async with aclosing(self.frames(NO_EVENTS)) as ticks:
                async for tick in ticks:
                    yield tick
            result = await follower.result(self._watch.access, self._run_id, self._feed) if with_result else b"{}"
            await self._watch.check()
            yield result
        except ShuttingDown, InvalidToken:
            raise BreakConnection from None
        except Denied as denial:
            yield dumps({"__error__": error_json(denial, current_ids().request_id)})

    async def _cancel(self) -> None:
        if not self._responder.worker.draining:  # then it is a proxy that has let go of this replica
            await self._responder.runs.cancel(self._watch.access, [self._run_id], "interrupt")
            self._responder.worker.wake()

    async def _discard(self) -> None:
        with suppress(Unavailable):
            await self._responder.threads.discard(self._watch.access)
