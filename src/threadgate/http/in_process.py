"""One request to an ASGI application of this process. httpx's own transport would hold a stream back until its end."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import httpx
from starlette.types import ASGIApp, Message, Scope

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Exchange:
    """A request that is being served. As over a socket, closing it tells the application that its client has gone."""

    def __init__(self, app: ASGIApp, request: httpx.Request, spawn: Spawn) -> None:
        """The request's body must have been read. `spawn` starts the task that serves it."""
        self._body: bytes | None = request.content
        self._closed = asyncio.Event()
        # With room for one message, a slow reader slows the application down.
        self._messages: asyncio.Queue[Message] = asyncio.Queue(1)
        self._finished = False
        self.task = spawn(self._serve(app, _scope(request)))

    async def head(self) -> tuple[int, list[tuple[bytes, bytes]]]:
        message = await self._next()
        return message["status"], list(message.get("headers", ()))

    async def chunk(self) -> bytes | None:
        """The next part of the response's body, or None after the last."""
        if self._finished:
            return None
        message = await self._next()
        self._finished = not message.get("more_body")
        return bytes(message.get("body", b""))

    def close(self) -> None:
        self._closed.set()
        if self._messages.full():
            self._messages.get_nowait()

    async def _next(self) -> Message:
        if self._messages.empty():
            arrival = asyncio.create_task(self._messages.get())
            try:
                await asyncio.wait([arrival, self.task], return_when=asyncio.FIRST_COMPLETED)
                if arrival.done():
                    return arrival.result()
            finally:
                arrival.cancel()
        if self._messages.empty():
            raise httpx.RemoteProtocolError("The response ended before it was complete.")
        return self._messages.get_nowait()

    async def _serve(self, app: ASGIApp, scope: Scope) -> None:
        await app(scope, self._receive, self._send)

    async def _receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if not self._closed.is_set():
            await self._messages.put(message)


def _scope(request: httpx.Request) -> Scope:
    url = request.url
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": url.scheme,
        "path": url.path,
        "raw_path": url.raw_path.partition(b"?")[0],
        "root_path": "",
        "query_string": url.query,
        "headers": [(name.lower(), value) for name, value in request.headers.raw],
        "server": (url.host, url.port or 80),
        "client": None,
    }
