"""Tells apart the calls of a subgraph with `checkpointer=True`.

Its namespace has no task ids, so the parallel tasks of one node all store their checkpoints there. LangGraph resumes
each from the newest, and one answer would then do for all of them.
"""

from collections.abc import Mapping
from typing import Any

from langgraph._internal._constants import (
    CONF,
    CONFIG_KEY_CHECKPOINT_ID,
    CONFIG_KEY_CHECKPOINT_NS,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_TASK_ID,
    NS_END,
)

# In the metadata of such a subgraph's checkpoint: the id of the task that called it.
CALLER = "__caller__"


def caller_of(config: Mapping[str, Any]) -> str | None:
    """The task that calls the subgraph with this config. None if the namespace already tells its calls apart."""
    namespace = config[CONF].get(CONFIG_KEY_CHECKPOINT_NS)
    return config[CONF].get(CONFIG_KEY_TASK_ID) if namespace and NS_END not in namespace else None


def resuming_caller(config: Mapping[str, Any]) -> str | None:
    """`caller_of`, if the subgraph is looking for the place where that call has stopped."""
    given = config[CONF]
    return caller_of(config) if given.get(CONFIG_KEY_RESUMING) and not given.get(CONFIG_KEY_CHECKPOINT_ID) else None
