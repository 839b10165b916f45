"""Routes structlog, logging, warnings and print() into one stream of lines."""

import functools
import io
import logging
import site
import sys
import sysconfig
import threading
from datetime import UTC, datetime
from typing import Any, BinaryIO

import orjson
import structlog
from structlog.processors import CallsiteParameter, CallsiteParameterAdder
from structlog.typing import EventDict, FilteringBoundLogger

from threadgate.encoding import dumps
from threadgate.logs.daemons import may_hold_anyones_config, without_data
from threadgate.logs.ids import Ids, current_ids
from threadgate.logs.quotes import outline_of, traceback_of, without_quoted_input

_LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# In the gateway's own lines, only these fields can hold text that it did not write. A client must not be able to
# blank the others by sending their values as its config.
_FREE_TEXT = ("exception", "detail")
# A graph names its other fields itself, and may take the names from a config.
_FIXED_NAMES = ("event", "logger", "source", "exception")
_UNCAUGHT = "uncaught_exception"
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_add_pathname = CallsiteParameterAdder([CallsiteParameter.PATHNAME], additional_ignores=[__name__])


class _Output:
    def __init__(self) -> None:
        self.file: BinaryIO | None = None
        self.level = _LEVELS["info"]
        self.console: structlog.dev.ConsoleRenderer | None = None
        self._lock = threading.RLock()

    def write(
        self, level: str, fields: EventDict, *, own: bool = False, record: logging.LogRecord | None = None
    ) -> None:
        if _LEVELS.get(level, 20) < self.level:
            return
        ids: Ids = fields.pop("_ids", None) or current_ids()
        error = _error_of(fields.pop("exc_info", None))
        if (not own or fields["event"] == _UNCAUGHT) and not ids.tenant_id and may_hold_anyones_config():
            fields = without_data(fields, record.msg if record else fields.get("event"))
            fields |= {"source": f"{record.pathname}:{record.lineno}"} if record else {}
            fields, error = fields | ({"exception": outline_of(error)} if error else {}), None
        for name in _FREE_TEXT if own else fields.keys() - {"logger"}:
            if name in fields:
                fields[name] = _cleaned(fields[name], ids, error)
        if ids.private and not own:
            fields = {name if name in _FIXED_NAMES else ids.private.removed_from(name): fields[name] for name in fields}
        if error:
            text = traceback_of(error)
            fields["exception"] = ids.private.removed_from(text, "") or outline_of(error) if ids.private else text
        # The ids come last, so that a node's own fields cannot replace them.
        line = {"timestamp": datetime.now(UTC), "level": level, "event": None, **fields, **ids.fields()}
        if self.console:
            shown = {key: value for key, value in line.items() if value is not None}
            data = self.console(None, level, shown | {"timestamp": f"{datetime.now():%H:%M:%S}"}).encode(
                errors="replace"
            )
        else:
            data = dumps(line)
        with self._lock:
            file = self.file or sys.stdout.buffer
            file.write(data + b"\n")
            file.flush()


_output = _Output()


def _error_of(exc_info: Any) -> BaseException | None:
    if exc_info is None or isinstance(exc_info, BaseException):
        return exc_info
    return (exc_info if isinstance(exc_info, tuple) else sys.exc_info())[1] if exc_info else None


def _cleaned(value: Any, ids: Ids, error: BaseException | None) -> Any:
    if not isinstance(value, str):
        value = orjson.loads(dumps(value, bytes_as_text=True))  # base64 would hide a private value from the search
    value = without_quoted_input(value, error)
    return ids.private.removed_from(value) if ids.private else value


def _write_event(_: Any, method: str, fields: EventDict, *, own: bool = False) -> EventDict:
    _output.write({"exception": "error", "warn": "warning", "fatal": "critical"}.get(method, method), fields, own=own)
    raise structlog.DropEvent


# Built apart from structlog's global configuration, which a graph's module may replace.
log: FilteringBoundLogger = structlog.wrap_logger(
    structlog.ReturnLogger(),
    processors=[functools.partial(_write_event, own=True)],
    wrapper_class=structlog.make_filtering_bound_logger(0),
).bind()


def _drop_library_debug(logger: Any, method: str, fields: EventDict) -> EventDict:
    if method == "debug" and _add_pathname(logger, method, {})["pathname"].startswith(LIBRARY_FOLDERS):
        raise structlog.DropEvent
    return fields


def _has_own_level(logger: logging.Logger) -> bool:
    return logger.parent is not None and (logger.level != logging.NOTSET or _has_own_level(logger.parent))


class _Handler(logging.Handler):
    def filter(self, record: logging.LogRecord) -> bool:
        """Libraries log whole prompts at the debug level, so such a line must have been asked for by its logger."""
        if record.levelno >= logging.INFO or not record.pathname.startswith(LIBRARY_FOLDERS):
            return True
        return _has_own_level(logging.getLogger(record.name))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {key: value for key, value in vars(record).items() if key not in _RECORD_ATTRIBUTES}
            fields |= {"event": record.getMessage(), "logger": record.name, "exc_info": record.exc_info}
            _output.write(record.levelname.lower(), fields, record=record)
        except Exception:
            self.handleError(record)


class _Printed(io.TextIOBase):
    """Stands in for sys.stdout or sys.stderr: each printed line becomes a log line."""

    encoding = "utf-8"

    def __init__(self, name: str, level: str, descriptor: int) -> None:
        self.name, self._level, self._descriptor = name, level, descriptor
        self._unfinished = ""
        self._ids = Ids()
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            ids = current_ids()
            if ids is not self._ids:
                self.flush()  # half a line must not be finished under another user's ids
                self._ids = ids
            lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
            if newline:
                self._log(lines)
        return len(text)

    def flush(self) -> None:
        with self._lock:
            text, self._unfinished = self._unfinished, ""
            self._log(text)

    def fileno(self) -> int:
        return self._descriptor

    def _log(self, text: str) -> None:
        if text.strip():
            _output.write(self._level, {"event": text, "logger": self.name, "_ids": self._ids})


def capture_all_output(level: str = "info", *, for_people: bool = False) -> None:
    """Take over the process's output. Calling it again undoes what a graph's module did to logging on import."""
    if _output.file is None:
        _output.file = sys.stdout.buffer
        sys.stdout = _Printed("stdout", "info", 1)
        sys.stderr = _Printed("stderr", "warning", 2)
    _output.level = _LEVELS[level]
    _output.console = structlog.dev.ConsoleRenderer(sort_keys=False) if for_people else None
    logging.basicConfig(handlers=[_Handler()], level=level.upper(), force=True)
    logging.captureWarnings(True)
    # Its request lines carry whole URLs, and some model providers put their key in the URL.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    logging.getLogger("httpx2").setLevel(logging.WARNING)
    structlog.configure(
        processors=[_drop_library_debug, structlog.contextvars.merge_contextvars, _write_event],
        wrapper_class=structlog.make_filtering_bound_logger(_output.level),
        logger_factory=structlog.ReturnLoggerFactory(),
    )
    sys.excepthook = lambda _kind, error, _trace: log.critical(_UNCAUGHT, exc_info=error)
    threading.excepthook = lambda failure: log.error(_UNCAUGHT, exc_info=failure.exc_value)
