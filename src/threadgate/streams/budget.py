"""Limits the bytes of large events that one user's streams hold at once, since a stalled reader keeps its event."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from threadgate.auth.caller import Caller
from threadgate.waiting import Signal

# Frames up to this size are sent without asking.
FREE_BYTES = 64 * 1024
# Frames above this size have a budget of their own, so that one of them cannot hold up ordinary ones.
_HUGE_BYTES = 512 * 1024
_USER_BYTES = 24 * 1024 * 1024


class SendBudget:
    def __init__(self) -> None:
        self.released = Signal()
        self._held: Counter[tuple[str, str, bool]] = Counter()

    def has_room(self, caller: Caller, size: int) -> bool:
        """Whether the user's budget takes `size` more bytes. An event larger than the whole budget goes alone."""
        held = self._held[_account(caller, size)] if size else 0
        return not held or held + size <= _USER_BYTES

    @contextmanager
    def holding(self, caller: Caller, size: int) -> Iterator[None]:
        share = Counter({_account(caller, size): size})
        self._held += share
        try:
            yield
        finally:
            self._held -= share
            self.released.fire()


def _account(caller: Caller, size: int) -> tuple[str, str, bool]:
    return caller.tenant_id, caller.user_id, size > _HUGE_BYTES
