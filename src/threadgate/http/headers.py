"""`http.configurable_headers`: which of a request's headers its graph is given."""

import re
from collections.abc import Sequence

from starlette.datastructures import Headers

# These prove who the caller is, or could be taken for that. No pattern lets them through.
_NEVER = frozenset({"authorization", "x-api-key", "x-service-key", "x-tenant-id"})


class ConfigurableHeaders:
    def __init__(self, includes: Sequence[str], excludes: Sequence[str]) -> None:
        self._includes, self._excludes = _any_of(includes), _any_of(excludes)

    def chosen(self, headers: Headers) -> dict[str, str]:
        return {
            name: value
            for name, value in headers.items()
            if name not in _NEVER and self._includes.fullmatch(name) and not self._excludes.fullmatch(name)
        }


def _any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(one.lower()).replace(r"\*", ".*") for one in patterns))
