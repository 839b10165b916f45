"""The response for a Listing. One that has large rows is sent a row at a time."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, Protocol

from starlette.responses import Response

from threadgate.db.listings import Listing
from threadgate.db.pool import Row
from threadgate.encoding import dumps
from threadgate.errors import GatewayError
from threadgate.http.responses import BreakConnection, LongResponse, page_headers, reply


class Watch(Protocol):
    async def check(self) -> None:
        """Raises Denied once the caller may no longer read."""


def listing_response(
    listing: Listing,
    show: Callable[[Row], Any],
    watch: Watch,
    *,
    page: tuple[int, int] | None = None,
    under: str | None = None,
) -> Response:
    """Answers with a JSON array, or with an object that has it `under` a key.

    With the `page`'s limit and offset it adds the pagination headers, for which the listing has one row too many.
    """
    headers = page_headers(len(listing), *page) if page else {}
    count = min(len(listing), page[0]) if page else len(listing)
    if not listing.unread:
        shown = [show(row) for row in listing.rows[:count]]
        return reply({under: shown} if under else shown, headers=headers)

    async def chunks() -> AsyncGenerator[bytes]:
        yield b'{"%s":[' % under.encode() if under else b"["
        separator = b""
        try:
            for position in range(count):
                if row := await listing.whole(position):
                    await watch.check()
                    yield separator
                    yield dumps(show(row))
                    separator, row = b",", None
                    yield b""  # so that the response lets go of that row
        except GatewayError:
            raise BreakConnection from None  # the status has been sent, and a shorter list would look complete
        yield b"]}" if under else b"]"

    return LongResponse(chunks(), "application/json", b"", headers)
