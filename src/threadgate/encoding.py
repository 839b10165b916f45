"""Strict JSON for whatever a graph can hold."""

import base64
import dataclasses
import hashlib
from collections import deque
from collections.abc import Callable, Mapping
from datetime import tzinfo
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import orjson
from langchain_core.messages import LC_AUTO_PREFIX, BaseMessage
from langgraph.store.base import Item
from langgraph.types import Send
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_jsonable_python

_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
INTEGER_RANGE = range(-(2**63), 2**64)


class _StandIn(str):
    """Shown in place of a value that has no JSON."""


def dumps(value: Any, *, newline: bool = False, bytes_as_text: bool = False) -> bytes:
    """Bytes are written in base64, unless `bytes_as_text` is set."""
    options = _OPTIONS | orjson.OPT_APPEND_NEWLINE if newline else _OPTIONS
    return _dumps(value, _plain_text if bytes_as_text else _plain, options)


def _dumps(value: Any, default: Callable[[Any], Any], options: int) -> bytes:
    try:
        return orjson.dumps(value, default=default, option=options)
    except TypeError:
        return orjson.dumps(_repaired(value), default=default, option=options)


def json_with_secrets(value: Any) -> Any:
    """A JSON value that holds what Pydantic's secrets hide, for a graph alone. `with_secrets` makes them again."""
    return orjson.loads(_dumps(value, _marked_secret, _OPTIONS))


def with_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Makes the secrets in a result of `json_with_secrets` again. Values that hold none are not copied."""
    if not values or b'"__secret_' not in dumps(values):
        return values
    return {key: _unmarked(value) for key, value in values.items()}


def _marked_secret(value: Any) -> Any:
    if isinstance(value, SecretBytes):  # as text, so that the log's filter knows it
        return {"__secret_bytes__": value.get_secret_value().decode("latin-1")}
    if isinstance(value, SecretStr | Secret):
        return {"__secret_str__" if isinstance(value, SecretStr) else "__secret_any__": value.get_secret_value()}
    return _plain(value)


def _unmarked(value: Any) -> Any:
    match value:
        case {"__secret_str__": str(text)}:
            return SecretStr(text)
        case {"__secret_bytes__": str(text)}:
            return SecretBytes(text.encode("latin-1", "replace"))
        case {"__secret_any__": hidden}:
            return Secret(hidden)
        case dict():
            return {key: _unmarked(item) for key, item in value.items()}
        case list():
            return list(map(_unmarked, value))
    return value


def dumps_whole(value: Any) -> bytes:
    """For data that is kept as JSON alone. Raises TypeError where `dumps` would show a stand-in."""
    return orjson.dumps(value, default=_whole, option=_OPTIONS)


def fingerprint(value: Any) -> str:
    """Equal for values that clients see as the same JSON, but for the order of keys and the ids of new messages."""
    json = dumps(value)
    plain = _without_message_ids(orjson.loads(json)) if LC_AUTO_PREFIX.encode() in json else orjson.loads(json)
    return hashlib.sha256(orjson.dumps(plain, option=orjson.OPT_SORT_KEYS)).hexdigest()


def _without_message_ids(value: Any) -> Any:
    """LangChain makes an id up each time that a message is built. That of a removal says what is removed."""
    if isinstance(value, list):
        return list(map(_without_message_ids, value))
    if not isinstance(value, dict):
        return value
    is_message = {"content", "additional_kwargs"} <= value.keys() and value.get("type") != "remove"
    if is_message and str(value.get("id")).startswith(LC_AUTO_PREFIX):
        return value | {"id": None}
    return {key: _without_message_ids(item) for key, item in value.items()}


def raw(json: bytes | str | None) -> orjson.Fragment | None:
    """JSON that is already encoded, to be placed in a larger document as it is."""
    return None if json is None else orjson.Fragment(json)


def _whole(value: Any) -> Any:
    if hasattr(value, "get_secret_value") or isinstance(plain := _plain(value), _StandIn):
        raise TypeError
    return plain


def _plain_text(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        # What model_dump() gives, at a fraction of its cost.
        return value.__dict__ | value.__pydantic_extra__ if value.__pydantic_extra__ else value.__dict__
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, BaseException):
        return _StandIn(type(value).__name__)  # its text is for the log alone
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):  # its own order differs between processes, and after it has been stored
        return sorted(value, key=lambda item: (0, item) if isinstance(item, int | float) else (1, dumps(item)))
    if isinstance(value, deque | tuple):
        return list(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal | PurePath | tzinfo):
        return str(value)
    if isinstance(value, Item):
        return value.dict()
    if isinstance(value, Send):
        return {"node": value.node, "input": value.arg}
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        return _StandIn(f"<{type(value).__name__}>")


def _repaired(value: Any) -> Any:
    """Replace what JSON readers refuse: half a surrogate pair, an integer over 64 bits, a key that is no scalar."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, int) and not isinstance(value, bool):
        return value if int(value) in INTEGER_RANGE else str(value)
    if isinstance(value, Mapping):
        return {_repaired(str(key)): _repaired(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_repaired(item) for item in value]
    if isinstance(value, BaseModel | set | frozenset | deque):
        return _repaired(_plain(value))
    if dataclasses.is_dataclass(value):
        return {field.name: _repaired(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
