"""Takes a client's config out of text. A value is private because a client supplied it, whatever its name."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

REDACTED = "[redacted]"
# Shorter values, such as "en" or 1, are in any text by chance.
_SHORTEST = 4
# Shorter values count only as whole words.
_SHORTEST_INSIDE_A_WORD = 8


class PrivateValues:
    """The strings and numbers in some JSON values, which are not looked at until there is text to clean."""

    def __init__(self, *sources: Any) -> None:
        self._sources = sources

    def including(self, source: Any) -> "PrivateValues":
        return self if any(source is known for known in self._sources) else PrivateValues(*self._sources, source)

    def removed_from(self, value: Any) -> Any:
        """A copy of a JSON value without them."""
        if isinstance(value, dict):
            return {key: self.removed_from(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.removed_from(item) for item in value]
        if isinstance(value, str):
            return self._cleaned(value)
        return REDACTED if _is_number(value) and str(value) in self._spellings else value

    @cached_property
    def _spellings(self) -> set[str]:
        texts = {text for text in _texts_in(self._sources) if len(text) >= _SHORTEST}
        # A message often holds a value inside a repr or JSON, where it is escaped.
        return {spelling for text in texts for spelling in (text, repr(text)[1:-1], json.dumps(text)[1:-1])}

    def _cleaned(self, text: str) -> str:
        # All places are found first: replacing one value at a time would leave the rest of one that overlaps it.
        places = sorted(place for value in self._spellings if value in text for place in _places(value, text))
        parts, done = [], 0
        for start, end in places:
            if start >= done:
                parts += [text[done:start], REDACTED]
            done = max(done, end)
        return "".join(parts) + text[done:]


def _texts_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            waiting.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) or _is_number(value):
            yield str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _places(value: str, text: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := text.find(value, end)) >= 0:
        end = start + len(value)
        if len(value) >= _SHORTEST_INSIDE_A_WORD or not (
            text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
        ):
            yield start, end
