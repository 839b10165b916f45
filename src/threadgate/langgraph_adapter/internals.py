"""Private names of LangGraph, under public ones."""

from collections.abc import Callable
from typing import Any

from langgraph._internal._config import recast_checkpoint_ns
from langgraph._internal._constants import (
    CONFIG_KEY_RESUME_MAP,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_SEND,
    ERROR,
    INPUT,
    INTERRUPT,
    NO_WRITES,
    NS_SEP,
    NULL_TASK_ID,
    RESUME,
    RETURN,
    TASKS,
)
from langgraph._internal._serde import build_serde_allowlist
from langgraph._internal._typing import MISSING
from langgraph.channels.binop import _get_overwrite as get_overwrite
from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.jsonplus import _option as MSGPACK_OPTIONS
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph_sdk.runtime import _ExecutionRuntime as ExecutionRuntime
from langgraph_sdk.runtime import _ReadRuntime as ReadRuntime

from threadgate.langgraph_adapter.objects import pack_object

__all__ = [
    "CACHED_UPDATE",
    "CHECKPOINT_METADATA_KEYS",
    "CONFIG_KEY_RESUME_MAP",
    "CONFIG_KEY_RUNTIME",
    "CONFIG_KEY_SEND",
    "DELTA_COUNTERS",
    "ERROR",
    "INPUT",
    "INTERRUPT",
    "MISSING",
    "MSGPACK_OPTIONS",
    "NO_WRITES",
    "NS_SEP",
    "NULL_TASK_ID",
    "RESUME",
    "RETURN",
    "ROOT_CHANNEL",
    "SAFE_MSGPACK_TYPES",
    "TASKS",
    "DeltaSnapshot",
    "ExecutionRuntime",
    "ReadRuntime",
    "build_serde_allowlist",
    "get_overwrite",
    "object_loader",
    "pack_object",
    "recast_checkpoint_ns",
]

# A key beside the nodes' names in an `updates` event, if their results are stored ones and the nodes did not run.
CACHED_UPDATE = "__metadata__"
# The one channel of a state that has no keys.
ROOT_CHANNEL = "__root__"
# In a checkpoint's metadata: the DeltaChannels whose value has to be replayed from earlier checkpoints.
DELTA_COUNTERS = "counters_since_delta_snapshot"
CHECKPOINT_METADATA_KEYS = frozenset({"source", "step", "parents", "writes", DELTA_COUNTERS, "delta_writes_versioned"})


def object_loader(serializer: JsonPlusSerializer) -> Callable[[int, bytes], Any]:
    """The msgpack hook that builds stored objects, within the serializer's allowlist."""
    return serializer._unpack_ext_hook
