"""Private names of LangGraph, under public ones."""

from langgraph._internal._config import recast_checkpoint_ns
from langgraph._internal._constants import (
    CONFIG_KEY_READ,
    CONFIG_KEY_RESUME_MAP,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_SEND,
    ERROR,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    RESUME,
    RETURN,
    TASKS,
)
from langgraph._internal._runnable import RunnableCallable
from langgraph._internal._serde import build_serde_allowlist
from langgraph._internal._typing import MISSING
from langgraph.channels.binop import _get_overwrite as get_overwrite
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph_sdk.runtime import _ExecutionRuntime as ExecutionRuntime
from langgraph_sdk.runtime import _ReadRuntime as ReadRuntime

__all__ = [
    "CONFIG_KEY_READ",
    "CONFIG_KEY_RESUME_MAP",
    "CONFIG_KEY_RESUMING",
    "CONFIG_KEY_SEND",
    "ERROR",
    "INTERRUPT",
    "MISSING",
    "NO_WRITES",
    "NULL_TASK_ID",
    "RESUME",
    "RETURN",
    "TASKS",
    "DeltaSnapshot",
    "ExecutionRuntime",
    "ReadRuntime",
    "RunnableCallable",
    "build_serde_allowlist",
    "get_overwrite",
    "recast_checkpoint_ns",
]
