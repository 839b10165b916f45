"""Keeps the id of a login from being taken for that of a conversation in LangSmith.

LangChain copies `configurable` into the metadata of a trace, and LangSmith groups traces by their `session_id`.
"""

from collections.abc import Mapping
from typing import Any

from langchain_core.tracers.langchain import LangChainTracer

from threadgate.logs import current_ids

_stock_copy = LangChainTracer.copy_with_metadata_defaults


def _copy(self: LangChainTracer, *, metadata: Mapping[str, Any] | None = None, **rest: Any) -> LangChainTracer:
    # Any other value is the graph's own, which it has set for just that purpose.
    if metadata and "session_id" in metadata and metadata["session_id"] == current_ids().session_id:
        metadata = {"login_session_id" if key == "session_id" else key: value for key, value in metadata.items()}
    return _stock_copy(self, metadata=metadata, **rest)


def rename_session_in_traces() -> None:
    LangChainTracer.copy_with_metadata_defaults = _copy  # type: ignore[method-assign]
