"""Every graph has a default assistant, whose id is the same on every replica."""

import functools
import uuid

_NAMESPACE = uuid.UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")


@functools.cache
def default_assistant_id(graph_id: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, graph_id))
