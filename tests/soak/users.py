"""Users who behave as a careful frontend does: an Idempotency-Key on each POST, and Last-Event-ID on each rejoin."""

import asyncio
import random
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tests.helpers import events_of


@dataclass
class Progress:
    """Spreads the runs over the faults, so that every fault meets runs in flight."""

    runs: int
    faults: int
    runs_started: int = 0
    faults_done: int = 0

    async def take_turn(self):
        while self.faults_done < self.faults and self.runs_started >= self.runs * (self.faults_done + 1) / self.faults:
            await asyncio.sleep(0.05)
        self.runs_started += 1
        return self.runs_started <= self.runs


@dataclass
class Turn:
    user: str
    thread_id: str
    tag: str
    run_id: str | None = None
    events: list = field(default_factory=list)
    reconnects: int = -1


async def converse(replicas, progress, user):
    dice, turns = random.Random(user), []
    timeout = httpx.Timeout(7)  # past a heartbeat's interval, so only a frozen replica meets it
    async with httpx.AsyncClient(headers=replicas[0].headers(user, lifetime=10**5), timeout=timeout) as http:
        while True:
            thread_id = str(uuid.UUID(int=dice.getrandbits(128)))
            for _ in range(4):
                # One tab or two, which then race for the thread.
                tabs = [
                    Turn(user, thread_id, f"{user}-{len(turns) + tab}")
                    for tab in range(dice.randint(1, 2))
                    if await progress.take_turn()
                ]
                if not tabs:
                    return turns
                turns += tabs
                await asyncio.gather(*(_see_through(http, replicas, dice, turn) for turn in tabs))


async def _see_through(http, replicas, dice, turn):
    body = {
        "assistant_id": "steps",
        "input": {"tag": turn.tag, "log": [f"input:{turn.tag}"], "pause": dice.uniform(0, 1.5)},
        "stream_mode": ["updates", "custom"],
        "if_not_exists": "create",
    }
    while True:
        turn.reconnects += 1
        runs = f"{dice.choice(replicas).url}/threads/{turn.thread_id}/runs"
        with suppress(httpx.TransportError):
            if turn.run_id is None:
                await _read(
                    http.stream("POST", f"{runs}/stream", json=body, headers={"Idempotency-Key": turn.tag}), turn
                )
            else:
                run = await http.get(f"{runs}/{turn.run_id}")
                last_id = {"Last-Event-ID": str(turn.events[-1].id if turn.events else -1)}
                if _is_up(run):
                    whole = await _read(http.stream("GET", f"{runs}/{turn.run_id}/stream", headers=last_id), turn)
                    if whole and run.json()["status"] not in ("pending", "running"):
                        turn.reconnects -= 1  # the check that the run is over
                        return
                continue
        await asyncio.sleep(0.1)


def _is_up(response):
    assert response.status_code in (200, 503), f"{response.request.url}: {response.status_code}"
    return response.status_code == 200


async def _read(request, turn):
    async with request as response:
        if not _is_up(response):
            await asyncio.sleep(0.2)
            return False
        turn.run_id = response.headers["content-location"].rpartition("/")[2]
        unfinished = b""
        async for chunk in response.aiter_bytes():
            frames, _, unfinished = (unfinished + chunk).rpartition(b"\n\n")
            turn.events += events_of(httpx.Response(200, content=frames + b"\n\n"))
        return True
