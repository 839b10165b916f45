"""Takes out what the errors of Pydantic, LangChain and LangGraph quote of a state, which is a user's conversation."""

import re
import traceback
from collections.abc import Iterator
from typing import Any

from threadgate.logs.private import REDACTED, WITHHELD

# Found in text and not by the error's class, because code often puts one error's message into another, or logs it.
_AROUND_PYDANTIC_INPUT = ((", input_value=", ", input_type="), ("Input tag '", "' found using "))
# These errors' messages are the value that was refused, and then a link that ends in the code.
_QUOTING_CODE = re.compile(r"/errors/(MESSAGE_COERCION_FAILURE|OUTPUT_PARSING_FAILURE|INVALID_GRAPH_NODE_RETURN_VALUE)")
# Cleaning and formatting run on the event loop, and a client's input can make a message as long as it likes.
_LONGEST_TEXT = 200_000


def without_quoted_input(value: Any, error: BaseException | None = None) -> Any:
    """A copy of a JSON value. `error` is the one that it is logged with, if any."""
    if isinstance(value, dict):
        return {key: without_quoted_input(item, error) for key, item in value.items()}
    if isinstance(value, list):
        return [without_quoted_input(item, error) for item in value]
    if not isinstance(value, str) or not ("input_value=" in value or "/errors/" in value):
        return value
    if len(value) > _LONGEST_TEXT:
        return WITHHELD
    if error and _QUOTING_CODE.search(message := str(error)):
        value = value.replace(message, _without_refused_value(message))
    return _without_pydantic_input(_without_refused_value(value))


def traceback_of(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    reports = list(_with_causes(report))
    if sum(len(str(one)) for one in reports) > _LONGEST_TEXT:
        return outline_of(error)
    for one in reports:
        # Before formatting, which puts a margin into the messages of an exception group.
        vars(one)["_str"] = _without_refused_value(str(one))
    return str(without_quoted_input("".join(report.format())))


def outline_of(error: BaseException) -> str:
    """A traceback with no message."""
    return "".join([*traceback.format_tb(error.__traceback__), f"{type(error).__name__}: {WITHHELD}\n"])


def _without_refused_value(text: str) -> str:
    """Redact the value that a validation error quotes.

    Nothing marks where the value begins, so all that comes before the link goes.
    """
    *quoted, rest = _QUOTING_CODE.split(text)
    return f"{quoted[-1]} {REDACTED}{rest.rstrip()}" if quoted else text


def _without_pydantic_input(text: str) -> str:
    for before, after in _AROUND_PYDANTIC_INPUT:
        parts, done = [], 0
        while (start := text.find(before, done)) >= 0 and (end := text.find(after, start + len(before))) >= 0:
            parts += [text[done:start], before, REDACTED]
            done = end
        text = "".join(parts) + text[done:]
    return text


def _with_causes(report: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    waiting = [report]
    while waiting:
        one = waiting.pop()
        yield one
        waiting += [other for other in (one.__cause__, one.__context__, *(one.exceptions or ())) if other]
