"""Shares the pool's connections among requests, so that slow ones leave some for other people and for runs."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from threadgate.waiting import Slots


@dataclass(slots=True)
class Borrower:
    """One request. Runs, chores and the batches that serve many requests have none, and may use the whole pool."""

    # The tenant and the user, once they are known.
    identity: tuple[str, str] | None = None
    connections: int = 0


current_borrower: ContextVar[Borrower | None] = ContextVar("threadgate_borrower", default=None)


class PoolShares:
    """Of ten connections, one user's requests may hold two, one tenant's four, and all requests seven."""

    def __init__(self, pool_size: int) -> None:
        self._users, self._tenants, self._all = (Slots(max(1, pool_size * tenths // 10)) for tenths in (2, 4, 7))

    @asynccontextmanager
    async def holding_one(self) -> AsyncIterator[None]:
        borrower = current_borrower.get()
        # A request that has a connection may be waiting for this one, so it must not wait for itself.
        if borrower is None or borrower.identity is None or borrower.connections:
            yield
            return
        # In this order, so that nobody has more than their share in the line for the next.
        wanted = (self._users, borrower.identity), (self._tenants, borrower.identity[0]), (self._all, None)
        with ExitStack() as held:
            for slots, key in wanted:
                await slots.acquire(key)
                held.callback(slots.release, key)
            borrower.connections += 1
            try:
                yield
            finally:
                borrower.connections -= 1
