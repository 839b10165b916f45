"""A shared assistant's values, which a colleague's run borrows each time that it starts."""

import dataclasses

from threadgate.assistants.defaults import default_assistant_id
from threadgate.assistants.records import VISIBLE, options_of, values_of
from threadgate.db.pool import Database
from threadgate.errors import AssistantWithdrawn
from threadgate.project.invocation import GraphRequest


class Loans:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def filled(self, request: GraphRequest) -> GraphRequest:
        """A stored request with what it borrows, or as it is if the assistant is no longer shared."""
        if not (request.loan and request.lacks_loan):
            return request
        loan = request.loan
        row = await self._db.fetch_one(
            """
            SELECT config, context, metadata FROM assistants JOIN assistant_versions AS pinned USING (assistant_id)
            WHERE assistant_id = %(assistant_id)s AND pinned.version = %(version)s AND shared
              AND created_at = %(created_at)s::timestamptz
            """,
            {"assistant_id": loan.assistant_id, "version": loan.version, "created_at": loan.created_at},
        )
        if row is None:
            return request
        config, metadata = (options_of(row), row["metadata"]) if loan.with_config else ({}, {})
        return dataclasses.replace(
            request,
            values=values_of(row) | request.values,
            config=config | request.config,
            loan=dataclasses.replace(loan, values=values_of(row), config=config, metadata=metadata),
        )

    async def require_assistant(self, request: GraphRequest) -> None:
        """Raises unless the actor could still make this request."""
        actor = request.actor
        if request.assistant_id != default_assistant_id(request.graph_id) and not await self._db.fetch(
            f"SELECT 1 FROM assistants WHERE assistant_id = %(assistant_id)s AND {VISIBLE}",
            {"assistant_id": request.assistant_id, "tenant_id": actor.tenant_id, "user_id": actor.identity},
        ):
            raise AssistantWithdrawn
