"""Clients are never told why a graph failed, so a failed test shows what its gateways logged."""

import json
from collections.abc import Generator

import pytest

from threadgate.testing.process import GatewayProcess

_MOST_LINES = 20


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    fixtures = getattr(item, "funcargs", {}).values()
    offsets = {one: one.log_file.stat().st_size for one in fixtures if isinstance(one, GatewayProcess)}
    try:
        return (yield)
    except BaseException:
        for process, offset in offsets.items():
            lines = process.log_file.read_bytes()[offset:].splitlines() if process.log_file.exists() else []
            notable = [text for line in lines if (text := _notable(line))]
            item.add_report_section("call", "gateway log", "\n".join(notable[-_MOST_LINES:]))
        raise


def _notable(line: bytes) -> str | None:
    """Warnings, errors, and whatever the graph printed."""
    try:
        fields = dict(json.loads(line))
    except ValueError, TypeError:
        return line.decode(errors="replace")
    if fields.get("level") in ("debug", "info") and fields.get("logger") != "stdout":
        return None
    traceback = fields.pop("exception", "")
    return f"{json.dumps({name: value for name, value in fields.items() if value is not None})}\n{traceback}".rstrip()
