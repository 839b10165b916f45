"""Users of the gateway. They decode little, because they share its processors."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import click
import orjson

from benchmarks.rig import require
from threadgate.testing.process import GatewayProcess

_TOKEN_SECONDS = 24 * 3600


def said() -> dict[str, Any]:
    return {"messages": [{"type": "human", "content": f"Why {uuid.uuid4()}?"}]}


class User:
    def __init__(self, session: aiohttp.ClientSession, headers: dict[str, str]) -> None:
        self._session, self._headers = session, headers | {"Content-Type": "application/json"}

    async def open(self, method: str, path: str, body: Any = None) -> aiohttp.ClientResponse:
        data = None if body is None else orjson.dumps(body)
        return await self._session.request(method, path, data=data, headers=self._headers)

    async def send(self, method: str, path: str, body: Any = None) -> bytes:
        response = await self.open(method, path, body)
        content = await response.read()
        if not response.ok or content.lstrip().startswith(b'{"__error__"'):
            raise click.ClickException(f"{method} {path} answered {response.status}: {content[:300]!r}")
        return content

    async def json(self, method: str, path: str, body: Any = None) -> Any:
        return orjson.loads(await self.send(method, path, body))

    async def new_thread(self) -> str:
        return str((await self.json("POST", "/threads", {}))["thread_id"])

    async def run(self, thread_id: str, graph: str, given: Any) -> bytes:
        return await self.send("POST", f"/threads/{thread_id}/runs/wait", {"assistant_id": graph, "input": given})

    async def converse(self, turns: int, graph: str = "chat") -> str:
        thread_id = await self.new_thread()
        for _ in range(turns):
            await self.run(thread_id, graph, said())
        return thread_id

    async def stream(self, thread_id: str, graph: str, given: Any, mode: str) -> float:
        """Reads the whole run, and returns the seconds until the first event of that mode."""
        body, began = {"assistant_id": graph, "input": given, "stream_mode": [mode]}, time.perf_counter()
        response = await self.open("POST", f"/threads/{thread_id}/runs/stream", body)
        head, wanted = b"", f"event: {mode.removesuffix('-tuple')}".encode()
        while wanted not in head and (chunk := await response.content.readany()):
            head += chunk
        first = time.perf_counter() - began
        whole = head + await response.content.read()
        require(wanted in head and b"event: error" not in whole, f"A stream failed: {whole[-300:]!r}")
        return first


class Chat:
    """A user who starts a new thread after a few turns, so that a turn costs the same however long a benchmark is."""

    TURNS_PER_THREAD = 10

    def __init__(self, user: User) -> None:
        self._user, self._thread_id, self._turns = user, "", 0
        self.first_tokens: list[float] = []

    async def turn(self) -> None:
        await self._user.run(await self._thread(), "chat", said())

    async def streamed_turn(self) -> None:
        self.first_tokens.append(await self._user.stream(await self._thread(), "tokens", said(), "messages-tuple"))

    async def _thread(self) -> str:
        if self._turns % self.TURNS_PER_THREAD == 0:
            self._thread_id = await self._user.new_thread()
        self._turns += 1
        return self._thread_id


class Users:
    def __init__(self, gateway: GatewayProcess, session: aiohttp.ClientSession) -> None:
        self._gateway, self._session = gateway, session

    def one(self, name: str = "alice", tenant: str = "acme", **claims: Any) -> User:
        return User(self._session, self._gateway.headers(name, tenant, lifetime=_TOKEN_SECONDS, **claims))

    async def chats(self, count: int) -> list[Chat]:
        """Each has had a turn, so that connections are open and code is loaded."""
        chats = [Chat(self.one(f"user-{number}")) for number in range(count)]
        await asyncio.gather(*(chat.turn() for chat in chats))
        return chats


@asynccontextmanager
async def users_of(gateway: GatewayProcess) -> AsyncIterator[Users]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=300)
    async with aiohttp.ClientSession(gateway.url, connector=connector, timeout=timeout) as session:
        yield Users(gateway, session)
