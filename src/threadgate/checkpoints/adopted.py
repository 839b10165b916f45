"""The stock saver copies `configurable` values, secrets too, into metadata. Those stay stored, and are not read."""

from typing import Any

from threadgate.langgraph_adapter.internals import CHECKPOINT_METADATA_KEYS

_RUN_LABELS = ("run_id", "assistant_id", "user_id")
_OUR_LABELS = ("graph_id", "approved", "approved_by", "state_version", "migrated")
# Release 0.1 did not mark what it adopted. Of its own checkpoints, only those of runs have keys that are not shown.
FROM_A_RUN = f"metadata ?& '{{{','.join(_RUN_LABELS)}}}' AND NOT metadata ? '__adopted__'"


def is_always_shown(key: str) -> bool:
    return key in CHECKPOINT_METADATA_KEYS or key in _RUN_LABELS or key in _OUR_LABELS or key.startswith("__")


def without_config(metadata: dict[str, Any]) -> dict[str, Any]:
    is_from_a_run = "__adopted__" not in metadata and all(key in metadata for key in _RUN_LABELS)
    if is_from_a_run or "graph_id" not in metadata:
        return metadata
    return {key: value for key, value in metadata.items() if is_always_shown(key)}
