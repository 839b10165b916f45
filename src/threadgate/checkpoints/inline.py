"""Which values a checkpoint keeps in its own row, and not as blobs."""

import math
from typing import Any

# Every checkpoint repeats what is inline.
_MOST_CHARACTERS = 1024


def is_inline(value: Any) -> bool:
    """Whether the value is short, and comes back from jsonb exactly as it went in."""
    kind = type(value)
    if kind is str:
        return len(value) <= _MOST_CHARACTERS and "\x00" not in value and (value.isascii() or not _has_surrogate(value))
    if kind is float:
        return bool(abs(value) < 1e15 and (value != 0 or math.copysign(1, value) > 0))
    return value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63)


def _has_surrogate(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
