"""The response of /history. A large one is read and sent a page at a time."""

from collections.abc import AsyncGenerator

from fastapi import Response

from threadgate.errors import GatewayError
from threadgate.http.responses import BreakConnection, LongResponse
from threadgate.threads.access import ThreadAccess
from threadgate.threads.guards import AccessWatch, AccessWatcher
from threadgate.threads.models import HistoryQuery
from threadgate.threads.state import States


async def history_response(
    states: States, watcher: AccessWatcher, access: ThreadAccess, query: HistoryQuery
) -> Response:
    page, rest = await states.history_page(access, query)
    if rest is None:
        return Response(page, media_type="application/json")
    return LongResponse(_joined(states, watcher.watch(access), page, rest), "application/json", b"", {})


async def _joined(
    states: States, watch: AccessWatch, page: bytes, rest: HistoryQuery | None
) -> AsyncGenerator[bytes | memoryview]:
    """The pages as one JSON array."""
    separator = b"["
    try:
        while page != b"[]":
            yield separator
            yield memoryview(page)[1:-1]
            separator, page = b",", b"[]"
            if rest:
                yield b""  # so that the response lets go of that page
                page, rest = await states.history_page(watch.access, rest)
                await watch.check()
    except GatewayError:
        raise BreakConnection from None  # the status has been sent, and a shorter history would look complete
    yield b"]"
