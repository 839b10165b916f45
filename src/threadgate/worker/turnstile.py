"""Keeps tenants' floods of runs from filling the event loop that all tenants share."""

import asyncio
import math
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from threadgate.waiting import detached

# Runs that start within about this time count as starting at once.
_MOMENT_SECONDS = 0.02
# How quickly a tenant's peak is forgotten while it goes on at a lower pace.
_PEAK_SECONDS = 1
# A tenant floods if its peak is over this many runs at once, and this many times another tenant's.
_FLOOD_RUNS, _FLOOD_RATIO = 4, 3
_COMPANY_SECONDS = 30
# Another tenant's run has the loop to itself for this long, which is enough to reach its first model call.
_HEAD_START_SECONDS = 0.008
_GLANCE_SECONDS = 0.001
_LONGEST_GAP_SECONDS = 0.02


@dataclass(slots=True)
class _Pressure:
    """How many runs a tenant wants to start at once. A rate would not do: a flood that is held back has a low one."""

    seen_at: float
    recent: float = 0
    waiting: int = 0
    peak: float = 0
    # Its runs that wait, by user, in the order of the users' turns.
    lines: OrderedDict[str, deque[asyncio.Future[None]]] = field(default_factory=OrderedDict)

    def add_run(self, now: float) -> None:
        since, self.seen_at = now - self.seen_at, now
        self.recent = self.recent * math.exp(-since / _MOMENT_SECONDS) + 1
        self.peak = max(self.peak * math.exp(-since / _PEAK_SECONDS), self.recent, self.waiting + 1)


class Turnstile:
    """Tenants that flood take turns to start one run, in the loop's idle moments, and at least 50 a second in all.

    Tenants of about one size are never held back, and nor is a tenant that is alone.
    """

    def __init__(self) -> None:
        # Those that have started a run lately, with the latest last.
        self._tenants: OrderedDict[str, _Pressure] = OrderedDict()
        self._held: deque[_Pressure] = deque()
        self._keeper: asyncio.Task[None] | None = None
        self._others_at = self._passed_at = float("-inf")

    async def enter(self, tenant_id: str, user_id: str) -> None:
        now = time.monotonic()
        tenant = self._note_run(tenant_id, now)
        if not self._is_flooding(tenant):
            self._others_at = now
        elif not self._held and now > self._passed_at + _LONGEST_GAP_SECONDS:
            self._passed_at = now
        else:
            if not tenant.waiting:
                self._held.append(tenant)
            tenant.waiting += 1
            tenant.lines.setdefault(user_id, deque()).append(turn := asyncio.get_running_loop().create_future())
            self._keeper = self._keeper or detached(self._let_through())
            await turn

    def _note_run(self, tenant_id: str, now: float) -> _Pressure:
        tenant = self._tenants[tenant_id] = self._tenants.get(tenant_id) or _Pressure(now)
        self._tenants.move_to_end(tenant_id)
        tenant.add_run(now)
        while next(iter(self._tenants.values())).seen_at < now - _COMPANY_SECONDS:
            self._tenants.popitem(last=False)
        return tenant

    def _is_flooding(self, tenant: _Pressure) -> bool:
        return tenant.peak > _FLOOD_RUNS and any(
            tenant.peak > _FLOOD_RATIO * one.peak for one in self._tenants.values()
        )

    async def _let_through(self) -> None:
        while self._held:
            began, cpu = time.monotonic(), time.thread_time()
            await asyncio.sleep(_GLANCE_SECONDS)
            now = time.monotonic()
            idle = time.thread_time() - cpu < (now - began) / 3 and now > self._others_at + _HEAD_START_SECONDS
            if idle or now > self._passed_at + _LONGEST_GAP_SECONDS:
                self._passed_at = now
                if not (turn := self._next_turn()).done():
                    turn.set_result(None)
        self._keeper = None

    def _next_turn(self) -> asyncio.Future[None]:
        tenant = self._held.popleft()
        user_id, line = tenant.lines.popitem(last=False)
        turn = line.popleft()
        tenant.waiting -= 1
        if line:
            tenant.lines[user_id] = line
        if tenant.waiting:
            self._held.append(tenant)
        return turn
