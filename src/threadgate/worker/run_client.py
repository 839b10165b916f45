"""Serves what a run's graph asks of the API with `get_client()`: as the run's user, and only while the run lasts."""

import contextvars

import httpx
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from threadgate.auth.caller import Permission
from threadgate.auth.inner_call import InnerCall, inner_call
from threadgate.db.run_requests import RunRequestGuard, run_request_guard
from threadgate.db.writer import FenceLost, ThreadWriter
from threadgate.http.inner_client import InnerClient
from threadgate.langgraph_adapter.door import DoorClosed
from threadgate.worker.spec import RunSpec
from threadgate.worker.watchdog import Watchdog

# The routes whose response lasts until a run has ended.
_WAITING_ROUTES = ("/wait", "/stream", "/join")
_ENDED = "get_client() with no URL works only while its run lasts, and this run has ended or is being stopped."


class RunClient(InnerClient):
    def __init__(self, app: ASGIApp, spec: RunSpec, writer: ThreadWriter, watchdog: Watchdog) -> None:
        super().__init__(spec.traceparent)
        self._app, self._spec, self._writer, self._watchdog = app, spec, writer, watchdog

    async def _prepare(self, request: httpx.Request, context: contextvars.Context) -> ASGIApp:
        await self._confirm_fence()
        spec = self._spec
        held = (*spec.waiting_threads, spec.thread_id) if request.url.path.endswith(_WAITING_ROUTES) else ()
        may_approve = Permission.APPROVE in spec.request.actor.permissions
        context.run(inner_call.set, InnerCall(spec.actor_as_caller(), may_approve, self.send, spec.run_id, held))
        guard = RunRequestGuard(spec.caller.tenant_id, spec.run_id, active=request.method != "GET")
        context.run(run_request_guard.set, guard)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def respond(message: Message) -> None:
                guard.active = False
                await send(message)

            await self._app(scope, receive, respond)

        return serve

    async def _confirm_fence(self) -> None:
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
