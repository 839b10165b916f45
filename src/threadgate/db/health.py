"""Whether the database answers. The heartbeat finds out, so that requests can fail at once during an outage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from threadgate.logs import log

_HUNG_SECONDS = 3
# The first failure may be no more than one cut connection.
_FAILURES_OF_AN_OUTAGE = 2


class DatabaseHealth:
    """One thread probes, and any may read. A database that nobody probes, as in a command, counts as reachable."""

    def __init__(self) -> None:
        self._failures = 0
        self._probe_started: float | None = None

    @property
    def reachable(self) -> bool:
        started = self._probe_started
        is_hung = started is not None and time.monotonic() - started >= _HUNG_SECONDS
        return self._failures < _FAILURES_OF_AN_OUTAGE and not is_hung

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Judges the database by whether the statements inside fail or hang. Logs the start and end of an outage."""
        self._probe_started = time.monotonic()
        try:
            yield
        except psycopg.Error as error:
            self._failures += 1
            if self._failures == _FAILURES_OF_AN_OUTAGE:
                log.error("database_unreachable", error=str(error))
            raise
        else:
            if self._failures >= _FAILURES_OF_AN_OUTAGE:
                log.info("database_reachable")
            self._failures = 0
        finally:
            self._probe_started = None
