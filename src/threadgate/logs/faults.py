"""Errors of the gateway itself, which are logged and counted so that an operator can be alerted."""

from enum import StrEnum, auto
from typing import Any, Literal

from prometheus_client import Counter

from threadgate.logs.output import log
from threadgate.logs.registry import REGISTRY


class Fault(StrEnum):
    """Each value is the name of the log line, and the `event` label of the counter."""

    ARCHIVE_UNAVAILABLE = auto()
    AUDIT_ENTRY_LOST = auto()
    CHORE_FAILED = auto()
    COMPACTION_FAILED = auto()
    DISPATCH_FAILED = auto()
    GAUGES_FAILED = auto()
    REQUEST_FAILED = auto()
    RUN_NOT_RECORDED = auto()
    SIGNING_KEYS_UNAVAILABLE = auto()


_FAULTS = Counter(
    "threadgate_internal_errors_total",
    "Errors of the gateway itself, by the name of their log line.",
    ["event"],
    registry=REGISTRY,
)
# Made in advance, because Prometheus sees no increase in a series that begins at 1.
_SERIES = {fault: _FAULTS.labels(fault.value) for fault in Fault}


def report_fault(fault: Fault, *, level: Literal["warning", "error"] = "error", **fields: Any) -> None:
    """Counts a fault, and logs it with these fields. `exc_info=True` adds the exception that is being handled."""
    _SERIES[fault].inc()
    (log.error if level == "error" else log.warning)(fault.value, **fields)
