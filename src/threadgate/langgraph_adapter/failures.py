"""Keeps the failure of an approved task whose node caught it and then paused.

LangGraph stores only results. When that node is entered again, it would run the failed task again, and nobody would
have approved a second try. So the task raises what it raised before.
"""

import asyncio
import contextlib
import functools
import sys
from typing import Any

import orjson

# The channel of a write that holds a task's id and its failure.
FAILURE = "__failure__"
_PLAIN_ONLY = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
_CANCEL_SECONDS = 1


def describe(error: BaseException) -> dict[str, Any]:
    """An error's classes, its arguments, and those of its attributes that are plain data."""
    return {
        "cancelled": isinstance(error, asyncio.CancelledError),
        "classes": [[one.__module__, one.__qualname__] for one in type(error).__mro__],
        "args": [one if _is_plain(one) else ascii(one) for one in error.args],
        "attributes": {name: value for name, value in vars(error).items() if _is_plain(value)},
    }


def rebuild(failure: dict[str, Any]) -> Exception:
    """The nearest class that can be made. A stored row must not run code, so nothing is imported or initialised."""
    if failure["cancelled"]:
        return TimeoutError("This task was cancelled before its node paused.")
    for module, name in failure["classes"]:
        with contextlib.suppress(KeyError, TypeError):
            found: Any = functools.reduce(lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module])
            if issubclass(found, Exception):
                error: Exception = found.__new__(found, *failure["args"])
                error.args = tuple(failure["args"])
                vars(error).update(failure["attributes"])
                return error
    return Exception(*failure["args"])


async def rebuild_in_time(failure: dict[str, Any]) -> Exception:
    """Rebuild the exception of a stored failure.

    A cancelled task first waits to be cancelled again, so that the failure of its sibling is the one that counts.
    """
    if failure["cancelled"]:
        await asyncio.sleep(_CANCEL_SECONDS)
    return rebuild(failure)


def _is_plain(value: Any) -> bool:
    try:
        orjson.dumps(value, option=_PLAIN_ONLY)
    except TypeError:
        return False
    return True
