"""Authority: the right to do approved work. A decision creates it, and every checkpoint of that work carries it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from threadgate.checkpoints.saver import APPROVED_WRITES
from threadgate.db.changes import AuthorityLabels
from threadgate.langgraph_adapter.internals import NULL_TASK_ID
from threadgate.threads.tool_calls import last_calls_have_results

# Labels in a checkpoint's metadata, beside `approved` and `approved_by`.
_INHERITED = "__inherited__"
AS_INPUT = "__as_input__"  # on a state edit that did no more than new input can


@dataclass(frozen=True, slots=True)
class Authority:
    """The right to do approved work: how far it reaches, and whose decision it rests on."""

    # "work" lasts to the end of the turn. "tools" ends when the tool calls that were reviewed have their results.
    scope: Literal["work", "tools"] = "work"
    # None if someone steered, or if the answer was a no that the graph has to act on.
    approved_by: str | None = None
    # Whether any of it was decided on this thread, and the graphs of the ancestors that handed some down.
    own: bool = True
    inherited_from: tuple[str, ...] = ()

    @classmethod
    def from_labels(cls, labels: Mapping[str, Any] | None) -> Self | None:
        if not labels or "approved" not in labels:
            return None
        inherited = labels.get(_INHERITED, {"own": True, "graphs": ()})
        return cls(labels["approved"], labels.get("approved_by"), inherited["own"], tuple(inherited["graphs"]))

    def labels(self) -> AuthorityLabels:
        labels: dict[str, Any] = {"approved": self.scope}
        if self.approved_by:
            labels["approved_by"] = self.approved_by
        if self.inherited_from:
            labels[_INHERITED] = {"own": self.own, "graphs": list(self.inherited_from)}
        return AuthorityLabels(labels)

    def has_ended(self, messages: Any) -> bool:
        return self.scope == "tools" and isinstance(messages, list) and last_calls_have_results(messages)

    def handed_down(self, graph_id: str) -> Authority:
        """What a child thread gets from a run of this graph."""
        return Authority("work", self.approved_by, False, (*self.inherited_from, *[graph_id] * self.own))


STEERED = Authority()


def combined(authorities: Iterable[Authority | None]) -> Authority | None:
    """One authority that covers all of these. The last decider is the one that it names."""
    given = [one for one in authorities if one]
    if not given:
        return None
    return Authority(
        "work" if any(one.scope == "work" for one in given) else "tools",
        next((one.approved_by for one in reversed(given) if one.approved_by), None),
        any(one.own for one in given),
        tuple(dict.fromkeys(graph_id for one in given for graph_id in one.inherited_from)),
    )


def needed_at(metadata: Mapping[str, Any], writes: Sequence[Any], messages: Any, *, forking: bool) -> Authority | None:
    """The authority that going on from a checkpoint with this metadata and these pending writes takes.

    A fork leaves the results of the checkpoint's tasks behind and asks its gates anew, so their marks do not count.
    """
    edited = metadata.get("source") == "update" and AS_INPUT not in metadata
    commanded = any(task_id == NULL_TASK_ID for task_id, _, _ in writes)
    marks = [] if forking else sorted((one[2] for one in writes if one[1] == APPROVED_WRITES), key=lambda m: m["at"])
    authority = combined(
        [Authority.from_labels(metadata), STEERED if edited or commanded else None, *map(Authority.from_labels, marks)]
    )
    return None if authority is None or authority.has_ended(messages) else authority
