"""Decides from the environment whether to send traces. OpenTelemetry's SDK is imported only then."""

import os
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from threadgate.errors import StartupError

if TYPE_CHECKING:
    from threadgate.observability.spans import Spans

_OR_TURN_OFF = "or set OTEL_TRACES_EXPORTER=none."


@cache
def open_tracing() -> Spans | None:
    """Returns the process's one span exporter, or None if tracing is off."""
    name, endpoint = _exporter_variable("ENDPOINT")
    exporters = [one.strip() for one in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")]
    if not endpoint or "otlp" not in exporters or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if not _is_http(endpoint):
        raise StartupError(f"{name} must be an http:// or https:// URL, such as http://collector:4318.")
    protocol_name, protocol = _exporter_variable("PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise StartupError(
            f"{protocol_name} is {protocol}, but traces are sent as http/protobuf. Use that, usually on port 4318,"
            f" {_OR_TURN_OFF}"
        )
    try:
        from threadgate.observability.spans import Spans
    except ImportError:
        raise StartupError(
            f"{name} asks for traces. Install threadgate with its `otel` extra, {_OR_TURN_OFF}"
        ) from None
    try:
        return Spans()
    except ValueError as error:
        raise StartupError(f"An OTEL_* variable is wrong: {error}") from None


def _exporter_variable(suffix: str) -> tuple[str, str]:
    name = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    name = name if os.environ.get(name) else f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, os.environ.get(name, "").strip()


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
