"""Runs and model tokens by user, graph and UTC day. The fenced commit does the counting."""

from datetime import date

from threadgate.auth.caller import Caller
from threadgate.db.pool import Database, Row
from threadgate.fields import Limit, Name, Offset, StrictRequest


class UsageFilter(StrictRequest):
    user_id: Name | None = None
    graph_id: Name | None = None
    since: date = date.min
    until: date = date.max
    limit: Limit = 1000
    offset: Offset = 0


async def read_usage(db: Database, admin: Caller, wanted: UsageFilter) -> list[Row]:
    exact = wanted.model_dump(exclude_none=True, include={"user_id", "graph_id"})
    return await db.fetch(
        f"""
        SELECT day, user_id, graph_id, runs, input_tokens, output_tokens, input_tokens + output_tokens AS total_tokens
        FROM usage WHERE tenant_id = %(tenant_id)s AND day BETWEEN %(since)s AND %(until)s
            {"".join(f" AND {column} = %({column})s" for column in exact)}
        ORDER BY day DESC, user_id DESC, graph_id DESC LIMIT %(limit)s OFFSET %(offset)s
        """,
        wanted.model_dump() | {"tenant_id": admin.tenant_id},
    )
