"""What a RemoteGraph says of its parent graph, in the config that it sends."""

from collections.abc import Mapping
from typing import Any

from langgraph._internal._constants import CONFIG_KEY_RESUME_MAP, CONFIG_KEY_RESUMING


def answers_of_resumed_parent(configurable: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """By interrupt id, the answers that the parent was resumed with. Empty if no resumed graph sent this config."""
    if "langgraph_checkpoint_ns" not in metadata:
        return {}
    answers = configurable.get(CONFIG_KEY_RESUMING) and configurable.get(CONFIG_KEY_RESUME_MAP)
    return answers if isinstance(answers, dict) else {}
