"""Limits how many requests of one user a replica works on at once, and so the memory that they hold.

A request keeps its place from before its body is read until its response has left. The user's other requests wait.
Those that wait, and streams, cost little each, so only their number is limited.
"""

from collections import Counter
from collections.abc import Callable

from starlette.types import Scope

from threadgate.db.shares import Borrower, current_borrower
from threadgate.errors import TooManyOpen
from threadgate.waiting import Slots

_SMALL_BODY_BYTES = 512 * 1024
_LIGHT_ENDPOINTS: set[Callable[..., object]] = set()
_STREAMING_ENDPOINTS: set[Callable[..., object]] = set()


def light[Endpoint: Callable[..., object]](endpoint: Endpoint) -> Endpoint:
    """Marks a route that holds little more than its body. It needs a place only if that is large."""
    _LIGHT_ENDPOINTS.add(endpoint)
    return endpoint


def streaming[Endpoint: Callable[..., object]](endpoint: Endpoint) -> Endpoint:
    """Marks a route whose response stays open for as long as a run takes, or as the client likes."""
    _STREAMING_ENDPOINTS.add(endpoint)
    return endpoint


def needs_place(endpoint: Callable[..., object], scope: Scope) -> bool:
    return endpoint not in _LIGHT_ENDPOINTS or any(
        name == b"transfer-encoding" or (name == b"content-length" and int(value) > _SMALL_BODY_BYTES)
        for name, value in scope["headers"]
    )


# The tenant and the user, and whether it is of their streams.
_Account = tuple[tuple[str, str], bool]


class OpenRequests:
    """Counts each user's streams apart from their other requests, so that someone at the limit can still cancel."""

    def __init__(self, most: int) -> None:
        self._most, self._open = most, Counter[_Account]()

    def add(self, account: _Account) -> None:
        if self._open[account] >= self._most:
            what = "streams and waits" if account[1] else "requests"
            raise TooManyOpen(f"You have {self._most} {what} open on this replica, which is the limit.", retry_after=2)
        self._open[account] += 1

    def remove(self, account: _Account) -> None:
        self._open[account] -= 1
        if not self._open[account]:
            del self._open[account]


class Place(Borrower):
    """One request's claim on the places of its user. It is also what the request borrows connections as."""

    def __init__(self, places: Slots, open_requests: OpenRequests) -> None:
        super().__init__()
        self._places, self.is_taken = places, False
        self._open_requests = open_requests
        self._account: _Account | None = None

    def open(self, identity: tuple[str, str], endpoint: Callable[..., object]) -> None:
        """Raises TooManyOpen. It comes before the route does anything, so that a refused request starts no run."""
        self.close()  # a project's middleware may send one request to a second route
        self.identity, account = identity, (identity, endpoint in _STREAMING_ENDPOINTS)
        self._open_requests.add(account)
        self._account = account

    def close(self) -> None:
        self.leave()
        if self._account:
            self._open_requests.remove(self._account)
            self._account = None

    async def take(self) -> bool:
        """Returns whether it had to wait."""
        if self.is_taken or self.identity is None:
            return False
        waited = await self._places.acquire(self.identity)
        self.is_taken = True
        return waited

    def leave(self) -> None:
        if self.is_taken:
            self.is_taken = False
            self._places.release(self.identity)


def current_place() -> Place:
    """Outside a request, a place that nobody waits for."""
    place = current_borrower.get()
    return place if isinstance(place, Place) else Place(Slots(1), OpenRequests(1))
