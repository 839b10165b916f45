"""Group commit: while one statement is in flight, whatever arrives forms the next."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from threadgate.db.run_requests import active_guard
from threadgate.errors import Unavailable
from threadgate.waiting import detached

# Under load, letting the loop go round again makes for fewer, fuller statements. It costs an idle loop nothing.
_GATHERING_PASSES = 2
_MAX_ITEMS = 256
_MAX_BYTES = 16 * 1024 * 1024


class Batcher[Item, Result]:
    """`send` takes items in the order of their arrival and returns one result for each."""

    def __init__(self, send: Callable[[Sequence[Item]], Awaitable[Sequence[Result]]]) -> None:
        self._send = send
        self._queue: deque[tuple[Item, int, asyncio.Future[Result]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queue.append((item, size, future))
        if self._sender is None:
            self._sender = detached(self._drain())
        return future

    async def write(self, item: Item, size: int = 0) -> Result:
        """Sends an item that writes. A graph's own request goes alone: a batch would not check that its run lasts."""
        return (await self._send([item]))[0] if active_guard() else await self.submit(item, size)

    async def _drain(self) -> None:
        try:
            while self._queue:
                batch: list[tuple[Item, asyncio.Future[Result]]] = []
                total = 0
                while self._queue and len(batch) < _MAX_ITEMS and total < _MAX_BYTES:
                    item, size, future = self._queue.popleft()
                    batch.append((item, future))
                    total += size
                await self._settle(batch)
                for _ in range(_GATHERING_PASSES if len(batch) > 1 else 0):
                    await asyncio.sleep(0)
        finally:
            self._sender = None

    async def _settle(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._send([item for item, _ in batch])
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                for entry in batch:  # one item's fault must not fail its neighbours
                    await self._settle([entry])
                return
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)


def in_order(rows: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any] | None]:
    """Match rows to items by their `number` column, which counts from 1. An item may have no row."""
    found = {row["number"]: row for row in rows}
    return [found.get(number) for number in range(1, count + 1)]
