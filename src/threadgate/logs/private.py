"""Takes a client's config out of text. A value is private because a client supplied it, whatever its name."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import quote_plus

REDACTED = "[redacted]"
WITHHELD = "[withheld]"
# Shorter values, such as "en" or 1, are in any text by chance.
_SHORTEST = 4
# Shorter values count only as whole words.
_SHORTEST_INSIDE_A_WORD = 8
# A client chooses the values, and often the text, and the search runs on the event loop. So it has bounds.
_MOST_VALUES = 10_000
_MOST_CHARACTERS = 1_000_000
# A step is a character of the text, or one comparison of up to _STEP_CHARACTERS.
_MOST_STEPS = 200_000
_STEP_CHARACTERS = 256
# Longer values are documents and not keys, and quoting is slow.
_LONGEST_IN_A_URL = 512


class _TooLarge(Exception):
    pass


class PrivateValues:
    """The strings and numbers in some JSON values, which are not looked at until there is text to clean."""

    # Whether this process has had any.
    any_seen = False

    def __init__(self, *sources: Any) -> None:
        self._sources = sources
        if sources and not PrivateValues.any_seen:
            PrivateValues.any_seen = True

    def including(self, source: Any) -> PrivateValues:
        return self if any(source is known for known in self._sources) else PrivateValues(*self._sources, source)

    def removed_from(self, value: Any, instead: str = WITHHELD) -> Any:
        """A copy of a JSON value without them, or `instead` if finding them would take too long."""
        if self._spellings is None:
            return instead
        try:
            return _Search(self._spellings).cleaned(value)
        except _TooLarge:
            return instead

    @cached_property
    def _spellings(self) -> dict[str, set[str]] | None:
        """By their first characters. None if there are too many."""
        try:
            texts = set(_texts_in(self._sources))
        except _TooLarge:
            return None
        by_start: dict[str, set[str]] = {}
        for text in texts:
            if len(text) >= _SHORTEST:
                # A message often holds a value inside a repr, JSON or a URL's query, where it is escaped.
                in_url = quote_plus(text, errors="replace") if len(text) <= _LONGEST_IN_A_URL else text
                for spelling in (text, repr(text)[1:-1], json.dumps(text)[1:-1], in_url):
                    by_start.setdefault(spelling[:_SHORTEST], set()).add(spelling)
        return by_start


class _Search:
    def __init__(self, spellings: dict[str, set[str]]) -> None:
        self._spellings, self._steps = spellings, 0

    def cleaned(self, value: Any) -> Any:
        self._spend(1)
        if isinstance(value, dict):
            return {self.cleaned(key): self.cleaned(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.cleaned(item) for item in value]
        if isinstance(value, str):
            return self._cleaned_text(value)
        is_private = _is_number(value) and str(value) in self._spellings.get(str(value)[:_SHORTEST], ())
        return REDACTED if is_private else value

    def _cleaned_text(self, text: str) -> str:
        self._spend(len(text))
        parts, done = [], 0
        # Every place is tried, also inside a value that was found: the rest of one that overlaps it must go too.
        for start in range(len(text)):
            for value in self._spellings.get(text[start : start + _SHORTEST], ()):
                self._spend(1 + len(value) // _STEP_CHARACTERS)
                if _is_at(value, text, start):
                    if start >= done:
                        parts += [text[done:start], REDACTED]
                    done = max(done, start + len(value))
        return "".join(parts) + text[done:]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooLarge


def _texts_in(value: Any) -> Iterator[str]:
    waiting, values, characters = [value], 0, 0
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            if (values := values + len(value)) > _MOST_VALUES:
                raise _TooLarge
            waiting.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) or _is_number(value):
            text = str(value)
            if (characters := characters + len(text)) > _MOST_CHARACTERS:
                raise _TooLarge
            yield text
            # Each line counts by itself too: a traceback's margin, or indentation, may come between them.
            if (lines := text.splitlines()) != [text]:
                if (values := values + len(lines)) > _MOST_VALUES:
                    raise _TooLarge
                yield from map(str.strip, lines)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_at(value: str, text: str, start: int) -> bool:
    end = start + len(value)
    return text.startswith(value, start) and (
        len(value) >= _SHORTEST_INSIDE_A_WORD
        or not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
    )
