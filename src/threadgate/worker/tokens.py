"""How many tokens a model call has used, as a pair of input and output."""

import math
from dataclasses import dataclass
from typing import Any

from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import LLMResult

_CHARACTERS_PER_TOKEN = 4


@dataclass(slots=True)
class Meter:
    """Follows a model call. Providers bill one that is cut short, but most report usage only in its last chunk."""

    # Messages, or the text of a model that is not a chat model.
    prompt: Any
    chunks: int = 0
    characters: int = 0
    # Counted apart, because some providers report both chunks and deltas.
    delta_characters: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def add(self, token: Any, chunk: Any) -> None:
        message = getattr(chunk, "message", None)
        self.chunks += 1
        self.characters += len(str(token))
        for call in getattr(message, "tool_call_chunks", ()):
            self.characters += len(call.get("args") or "")
        if usage := getattr(message, "usage_metadata", None):
            self.input_tokens += _count(usage.get("input_tokens"))
            self.output_tokens += _count(usage.get("output_tokens"))

    def add_unstreamed(self, response: LLMResult) -> None:
        """Count the reply of a call that sent no chunks."""
        for generation in () if self.chunks else (one for many in response.generations for one in many):
            calls = getattr(getattr(generation, "message", None), "tool_calls", ())
            self.characters += len(generation.text) + sum(len(str(call.get("args"))) for call in calls)

    def add_delta(self, delta: dict[str, Any]) -> None:
        self.chunks += 1
        self.delta_characters += len(delta.get("text") or delta.get("reasoning") or delta.get("args") or "")

    def estimate(self) -> tuple[int, int]:
        characters = max(self.characters, self.delta_characters)
        output_tokens = max(self.output_tokens, math.ceil(characters / _CHARACTERS_PER_TOKEN))
        try:
            return self.input_tokens or count_tokens_approximately(self.prompt), output_tokens
        except Exception:  # a message class of the project's own must not keep its run from ending
            return math.ceil(len(str(self.prompt)) / _CHARACTERS_PER_TOKEN), output_tokens


def is_cache_hit(response: LLMResult) -> bool:
    """LangChain's cache returns the first answer's usage, and marks it with a cost of 0."""
    return _usage_of(response).get("total_cost") == 0


def reported_tokens(response: LLMResult) -> tuple[int, int]:
    if usage := _usage_of(response):
        return _count(usage.get("input_tokens")), _count(usage.get("output_tokens"))
    totals = (response.llm_output or {}).get("token_usage")
    totals = totals if isinstance(totals, dict) else {}
    return _count(totals.get("prompt_tokens")), _count(totals.get("completion_tokens"))


def _usage_of(response: LLMResult) -> dict[str, Any]:
    for generations in response.generations:
        for generation in generations[:1]:
            if usage := getattr(getattr(generation, "message", None), "usage_metadata", None):
                return dict(usage)
    return {}


def _count(reported: Any) -> int:
    return reported if isinstance(reported, int) and 0 <= reported < 2**40 else 0
