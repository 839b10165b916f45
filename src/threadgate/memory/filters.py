"""The `filter` of a store search, as SQL. It matches as LangGraph's in-memory store does."""

import re
from typing import Any

import orjson

_ORDERINGS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
# Text that counts as a number. It is bounded so that the cast cannot overflow.
_NUMBER = r"-?[0-9]{1,100}(\.[0-9]{1,100})?"
_MOST_PARAMETERS = 2000


class Filter:
    """`condition` is on `store.value`, and takes `params`. Raises ValueError for a filter that means nothing."""

    def __init__(self, wanted: dict[str, Any]) -> None:
        self.params: dict[str, Any] = {}
        self.condition = _all([self._matches([key], value) for key, value in wanted.items()])

    def _matches(self, path: list[str], wanted: Any) -> str:
        # A key that is missing counts as null.
        found = f"coalesce(store.value #> {self._bind(path)}::text[], 'null')"
        if isinstance(wanted, dict) and any(key.startswith("$") for key in wanted):
            return _all([self._compares(found, operator, operand) for operator, operand in wanted.items()])
        if isinstance(wanted, dict):
            parts = [self._matches([*path, key], value) for key, value in wanted.items()]
            return _all([f"jsonb_typeof({found}) = 'object'", *parts])
        if isinstance(wanted, list) and any(isinstance(item, dict | list) for item in wanted):
            length = f"CASE WHEN jsonb_typeof({found}) = 'array' THEN jsonb_array_length({found}) END"
            parts = [self._matches([*path, str(index)], item) for index, item in enumerate(wanted)]
            return _all([f"{length} = {len(wanted)}", *parts])
        return self._compares(found, "$eq", wanted)

    def _compares(self, found: str, operator: str, operand: Any) -> str:
        if operator in ("$eq", "$ne"):
            return f"{found} {'=' if operator == '$eq' else '<>'} {self._bind(orjson.dumps(operand).decode())}::jsonb"
        if operator not in _ORDERINGS:
            raise ValueError(f"{operator[:20]} is not one of the operators $eq, $ne, {', '.join(_ORDERINGS)}.")
        if isinstance(operand, bool) or not isinstance(operand, int | float | str):
            raise ValueError(f"{operator} takes a number or a string.")
        sign, bound = _ORDERINGS[operator], self._bind(str(operand))
        kind, text = f"jsonb_typeof({found})", f"({found} #>> '{{}}')"
        cases = []
        if not isinstance(operand, str) or re.fullmatch(_NUMBER, operand):
            is_number = f"{kind} = 'number' OR {text} ~ '^{_NUMBER}$'"
            cases.append(f"WHEN {is_number} THEN {text}::numeric {sign} {bound}::text::numeric")
        if isinstance(operand, str):
            cases.append(f"""WHEN {kind} = 'string' THEN {text} COLLATE "C" {sign} {bound}::text""")
        return f"CASE {' '.join(cases)} END"

    def _bind(self, value: Any) -> str:
        if len(self.params) >= _MOST_PARAMETERS:
            raise ValueError("it has too many conditions.")
        name = f"filter_{len(self.params)}"
        self.params[name] = value
        return f"%({name})s"


def _all(conditions: list[str]) -> str:
    return " AND ".join(conditions) or "true"
