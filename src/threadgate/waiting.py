"""Small pieces for tasks that wait."""

import asyncio
import contextvars
import time
from collections import Counter
from collections.abc import Coroutine, Hashable
from typing import Any


class Signal:
    """Wakes whoever is waiting now. It keeps no state, so check your condition first."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[bool]] = set()

    def fire(self) -> None:
        for waiter in self._waiters:
            _resolve(waiter, True)

    async def wait(self, timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        timer = loop.call_later(timeout, _resolve, waiter, False)
        self._waiters.add(waiter)
        try:
            return await waiter
        finally:
            timer.cancel()
            self._waiters.discard(waiter)


class Slots:
    """A semaphore for each key, which is kept only while it is in use."""

    def __init__(self, each: int) -> None:
        self._each = each
        self._semaphores: dict[Hashable, asyncio.Semaphore] = {}
        self._claims: Counter[Hashable] = Counter()

    async def acquire(self, key: Hashable) -> bool:
        """Returns whether it had to wait."""
        if key not in self._semaphores:
            self._semaphores[key] = asyncio.Semaphore(self._each)
        self._claims[key] += 1
        crowded = self._claims[key] > self._each
        try:
            await self._semaphores[key].acquire()
        except BaseException:
            self._drop_claim(key)
            raise
        return crowded

    def release(self, key: Hashable) -> None:
        self._semaphores[key].release()
        self._drop_claim(key)

    def _drop_claim(self, key: Hashable) -> None:
        self._claims[key] -= 1
        if not self._claims[key]:
            self._claims.pop(key)
            del self._semaphores[key]


class Pacer:
    """Fires a signal at once, but past `burst` times in `seconds`, only that often for as long as the rush lasts."""

    __slots__ = ("_burst", "_count", "_rushing", "_seconds", "_signal", "_since")

    def __init__(self, signal: Signal, burst: int, seconds: float) -> None:
        self._signal, self._burst, self._seconds = signal, burst, seconds
        self._count, self._since, self._rushing = 0, 0.0, False

    def fire(self) -> None:
        if not self._rushing and (now := time.monotonic()) > self._since + self._seconds:
            self._count, self._since = 0, now
        self._count += 1
        if not self._rushing:
            self._signal.fire()
            if self._count >= self._burst:
                self._hold_back()

    def _hold_back(self) -> None:
        self._count, self._rushing = 0, True
        asyncio.get_running_loop().call_later(self._seconds, self._release)

    def _release(self) -> None:
        self._signal.fire()
        if self._count > 1:
            self._hold_back()
        else:
            self._rushing = False


class PollingPace:
    """Quick while polls find something and cost little, and slower the longer they have not."""

    _SHORTEST_SECONDS = 0.01

    def __init__(self, longest_seconds: float) -> None:
        self._longest, self._news_at = longest_seconds, float("-inf")

    def saw_news(self) -> None:
        self._news_at = time.monotonic()

    def pause_after(self, poll_started_at: float) -> float:
        now = time.monotonic()
        return min(self._longest, max(self._SHORTEST_SECONDS, (now - self._news_at) / 8, 4 * (now - poll_started_at)))


def _resolve(waiter: asyncio.Future[bool], fired: bool) -> None:
    if not waiter.done():
        waiter.set_result(fired)


def detached[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that does not inherit the log ids of the request that happened to start it."""
    return asyncio.create_task(work, context=contextvars.Context())


async def stop(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def on_loop[T](loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on this event loop, since a sync node may call from a loop of its own."""
    if asyncio.get_running_loop() is loop:
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
