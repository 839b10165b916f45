"""Keeps one tenant's flood of runs from filling the event loop that all tenants share."""

import asyncio
import time
from collections import deque

from threadgate.waiting import detached

# A flood is most of the latest runs, close together. Alone on the replica, a tenant is never held back.
_LATEST_RUNS, _FLOOD_RUNS = 16, 11
_FLOOD_SECONDS = 0.5
_COMPANY_SECONDS = 30
# Another tenant's run has the loop to itself for this long, which is enough to reach its first model call.
_HEAD_START_SECONDS = 0.008
_GLANCE_SECONDS = 0.001
_LONGEST_GAP_SECONDS = 0.02


class Turnstile:
    """A tenant that floods starts its runs one by one, in the loop's idle moments, and at least 50 a second."""

    def __init__(self) -> None:
        self._latest: deque[str] = deque(maxlen=_LATEST_RUNS)
        self._times: deque[float] = deque(maxlen=_LATEST_RUNS)
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._keeper: asyncio.Task[None] | None = None
        self._flooder: str | None = None
        self._company_at = self._others_at = self._passed_at = float("-inf")

    async def enter(self, tenant_id: str) -> None:
        now = time.monotonic()
        if self._latest and self._latest[-1] != tenant_id:
            self._company_at = now
        self._latest.append(tenant_id)
        self._times.append(now)
        if not self._is_flooding(tenant_id, now):
            if tenant_id != self._flooder:
                self._others_at = now
        elif not self._waiting and now > self._passed_at + _LONGEST_GAP_SECONDS:
            self._flooder, self._passed_at = tenant_id, now
        else:
            self._flooder = tenant_id
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            self._keeper = self._keeper or detached(self._let_through())
            await turn

    def _is_flooding(self, tenant_id: str, now: float) -> bool:
        own = self._latest.count(tenant_id)
        if self._waiting and tenant_id == self._flooder:
            return own >= _LATEST_RUNS / 2 and now < self._company_at + _COMPANY_SECONDS
        return own >= _FLOOD_RUNS and now < min(self._times[0] + _FLOOD_SECONDS, self._company_at + _COMPANY_SECONDS)

    async def _let_through(self) -> None:
        while self._waiting:
            began, cpu = time.monotonic(), time.thread_time()
            await asyncio.sleep(_GLANCE_SECONDS)
            now = time.monotonic()
            idle = time.thread_time() - cpu < (now - began) / 3 and now > self._others_at + _HEAD_START_SECONDS
            if idle or now > self._passed_at + _LONGEST_GAP_SECONDS:
                self._passed_at = now
                if not (turn := self._waiting.popleft()).done():
                    turn.set_result(None)
        self._keeper = None
