"""Makes a root graph's `values` and `updates` what LangGraph would stream if asked only for its output.

LangGraph is asked for everything, because the thread's summary needs the whole state.
"""

from typing import Any

from threadgate.project.graphs import Graph
from threadgate.project.outputs import without_keys


class OutputFilter:
    def __init__(self, graph: Graph, private_keys: list[str], run_input: Any) -> None:
        self._nodes, self._private = graph.nodes, frozenset(private_keys)
        # A run that goes on from a checkpoint opens with its values.
        self._changed = not isinstance(run_input, dict) or not run_input.keys().isdisjoint(graph.output_channels)

    def values(self, values: Any) -> Any:
        """Returns None after a step that wrote only private keys."""
        changed, self._changed = self._changed, False
        return without_keys(values, self._private) if changed else None

    def updates(self, updates: dict[str, Any]) -> dict[str, Any]:
        # What a `@task` returns is no state.
        return {name: self._update(one) if name in self._nodes else one for name, one in updates.items()}

    def _update(self, update: Any) -> Any:
        """Remove the private keys from one node's update.

        A node that wrote one key several times has a list of writes, and any other has one dict.
        """
        parts = update if isinstance(update, list) else [update or {}]
        if not all(isinstance(part, dict) for part in parts):
            return update
        writes = [write for part in parts for write in without_keys(part, self._private).items()]
        self._changed |= bool(writes)
        merged = dict(writes)
        return (merged or None) if len(merged) == len(writes) else [dict([write]) for write in writes]
