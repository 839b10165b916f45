"""A step of a run that has ended: a node, a model call or a tool call."""

from typing import Literal, NamedTuple

StepKind = Literal["node", "model", "tool"]
StepOutcome = Literal["ok", "error", "interrupted", "cancelled"]


class Step(NamedTuple):
    kind: StepKind
    name: str | None
    duration_ms: float
    outcome: StepOutcome
    # The exception's class, and never its message, which may quote the conversation.
    error: str | None = None
    # The input and output tokens of a model call that has returned.
    tokens: tuple[int, int] | None = None
    # Of a model call: LangChain's `ls_provider` and `ls_model_type`.
    provider: str | None = None
    model_type: str | None = None
