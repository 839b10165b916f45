"""A graph's node cache, as one user sees it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.cache.base import BaseCache, FullKey, Namespace

from threadgate.langgraph_adapter.door import Door

Entries = Mapping[FullKey, tuple[Any, int | None]]


class ScopedCache(BaseCache[Any]):
    """LangGraph keys a result by the node's input alone, although the node may have read its user's memory."""

    def __init__(self, cache: BaseCache[Any], door: Door) -> None:
        self._cache, self._door = cache, door

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        if keys and self._door.cache_scope is None:
            self._door.find_cache_scope_blocking()
        asked = {self._scoped(key): key for key in keys}
        return {asked[key]: value for key, value in self._cache.get(list(asked)).items()}

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        if keys and self._door.cache_scope is None:
            await self._door.find_cache_scope()
        asked = {self._scoped(key): key for key in keys}
        return {asked[key]: value for key, value in (await self._cache.aget(list(asked))).items()}

    def set(self, pairs: Entries) -> None:
        if self._door.cache_scope and not self._door.is_gated():
            self._cache.set({self._scoped(key): entry for key, entry in pairs.items()})

    async def aset(self, pairs: Entries) -> None:
        if self._door.cache_scope and not self._door.is_gated():
            await self._cache.aset({self._scoped(key): entry for key, entry in pairs.items()})

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self._cache.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self._cache.aclear(namespaces)

    def _scoped(self, key: FullKey) -> FullKey:
        namespace, name = key
        return namespace, hashlib.sha256(ascii((self._door.cache_scope, name)).encode()).hexdigest()[:32]
