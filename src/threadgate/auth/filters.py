"""The filters on metadata that `@auth.on` handlers return, as SQL conditions."""

from typing import Any

from threadgate.auth.caller import Caller
from threadgate.db.pool import Database
from threadgate.encoding import dumps

# What a filter on a row of `threads` looks at. No handler has labelled a child thread, so it counts as its root.
THREAD_METADATA = (
    "coalesce((SELECT metadata FROM threads AS root WHERE root.thread_id = threads.ancestors[1]), threads.metadata)"
)


def condition(caller: Caller, resource: str, metadata: str = "metadata") -> tuple[str, dict[str, Any]]:
    """A condition on the SQL expression `metadata`, and its parameters. It is `true` if no handler gave a filter."""
    if not (filters := caller.filters.get(resource)):
        return "true", {}
    builder = _Builder(metadata, f"{resource}_filter")
    text = builder.all_of({"$and": list(filters)})
    return f"coalesce({text}, false)", {f"{resource}_filter": dumps(builder.operands).decode()}


async def passes(db: Database, caller: Caller, resource: str, metadata: Any) -> bool:
    """Whether the caller's filters on this resource let through metadata that is not in a table."""
    if resource not in caller.filters:
        return True
    text, params = condition(caller, resource, "%(metadata)s::jsonb")
    (row,) = await db.fetch(f"SELECT {text} AS passes", params | {"metadata": dumps(metadata).decode()})
    return bool(row["passes"])


async def thread_passes(db: Database, caller: Caller, thread_id: str) -> bool:
    text, params = condition(caller, "threads", THREAD_METADATA)
    query = f"SELECT 1 FROM threads WHERE thread_id = %(thread_id)s AND {text}"
    return bool(await db.fetch(query, params | {"thread_id": thread_id}))


def check_filter(wanted: dict[str, Any]) -> None:
    """Raises ValueError for what is not understood. To pass over a part of a filter would let too much through."""
    _Builder("", "").all_of(wanted)


class _Builder:
    """Keys and values go into one parameter, a JSON array, and never into the SQL."""

    def __init__(self, metadata: str, parameter: str) -> None:
        self._metadata, self._parameter = metadata, parameter
        self.operands: list[Any] = []

    def all_of(self, wanted: Any) -> str:
        if not isinstance(wanted, dict):
            raise ValueError("$and and $or take a list of filters")
        return f"({' AND '.join(self._entry(key, value) for key, value in wanted.items()) or 'true'})"

    def _entry(self, key: str, value: Any) -> str:
        if key in ("$and", "$or"):
            if not isinstance(value, list) or not value:
                raise ValueError("$and and $or take a list of filters")
            return f"({f' {key[1:].upper()} '.join(map(self.all_of, value))})"
        tests = value if isinstance(value, dict) else {"$eq": value}
        if key.startswith("$") or not tests or tests.keys() - {"$eq", "$contains"}:
            raise ValueError("a filter's operators are $eq, $contains, $and and $or")
        return " AND ".join(self._test(key, operator, operand) for operator, operand in tests.items())

    def _test(self, key: str, operator: str, operand: Any) -> str:
        if operator == "$contains" and not isinstance(operand, list):
            operand = [operand]
        at, operands = len(self.operands), f"%({self._parameter})s::jsonb"
        self.operands += [key, operand]
        comparison = "=" if operator == "$eq" else "@>"
        return f"({self._metadata} -> ({operands} ->> {at})) {comparison} ({operands} -> {at + 1})"
