"""Lines from a library's daemon threads, which work for everyone, so that any run's config may be in their text."""

import sys
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

from threadgate.logs.ids import bound_ids
from threadgate.logs.private import WITHHELD, PrivateValues

_MARK = "threadgate_shared"


def mark_as_shared(thread: threading.Thread) -> None:
    vars(thread)[_MARK] = True


def may_hold_anyones_config() -> bool:
    return PrivateValues.any_seen and bound_ids() is None and _MARK in vars(threading.current_thread())


def without_data(fields: Mapping[str, Any], template: Any) -> dict[str, Any]:
    """Keeps the logger, and the message before it is filled in if that is a literal of the code that is logging."""
    frame: FrameType | None = sys._getframe()
    while frame and not (isinstance(template, str) and any(template is one for one in frame.f_code.co_consts)):
        frame = frame.f_back
    return {"event": template if frame else WITHHELD, "logger": fields.get("logger")}
