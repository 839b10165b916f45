"""Background chores. Each is one bounded pass that returns how much it did; this loop supplies the timing."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from threadgate.errors import Unavailable
from threadgate.logs.faults import Fault, report_fault

Chore = Callable[[], Awaitable[int]]


async def repeat(name: str, chore: Chore, every_seconds: float) -> None:
    while True:
        await asyncio.sleep(every_seconds * random.uniform(0.75, 1))  # replicas drift apart
        try:
            while await chore():
                await asyncio.sleep(0.05)
        except Unavailable:
            continue
        except Exception:
            report_fault(Fault.CHORE_FAILED, exc_info=True, chore=name)
