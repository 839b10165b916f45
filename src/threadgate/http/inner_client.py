"""Serves what a project's code asks of the API with `get_client()`, for as long as it has a user to act as."""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx
from starlette.types import ASGIApp, Scope

from threadgate.auth.caller import PERSONAL_PERMISSIONS, Caller, Permission, SignIn
from threadgate.auth.inner_call import InnerCall, inner_call
from threadgate.http.in_process import Exchange
from threadgate.langgraph_adapter.sdk_client import current_sender, factory_sender
from threadgate.logs import current_ids
from threadgate.waiting import on_loop


class InnerClient(ABC):
    """Hands each request to the application, where it passes the same checks and logs as one from outside."""

    def __init__(self, traceparent: str | None) -> None:
        self.loop = asyncio.get_running_loop()
        self._traceparent = traceparent
        self._open: set[Exchange] = set()
        self._closed = False

    @abstractmethod
    async def _prepare(self, request: httpx.Request, context: contextvars.Context) -> ASGIApp:
        """Say in `context` who calls, and return the application that serves the request."""

    @abstractmethod
    def _require_live(self) -> None:
        """Raises RuntimeError once the code can no longer act as its user."""

    async def send(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        if self._traceparent:
            request.headers["traceparent"] = self._traceparent
        return await on_loop(self.loop, self._send(request))

    def close(self) -> None:
        """Refuse further requests, and hang up on those that the code has left open."""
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
        self._require_live()
        # An empty context, so that the request has log ids of its own, and nothing of a run's gate or client.
        context = contextvars.Context()
        app = await self._prepare(request, context)
        exchange = Exchange(app, request, lambda work: asyncio.create_task(work, context=context))
        self._open.add(exchange)
        exchange.task.add_done_callback(lambda _: self._open.discard(exchange))
        try:
            status, headers = await exchange.head()
        except BaseException:
            exchange.close()
            raise
        return httpx.Response(status, headers=headers, stream=_Body(self, exchange))


class _Body(httpx.AsyncByteStream):
    def __init__(self, client: InnerClient, exchange: Exchange) -> None:
        self._client, self._exchange = client, exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await on_loop(self._client.loop, self._client.read(self._exchange))) is not None:
            yield chunk

    async def aclose(self) -> None:
        async def close() -> None:
            self._exchange.close()

        await on_loop(self._client.loop, close())


class _RouteClient(InnerClient):
    """Acts as the verified caller of a request to one of the project's own routes."""

    def __init__(self, app: ASGIApp, scope: Scope) -> None:
        super().__init__(current_ids().traceparent)
        self._app, self._scope = app, scope

    async def _prepare(self, request: httpx.Request, context: contextvars.Context) -> ASGIApp:
        caller: Caller | None = self._scope.get("threadgate.caller")
        if caller is None:
            raise RuntimeError(
                "get_client() with no URL has no user to act as, because this route is on THREADGATE_PUBLIC_PATHS."
                " Give it a CurrentCaller parameter, or pass a URL and a token."
            )
        context.run(inner_call.set, InnerCall(_limited(caller), Permission.APPROVE in caller.permissions, self.send))
        return self._app

    def _require_live(self) -> None:
        if self._closed:  # a task that the route has left behind may go on to work for other people
            raise RuntimeError("get_client() with no URL works only while its request lasts, and this one has ended.")


class _FactoryClient(_RouteClient):
    """Lets a factory read as the caller whose request builds it. A read must not start runs, or change anything."""

    async def send(self, request: httpx.Request) -> httpx.Response:
        caller, ids = self._scope.get("threadgate.caller"), current_ids()
        # A task that the request has started may go on to work for other people.
        if caller is None or (caller.tenant_id, caller.user_id) != (ids.tenant_id, ids.works_for):
            raise RuntimeError("get_client() with no URL has no user to act as: this factory builds for someone else.")
        return await super().send(request)

    async def _prepare(self, request: httpx.Request, context: contextvars.Context) -> ASGIApp:
        caller = _limited(self._scope["threadgate.caller"], frozenset(Permission) - {Permission.READ})
        context.run(inner_call.set, InnerCall(caller, False, self.send, from_factory=True))
        return self._app


def _limited(caller: Caller, withheld: frozenset[Permission] = PERSONAL_PERMISSIONS) -> Caller:
    """The caller as a route acts for them. A long response signs them in again, and compares the two."""
    caller = replace(caller, permissions=caller.permissions - withheld)
    if (sign_in := caller.sign_in) is None:
        return caller

    async def repeat() -> Caller:
        return _limited(await sign_in.repeat(), withheld)

    return replace(caller, sign_in=SignIn(sign_in.user, repeat))


@contextmanager
def client_for_route(app: ASGIApp, scope: Scope) -> Iterator[None]:
    """Lets a project's route use `get_client()`. If a graph has called the route, that graph's limits go on to hold."""
    call = inner_call.get()
    with closing(_RouteClient(app, scope)) as client, current_sender.set(call.send if call else client.send):
        yield


@contextmanager
def client_for_factories(scope: Scope) -> Iterator[None]:
    """Lets the factories that a request calls use `get_client()`, unless a factory has sent it: that would not end."""
    call = inner_call.get()
    with (
        closing(_FactoryClient(scope["app"], scope)) as client,
        factory_sender.set(None if call and call.from_factory else client.send),
    ):
        yield
