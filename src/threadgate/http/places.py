"""Limits how many requests of one user a replica works on at once, and so the memory that they hold.

A request keeps its place from before its body is read until its response has left. The user's other requests wait.
"""

from collections.abc import Callable

from starlette.types import Scope

from threadgate.db.shares import Borrower, current_borrower
from threadgate.waiting import Slots

_SMALL_BODY_BYTES = 512 * 1024
_LIGHT_ENDPOINTS: set[Callable[..., object]] = set()


def light[Endpoint: Callable[..., object]](endpoint: Endpoint) -> Endpoint:
    """Marks a route that holds little more than its body. It needs a place only if that is large."""
    _LIGHT_ENDPOINTS.add(endpoint)
    return endpoint


def needs_place(endpoint: Callable[..., object], scope: Scope) -> bool:
    return endpoint not in _LIGHT_ENDPOINTS or any(
        name == b"transfer-encoding" or (name == b"content-length" and int(value) > _SMALL_BODY_BYTES)
        for name, value in scope["headers"]
    )


class Place(Borrower):
    """One request's claim on the places of its user. It is also what the request borrows connections as."""

    def __init__(self, places: Slots) -> None:
        super().__init__()
        self._places, self.is_held = places, False

    async def take(self) -> bool:
        """Returns whether it had to wait."""
        if self.is_held or self.identity is None:
            return False
        waited = await self._places.acquire(self.identity)
        self.is_held = True
        return waited

    def leave(self) -> None:
        if self.is_held:
            self.is_held = False
            self._places.release(self.identity)


def current_place() -> Place:
    """Outside a request, a place that nobody waits for."""
    place = current_borrower.get()
    return place if isinstance(place, Place) else Place(Slots(1))
