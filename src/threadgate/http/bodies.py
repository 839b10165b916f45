"""Reads a JSON body within the limits, and refuses values that could not be stored as they were sent."""

import asyncio
import json
import math
import sys
from typing import Any

from starlette.requests import ClientDisconnect, Request

from threadgate.encoding import INTEGER_RANGE
from threadgate.errors import BodyTooLarge, InvalidRequest
from threadgate.http.limits import RequestLimits

# A larger body is parsed on a thread, so that other requests get their turns meanwhile.
_LARGE_BYTES = 256 * 1024
_STRING_HEADER_BYTES = sys.getsizeof("\U0001f600")


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"The request body is over the limit of {max_bytes} bytes."
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise BodyTooLarge(too_large)
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > max_bytes:
                raise BodyTooLarge(too_large)
            chunks.append(chunk)
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the body was complete.") from None
    return b"".join(chunks)


async def parse_body(body: bytes, limits: RequestLimits) -> Any:
    if len(body) > _LARGE_BYTES:
        return await asyncio.to_thread(_parse, body, limits)
    return _parse(body, limits)


class _BadValue(Exception):
    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, list[str]()


def _parse(body: bytes, limits: RequestLimits) -> Any:
    max_depth, max_values = limits.json_depth, limits.json_values
    # Not orjson, which turns a large integer into a float without a word.
    try:
        if len(body) > max_values and _has_more_values(body, max_values):
            raise BodyTooLarge(f"The request body is over the limit of {max_values} JSON values and keys.")
        value = json.loads(body)
    except RecursionError:
        raise InvalidRequest(f"The body is nested more than {max_depth} levels deep.") from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    try:
        wide_bytes = _check(value, max_depth)
    except _BadValue as bad:
        field = ".".join(bad.path[::-1][:8]).encode(errors="replace").decode()[:200] or "The body"
        raise InvalidRequest(f"{field} {bad.problem.format(max_depth)}.") from None
    if wide_bytes > 2 * limits.body_bytes:
        raise BodyTooLarge(
            f"The body's text would take over {2 * limits.body_bytes} bytes of memory. A string that has an emoji, or"
            " another character above U+FFFF, takes four bytes for each of its characters."
        )
    return value


def _has_more_values(body: bytes, most: int) -> bool:
    """Counts without parsing, because a value of two bytes takes a hundred once it is parsed."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding).encode()
    # Each value or key but the first follows one of these marks. Without its escapes, a string has no quote inside.
    marks = b",:[{"
    if sum(map(body.count, marks)) < most:
        return False
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * most)
    if len(pieces) > 2 * most:
        return True
    outline = b"0".join(pieces[::2]).translate(None, b" \t\r\n")
    return sum(map(outline.count, marks)) - outline.count(b"[]") - outline.count(b"{}") >= most


def _check(value: Any, levels_left: int) -> int:
    """Returns the memory that the strings which are not ASCII take."""
    kind, wide_bytes = type(value), 0
    if kind is str:
        if not value.isascii():
            wide_bytes = sys.getsizeof(value) - _STRING_HEADER_BYTES
            try:
                value.encode()
            except UnicodeEncodeError:
                raise _BadValue("holds half of a surrogate pair, which is not text") from None
    elif kind is dict or kind is list:
        if levels_left == 0:
            raise _BadValue("is nested more than {} levels deep")
        for key, item in value.items() if kind is dict else enumerate(value):
            try:
                if isinstance(key, str) and not key.isascii():
                    wide_bytes += _check(key, 0)
                wide_bytes += _check(item, levels_left - 1)
            except _BadValue as bad:
                bad.path.append(str(key))
                raise
    elif kind is int and value not in INTEGER_RANGE:
        raise _BadValue("is an integer of more than 64 bits; send it as a string")
    elif kind is float and not math.isfinite(value):
        raise _BadValue("is not a finite number")
    return wide_bytes
