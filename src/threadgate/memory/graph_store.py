"""The store that a graph gets. Libraries such as LangMem keep the first one that they see, and use it in later runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from langgraph.store.base import BaseStore, Op, Result

from threadgate.memory.store import ScopedStore

_current: ContextVar[GraphStore | None] = ContextVar("threadgate_store", default=None)


def store_in_use() -> GraphStore | None:
    return _current.get()


class GraphStore(BaseStore):
    """One user's memory, for one use of a graph. Kept and called from a later use, it serves that one's user."""

    supports_ttl = True

    def __init__(self, scoped: ScopedStore) -> None:
        self._scoped, self.ttl_config = scoped, scoped.ttl_config
        self._is_live, self._is_kept = True, False

    @contextmanager
    def in_use(self) -> Iterator[GraphStore]:
        token = _current.set(self)
        try:
            yield self
        finally:
            self._is_live = False
            _current.reset(token)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._for_caller().batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._for_caller().abatch(ops)

    def _for_caller(self) -> ScopedStore:
        here = _current.get()
        if here is self:
            return self._scoped
        same_user = here is not None and here._scoped.owner == self._scoped.owner
        if here and (self._is_kept or (here._is_live and (same_user or not self._is_live))):
            self._is_kept = True
            return here._scoped
        # A thread with no context, or a long-lived task that an earlier run started, has been handed this store.
        if same_user or (self._is_live and not self._is_kept and not (here and here._is_live)):
            return self._scoped
        raise PermissionError("This store was kept from another run, and its user is in doubt. Call get_store() anew.")
