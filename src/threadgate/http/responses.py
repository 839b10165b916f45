"""JSON responses, and the long responses that follow a run."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import cache
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, ConfigDict, create_model
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from threadgate.encoding import dumps
from threadgate.errors import GatewayError
from threadgate.http.compression import accepts_gzip, compressing
from threadgate.http.places import current_place
from threadgate.logs import current_ids

KEEP_ALIVE_SECONDS = 5
# What the server is given at once. It keeps a copy for a client that has stopped reading, which no budget counts.
_WRITE_BYTES = 64 * 1024
_SLICE_BYTES = 512 * 1024
_STALL_SECONDS = 120
EVENT_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
}
_UNBUFFERED = {"cache-control": "no-store", "x-accel-buffering": "no"}


class Error(BaseModel):
    detail: str
    code: str
    request_id: str


@cache
def selected(model: type[BaseModel], **more_fields: Any) -> type[BaseModel]:
    """Documents a response that has only those fields of `model` which the request names in `select`."""
    config = ConfigDict(json_schema_extra=lambda schema: schema.update(required=[]))
    return create_model(f"Selected{model.__name__}", __base__=model, __config__=config, **more_fields)


def selected_list(model: type[BaseModel], **more_fields: Any) -> GenericAlias:
    return GenericAlias(list, selected(model, **more_fields))


def reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Encodes `value` as it is. A route's `response_model` only documents it, which saves validating stored JSON."""
    return Response(dumps(value), status, headers, "application/json")


def no_content() -> Response:
    return Response(status_code=204)


def page_headers(rows: int, limit: int, offset: int) -> dict[str, str]:
    """There is one more row than `limit` if a next page exists."""
    headers = {"x-pagination-total": str(offset + rows)}
    if rows > limit:
        headers["x-pagination-next"] = str(offset + limit)
    return headers


def error_response(error: GatewayError) -> Response:
    headers = {"retry-after": str(error.retry_after)} if error.retry_after else {}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    body = {"detail": error.detail, "code": error.code, "request_id": current_ids().request_id}
    return reply(body, error.status, headers)


class BreakConnection(Exception):
    """Ends a response unfinished, which is what makes a client that waits for JSON reconnect."""


class LongResponse(Response):
    """Sends its headers at once, then `chunks`. An empty chunk is a chance to send `keep_alive`.

    With a `keep_alive`, it gives up the request's place, so that the user's other requests do not wait for it.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes | memoryview],
        media_type: str,
        keep_alive: bytes,
        headers: Mapping[str, str],
        on_disconnect: Callable[[], Awaitable[None]] | None = None,
        on_delivered: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({**headers, **_UNBUFFERED})
        self._chunks, self._keep_alive = chunks, keep_alive
        self._on_disconnect, self._on_delivered = on_disconnect, on_delivered

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keep_alive:  # it may wait for hours, and streams/budget.py limits what it holds
            current_place().leave()
        elif accepts_gzip(scope):  # it comes in parts only because it is large
            send = compressing(send)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with asyncio.timeout(None) as connection, aclosing(self._chunks):
                watcher = asyncio.create_task(_expire_on_disconnect(receive, connection))
                try:
                    await self._send_chunks(send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not connection.expired():
                raise
            if self._on_disconnect:
                await self._on_disconnect()
            return
        if self._on_delivered:
            await self._on_delivered()
        await send({"type": "http.response.body"})

    async def _send_chunks(self, send: Send) -> None:
        sent_at = time.monotonic()
        async for chunk in self._chunks:
            if chunk or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS - 0.5:
                await _send_chunk(send, chunk or self._keep_alive)
                sent_at = time.monotonic()


async def _send_chunk(send: Send, chunk: bytes | memoryview) -> None:
    if len(chunk) <= _WRITE_BYTES:
        await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
    else:
        await _send_slices(send, chunk)


async def _send_slices(send: Send, chunk: bytes | memoryview) -> None:
    """The server copies what it is given. A client that stops reading is dropped, which frees the chunk."""
    try:
        for start in range(0, len(chunk), _SLICE_BYTES):
            async with asyncio.timeout(_STALL_SECONDS):
                for at in range(start, min(start + _SLICE_BYTES, len(chunk)), _WRITE_BYTES):
                    await _send_chunk(send, chunk[at : at + _WRITE_BYTES])
    except TimeoutError:
        raise BreakConnection from None


async def send_unless_stalled(send: Send, message: Message) -> None:
    """Sends any message of a request that holds a place, which a client that stops reading must not keep."""
    body, is_last = message.get("body", b""), not message.get("more_body")
    if is_last and len(body) <= _SLICE_BYTES:
        await send(message)
        return
    await _send_slices(send, memoryview(body))
    if is_last:
        await send({"type": "http.response.body"})


async def _expire_on_disconnect(receive: Receive, connection: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    connection.reschedule(0)
