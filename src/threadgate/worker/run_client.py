"""Serves what a run's graph asks of the API with `get_client()`: as the run's user, and only while the run lasts."""

import asyncio
import contextvars
from collections.abc import AsyncIterator

import httpx
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from threadgate.auth.calling_run import CallingRun, calling_run
from threadgate.db.run_requests import RunRequestGuard, run_request_guard
from threadgate.db.writer import FenceLost, ThreadWriter
from threadgate.http.in_process import Exchange
from threadgate.langgraph_adapter.door import DoorClosed
from threadgate.waiting import on_loop
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog

# The routes whose response lasts until a run has ended.
_WAITING_ROUTES = ("/wait", "/stream", "/join")
_ENDED = "get_client() with no URL works only while its run lasts, and this run has ended or is being stopped."


class RunClient:
    """Hands each request to the application, where it passes the same checks and logs as one from outside."""

    def __init__(self, app: ASGIApp, spec: RunSpec, writer: ThreadWriter, watchdog: Watchdog) -> None:
        self._app, self._spec, self._writer, self._watchdog = app, spec, writer, watchdog
        self.loop = asyncio.get_running_loop()
        self._open: set[Exchange] = set()
        self._closed = False

    async def send(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        if self._spec.traceparent:
            request.headers["traceparent"] = self._spec.traceparent
        return await on_loop(self.loop, self._send(request))

    def close(self) -> None:
        """Refuse further requests, and hang up on those that the graph has left open."""
        self._closed = True
        for exchange in self._open:
            exchange.close()

    async def read(self, exchange: Exchange) -> bytes | None:
        self._require_live()
        try:
            return await exchange.chunk()
        finally:
            self._require_live()

    async def _send(self, request: httpx.Request) -> httpx.Response:
        await self._confirm_fence()
        spec = self._spec
        held = (*spec.waiting_threads, spec.thread_id) if request.url.path.endswith(_WAITING_ROUTES) else ()
        # An empty context, so that the request has log ids of its own, and nothing of the run's gate or client.
        context = contextvars.Context()
        context.run(calling_run.set, CallingRun(spec.actor_as_caller(), spec.run_id, held))
        guard = RunRequestGuard(spec.caller.tenant_id, spec.run_id, active=request.method != "GET")
        context.run(run_request_guard.set, guard)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def respond(message: Message) -> None:
                guard.active = False
                await send(message)

            await self._app(scope, receive, respond)

        exchange = Exchange(serve, request, lambda work: asyncio.create_task(work, context=context))
        self._open.add(exchange)
        exchange.task.add_done_callback(lambda _: self._open.discard(exchange))
        try:
            status, headers = await exchange.head()
        except BaseException:
            exchange.close()
            raise
        return httpx.Response(status, headers=headers, stream=_Body(self, exchange))

    async def _confirm_fence(self) -> None:
        self._require_live()
        try:
            await self._watchdog.confirm()
            self._writer.probe_within(0)
            await self._writer.commit()
        except FenceLost, DoorClosed:
            raise RuntimeError(_ENDED) from None
        self._require_live()  # the commit's answer may have brought a cancel

    def _require_live(self) -> None:
        if self._closed or self._watchdog.reason_to_stop():
            raise RuntimeError(_ENDED) from None


class _Body(httpx.AsyncByteStream):
    def __init__(self, client: RunClient, exchange: Exchange) -> None:
        self._client, self._exchange = client, exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await on_loop(self._client.loop, self._client.read(self._exchange))) is not None:
            yield chunk

    async def aclose(self) -> None:
        async def close() -> None:
            self._exchange.close()

        await on_loop(self._client.loop, close())
