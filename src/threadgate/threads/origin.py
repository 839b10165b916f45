"""The request that a thread's state came from. A factory needs it to build the graph that can read that state."""

import dataclasses

import orjson

from threadgate.assistants.defaults import default_assistant_id
from threadgate.assistants.loans import Loans
from threadgate.assistants.records import resolved
from threadgate.auth.caller import Caller
from threadgate.db.pool import Database
from threadgate.project.invocation import GraphRequest, User
from threadgate.threads.access import ThreadAccess

_ORIGIN = """
    WITH written AS (  -- the checkpoint of an edit names no assistant
        SELECT metadata ->> 'assistant_id' AS assistant_id FROM checkpoints
        WHERE thread_id = %(thread_id)s AND checkpoint_ns = '' AND metadata ? 'assistant_id'
          AND (%(checkpoint_id)s::text IS NULL OR checkpoint_id <= %(checkpoint_id)s)
        ORDER BY checkpoint_id DESC LIMIT 1
    )
    SELECT pause.request, pause.assistant_id::text AS paused_assistant_id, assistant.*
    FROM (SELECT) AS one
    LEFT JOIN written ON true
    LEFT JOIN pauses AS pause ON pause.thread_id = %(thread_id)s AND pause.graph_id = %(graph_id)s
        AND pause.assistant_id::text = coalesce(written.assistant_id, pause.assistant_id::text)
    LEFT JOIN LATERAL (
        SELECT assistant_id::text, graph_id, user_id, shared, created_at, version, config, context, metadata
        FROM assistants JOIN assistant_versions USING (assistant_id, version)
        WHERE assistant_id = CASE WHEN written.assistant_id ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$'
                                  THEN written.assistant_id::uuid END
          AND tenant_id = %(tenant_id)s AND graph_id = %(graph_id)s
          -- A copy of the thread, or one that its creator no longer has, gets nothing of a private assistant.
          AND (shared OR user_id = %(owner_id)s OR EXISTS (
              SELECT FROM grants WHERE thread_id = %(thread_id)s AND grants.user_id = assistants.user_id
          ))
    ) AS assistant ON true
"""


def blank_request(access: ThreadAccess, graph_id: str) -> GraphRequest:
    blank = GraphRequest.blank(access.caller, graph_id, default_assistant_id(graph_id))
    return dataclasses.replace(blank, labels=access.labels)


async def origin_of(
    db: Database, access: ThreadAccess, graph_id: str, checkpoint_id: str | None, *, with_pause: bool = True
) -> GraphRequest:
    """Find the request that a graph's factory needs in order to read this thread.

    A paused thread keeps its whole request. Of any other, only the assistant is known: a run's config ends with it.

    The actor is whoever the values belong to, who may not be the caller. Give them to nothing but the factory.
    """
    (row,) = await db.fetch(_ORIGIN, access.key() | {"graph_id": graph_id, "checkpoint_id": checkpoint_id})
    if row["request"] and with_pause:
        paused = GraphRequest.from_json(orjson.loads(row["request"]), graph_id, row["paused_assistant_id"])
        return await Loans(db).filled(paused)
    request = blank_request(access, graph_id)
    if row["assistant_id"] is None:
        return _with_headers(request, access.caller)
    actor = request.actor
    if row["user_id"] != actor.identity and not row["shared"]:
        # With the reader's name and memory, a factory could send the creator's key wherever the reader has said.
        actor = User(row["user_id"], actor.tenant_id, actor.permissions, actor.roles, row["user_id"])
    assistant = resolved(row, actor.identity)
    request = dataclasses.replace(
        request,
        assistant_id=assistant.assistant_id,
        actor=actor,
        values=assistant.values,
        config=assistant.options,
        open_keys=assistant.open_keys,
        loan=assistant.loan,
        labels=assistant.metadata | access.labels,
    )
    return _with_headers(request, access.caller)


def _with_headers(request: GraphRequest, reader: Caller) -> GraphRequest:
    """Add the reader's headers to their own request: a factory that needs one for a run needs it for a read too."""
    if not reader.headers or request.actor.identity != reader.user_id:
        return request
    return request.with_own({}, reader.headers, reader)
