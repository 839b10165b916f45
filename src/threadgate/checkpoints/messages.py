"""A short cut for plain messages, most of any chat's state, to and from the bytes that LangGraph's serializer uses.

Validating a message takes many times longer than reading it, and would change nothing in a plain one.
"""

from collections.abc import Callable
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde import jsonplus
from pydantic import BaseModel

from threadgate.langgraph_adapter.internals import MSGPACK_OPTIONS, pack_object

ExtHook = Callable[[int, bytes], Any]
_CLASSES: dict[tuple[str, str], type[BaseMessage]] = {
    (one.__module__, one.__name__): one for one in (HumanMessage, AIMessage, ToolMessage, SystemMessage)
}
_FIELDS = {one: frozenset(one.model_fields) for one in _CLASSES.values()}
_BLOCKS = {str, dict}
# A stored object is (module, class, fields, method). Each None stands for one byte.
_OPENINGS = tuple(ormsgpack.packb((*name, None, None))[:-2] for name in _CLASSES)
# The headers of a list and of its first item, and the longest opening.
_OPENING_WITHIN = 11 + max(map(len, _OPENINGS))


class _AllFields(set[str]):
    """The fields that are set on a stored message. A set of its own would be half of each message's memory."""

    def add(self, name: str) -> None:
        """Pydantic adds each name that is assigned to. A declared one is here, and it keeps the others elsewhere."""

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)  # a copy of the message gets an ordinary set


_ALL_FIELDS = {kind: _AllFields(names) for kind, names in _FIELDS.items()}
_new = object.__new__
_set_dict, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[name].__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def _is_plain(kind: type[BaseMessage], fields: dict[str, Any]) -> bool:
    """Has none of what LangChain's validators fill in or convert."""
    return (
        fields.keys() == _FIELDS[kind]
        and (fields["id"] is None or type(fields["id"]) is str)
        and type(fields.get("tool_call_id", "")) is str
        and (type(content := fields["content"]) is str or (type(content) is list and {*map(type, content)} <= _BLOCKS))
        and type(fields["additional_kwargs"]) is dict
        and "tool_calls" not in fields["additional_kwargs"]
        and not fields.get("invalid_tool_calls")
        and (not (calls := fields.get("tool_calls")) or (type(calls) is list and all(map(_is_plain_call, calls))))
    )


def _is_plain_call(call: Any) -> bool:
    return type(call) is dict and call.keys() == {"name", "args", "id", "type"} and call["type"] == "tool_call"


def pack(value: Any) -> bytes:
    return ormsgpack.packb(value, default=_pack_object, option=MSGPACK_OPTIONS)


def _pack_object(value: Any) -> Any:
    kind = type(value)
    if kind in _FIELDS and not value.__pydantic_extra__ and _is_plain(kind, value.__dict__):
        stored = kind.__module__, kind.__name__, value.__dict__, "model_validate_json"
        try:
            return ormsgpack.Ext(jsonplus.EXT_PYDANTIC_V2, ormsgpack.packb(stored, option=MSGPACK_OPTIONS))
        except ormsgpack.MsgpackEncodeError:
            pass  # it holds an object
    return pack_object(value)


def pack_fields(message: BaseMessage) -> bytes:
    """Raises TypeError if they hold an object."""
    return ormsgpack.packb(message.__dict__, option=MSGPACK_OPTIONS)


def start_of_fields(packed: bytes) -> int:
    """Where `pack_fields` of a plain message begins in its bytes."""
    return next(at + len(one) for one in _OPENINGS if (at := packed.find(one, 0, _OPENING_WITHIN)) >= 0)


def plain_fields(message: Any) -> dict[str, Any] | None:
    """A copy of a message's fields as they would be loaded, if it is plain and holds no other object."""
    kind = type(message)
    if kind not in _FIELDS or message.__pydantic_extra__:
        return None
    try:
        fields: dict[str, Any] = ormsgpack.unpackb(pack_fields(message), option=ormsgpack.OPT_NON_STR_KEYS)
    except ormsgpack.MsgpackEncodeError, ormsgpack.MsgpackDecodeError:
        return None
    return fields if _is_plain(kind, message.__dict__) and _is_plain(kind, fields) else None


def split(data: bytes) -> list[tuple[bytes, type[BaseMessage] | None, dict[str, Any]]] | None:
    """Each item of a stored list of messages: its bytes, and its class and fields if it is plain. Nothing is built."""
    if not any(opening in data[:_OPENING_WITHIN] for opening in _OPENINGS):
        return None
    items = ormsgpack.unpackb(data, ext_hook=_unbuilt, option=ormsgpack.OPT_NON_STR_KEYS)
    return items if type(items) is list and all(type(one) is tuple for one in items) else None


def _unbuilt(code: int, data: bytes) -> tuple[bytes, type[BaseMessage] | None, dict[str, Any]]:
    packed = ormsgpack.packb(ormsgpack.Ext(code, data))
    if code == jsonplus.EXT_PYDANTIC_V2 and data.startswith(_OPENINGS):
        try:
            module, name, fields, _ = ormsgpack.unpackb(data, option=ormsgpack.OPT_NON_STR_KEYS)
        except ormsgpack.MsgpackDecodeError:  # it holds an object
            return packed, None, {}
        if _is_plain(kind := _CLASSES[module, name], fields):
            return packed, kind, fields
    return packed, None, {}


def construct(kind: type[BaseMessage], fields: dict[str, Any]) -> BaseMessage:
    """Builds a message without pydantic. For plain fields, it equals the one that validation would give."""
    message = _new(kind)
    _set_dict(message, fields)
    _set_fields_set(message, _ALL_FIELDS[kind])
    _set_extra(message, {})
    _set_private(message, None)
    return message


def with_short_cut(load_object: ExtHook) -> ExtHook:
    def load(code: int, data: bytes) -> Any:
        if code == jsonplus.EXT_PYDANTIC_V2 and data.startswith(_OPENINGS):
            module, name, fields, _ = ormsgpack.unpackb(data, ext_hook=load_object, option=ormsgpack.OPT_NON_STR_KEYS)
            if _is_plain(kind := _CLASSES[module, name], fields):
                return construct(kind, fields)
        return load_object(code, data)

    return load
