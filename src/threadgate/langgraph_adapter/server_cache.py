"""The cache behind `langgraph_sdk.cache`, in the memory of this process. Each user has entries of their own.

The SDK and projects import it as `langgraph_api.cache`, from LangGraph's own server. That package may be missing, and
where it is installed, the import fails for want of that server's settings.
"""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple

import orjson
from cachetools import TLRUCache

MAX_CACHE_TTL = timedelta(hours=24)
_MAX_BYTES = 64 * 2**20
_ENTRY_OVERHEAD = 500
_NOT_GIVEN: Any = object()

type CacheStatus = Literal["miss", "fresh", "stale", "expired"]


class _Key(NamedTuple):
    scope: Hashable
    kind: Literal["plain", "swr"]
    name: str


class _Entry(NamedTuple):
    json: bytes
    stored_at: float
    lifetime: float
    size: int


_entries: TLRUCache[_Key, _Entry] = TLRUCache(
    _MAX_BYTES, lambda _, entry, now: now + entry.lifetime, getsizeof=lambda entry: entry.size
)
_loads: dict[_Key, asyncio.Task[bytes]] = {}
_lock = threading.RLock()  # a sync node may run an event loop of its own
_find_scope: Callable[[], Awaitable[Hashable]] | None = None


def serve_cache_in_process() -> None:
    """Call it before any of the project's code is imported."""
    sys.modules["langgraph_api.cache"] = sys.modules[__name__]


def scope_cache_by(find: Callable[[], Awaitable[Hashable]]) -> None:
    """`find` says whose entries the calling code sees. Call it before any user is served."""
    global _find_scope
    _find_scope = find


async def _scoped(kind: Literal["plain", "swr"], name: str) -> _Key:
    return _Key(await _find_scope() if _find_scope else None, kind, name)


async def cache_get(key: str) -> Any:
    entry = _read(await _scoped("plain", key))
    return orjson.loads(entry.json) if entry else None


async def cache_set(key: str, value: Any, ttl: timedelta | None = None) -> None:
    _write(await _scoped("plain", key), orjson.dumps(value), ttl if ttl and ttl > timedelta(0) else MAX_CACHE_TTL)


def _read(key: _Key) -> _Entry | None:
    with _lock:
        return _entries.get(key)


def _write(key: _Key, json: bytes, ttl: timedelta) -> None:
    size = len(key.name) + len(json) + _ENTRY_OVERHEAD
    with _lock:
        _entries.pop(key, None)
        if size <= _MAX_BYTES:
            _entries[key] = _Entry(json, time.monotonic(), min(ttl, MAX_CACHE_TTL).total_seconds(), size)


@dataclass(frozen=True)
class _Source:
    key: _Key
    loader: Callable[[], Awaitable[Any]]
    max_age: timedelta
    model: Any

    def encode(self, value: Any) -> bytes:
        return orjson.dumps(value.model_dump(mode="json") if self.model else value)

    def decode(self, json: bytes) -> Any:
        return self.model.model_validate(orjson.loads(json)) if self.model else orjson.loads(json)

    def store(self, json: bytes) -> None:
        with _lock:
            _loads.pop(self.key, None)
            _write(self.key, json, self.max_age)

    def load(self, *, anew: bool = False) -> asyncio.Task[bytes]:
        """Callers share a load that is under way."""
        with _lock:
            task = _loads.get(self.key)
            if anew or task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
                task = _loads[self.key] = asyncio.create_task(self._load())
                task.add_done_callback(partial(_load_ended, self.key))
            return task

    async def _load(self) -> bytes:
        json = self.encode(await self.loader())
        with _lock:
            if _loads.get(self.key) is asyncio.current_task():  # otherwise a later value has replaced this one
                self.store(json)
        return json


def _load_ended(key: _Key, task: asyncio.Task[bytes]) -> None:
    with _lock:
        if _loads.get(key) is task:
            del _loads[key]
    if not task.cancelled() and (error := task.exception()):
        # The key and the error's text may hold a credential.
        logging.getLogger(__name__).warning("A cache loader raised %s", type(error).__name__)


@dataclass
class SWRResult[T]:
    value: T
    status: CacheStatus
    _source: _Source = field(repr=False)

    async def mutate(self, value: T = _NOT_GIVEN) -> T:
        """Stores the value, or else what the loader now returns."""
        if value is _NOT_GIVEN:
            value = self._source.decode(await asyncio.shield(self._source.load(anew=True)))
        else:
            self._source.store(self._source.encode(value))
        self.value = value
        return value


async def swr[T](
    key: str,
    loader: Callable[[], Awaitable[T]],
    *,
    fresh_for: timedelta = timedelta(0),
    max_age: timedelta | None = None,
    model: type[T] | None = None,
) -> SWRResult[T]:
    """A value older than `fresh_for` is returned and loaded again behind the caller, and one past `max_age` is not."""
    max_age = MAX_CACHE_TTL if max_age is None else min(max_age, MAX_CACHE_TTL)
    if not max_age or not timedelta(0) <= min(fresh_for, MAX_CACHE_TTL) <= max_age:
        raise ValueError("max_age must be positive, and fresh_for between zero and max_age")
    source = _Source(await _scoped("swr", key), loader, max_age, model if hasattr(model, "model_validate") else None)
    entry = _read(source.key)
    if entry is None or (age := timedelta(seconds=time.monotonic() - entry.stored_at)) >= max_age:
        return SWRResult(source.decode(await asyncio.shield(source.load())), "expired" if entry else "miss", source)
    if age >= fresh_for:
        source.load()
    return SWRResult(source.decode(entry.json), "fresh" if age < fresh_for else "stale", source)
