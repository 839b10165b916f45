"""Sends the requests of the SDK's `get_client()`, when it has no URL, to the run or the route that makes them."""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import httpx
from langgraph_sdk._async import client as sdk

Sender = Callable[[httpx.Request], Awaitable[httpx.Response]]
current_sender: ContextVar[Sender | None] = ContextVar("threadgate_sender", default=None)
# For a factory that one of the gateway's routes calls, where no other code of the project has a client.
factory_sender: ContextVar[Sender | None] = ContextVar("threadgate_factory_sender", default=None)


class _Transport(httpx.AsyncBaseTransport):
    """A transport that looks up the sender for each request, because projects share one client made on import."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        send = current_sender.get()
        if send is None:
            raise RuntimeError(
                "get_client() with no URL acts as the user of a run or of a request to one of your own routes. Here"
                " there is none, as in a lifespan, on import, in middleware or in an auth function."
                " Move the call, or pass a URL and a token."
            )
        return await send(request)


def serve_clients_in_process() -> None:
    """Call it before any of the project's code is imported."""
    # Without this, the SDK imports LangGraph's own server if that is installed, and sends the requests there.
    os.environ["__LANGGRAPH_DEFER_LOOPBACK_TRANSPORT"] = "true"
    # The SDK would keep every transport in its list for ever.
    vars(sdk).update(get_asgi_transport=lambda: _Transport, _registered_transports=deque(maxlen=0))
