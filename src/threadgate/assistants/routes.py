"""The routes for assistants, and for what their graphs look like."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Query, Response

from threadgate.assistants import introspection
from threadgate.assistants.models import (
    Assistant,
    AssistantCreate,
    AssistantFilter,
    AssistantPatch,
    AssistantSearch,
    AssistantVersion,
    DeleteOptions,
    GraphOptions,
    VersionChoice,
    VersionSearch,
)
from threadgate.assistants.records import Assistants, assistant_json, check_sizes
from threadgate.auth.caller import Caller
from threadgate.db.idempotency import at_most_once
from threadgate.db.pool import Database, Row
from threadgate.errors import GatewayError, GraphUnavailable
from threadgate.fields import Name
from threadgate.http.guards import Admin, CallerWithDelete, CallerWithRead, CallerWithRun
from threadgate.http.limits import RequestLimits
from threadgate.http.listings import listing_response
from threadgate.http.parts import Provided
from threadgate.http.requests import OptionalIdempotencyKey
from threadgate.http.responses import no_content, reply, selected_list
from threadgate.http.routing import guarded_router
from threadgate.logs import log
from threadgate.privacy.erasure import Eraser
from threadgate.project.graphs import Graph, Graphs
from threadgate.project.invocation import Invocation, user_of
from threadgate.project.policy import Policy
from threadgate.threads.guards import AccessWatcher
from threadgate.threads.models import ThreadDeletion
from threadgate.threads.search import own_thread_ids

router = guarded_router("assistants")


@dataclass(frozen=True, slots=True)
class AssistantGraphs:
    """Opens an assistant's graph in order to describe it."""

    assistants: Assistants
    graphs: Graphs
    policy: Policy

    @asynccontextmanager
    async def open(self, caller: Caller, assistant_id: str) -> AsyncIterator[tuple[Graph, str]]:
        """Gives the graph and its id, if the caller may use or review it."""
        assistant = await self.assistants.resolve(caller, assistant_id)
        if assistant.graph_id not in self.policy.reviewed_by(caller):
            self.policy.require_use(caller, assistant.graph_id)
        ids = {"graph_id": assistant.graph_id, "assistant_id": assistant.assistant_id}
        use = Invocation(user_of(caller), ids, assistant.values, assistant.options)
        try:
            async with self.graphs.open(assistant.graph_id, use, "assistants.read") as graph:
                yield graph, assistant.graph_id
        except GatewayError:
            raise
        except Exception as error:  # the project's own factory or edges
            log.warning("graph_description_failed", graph_id=assistant.graph_id, exc_info=error)
            detail = f"Describing the graph failed with {type(error).__name__}. The log has why."
            raise GraphUnavailable(detail) from error


async def assistant_graphs(
    assistants: Provided[Assistants], graphs: Provided[Graphs], policy: Provided[Policy]
) -> AssistantGraphs:
    return AssistantGraphs(assistants, graphs, policy)


ProvidedGraphs = Annotated[AssistantGraphs, Depends(assistant_graphs)]


@router.post("/assistants/search", response_model=selected_list(Assistant))
async def search_assistants(
    caller: CallerWithRead,
    body: AssistantSearch,
    limits: Provided[RequestLimits],
    assistants: Provided[Assistants],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(body)

    def show(row: Row) -> dict[str, Any]:
        assistant = assistant_json(row, caller)
        return {name: assistant.get(name) for name in body.select} if body.select else assistant

    found = await assistants.search(caller, body)
    return listing_response(found, show, watcher.watch_caller(caller), page=(body.limit, body.offset))


@router.post("/assistants/count", response_model=int)
async def count_assistants(caller: CallerWithRead, body: AssistantFilter, assistants: Provided[Assistants]) -> Response:
    return reply(await assistants.count(caller, body))


@router.post("/assistants", response_model=Assistant)
async def create_assistant(
    caller: CallerWithRun,
    body: AssistantCreate,
    key: OptionalIdempotencyKey,
    limits: Provided[RequestLimits],
    db: Provided[Database],
    assistants: Provided[Assistants],
) -> Response:
    check_sizes(limits, body)
    row = await at_most_once(
        db,
        key,
        lambda: assistants.create(caller, body, key),
        lambda first: assistants.get(caller, first["created_id"]),
    )
    return reply(assistant_json(row, caller))


@router.get("/assistants/{assistant_id}", response_model=Assistant)
async def get_assistant(caller: CallerWithRead, assistant_id: Name, assistants: Provided[Assistants]) -> Response:
    return reply(assistant_json(await assistants.get(caller, assistant_id), caller))


@router.patch("/assistants/{assistant_id}", response_model=Assistant)
async def update_assistant(
    caller: CallerWithRun,
    assistant_id: Name,
    body: AssistantPatch,
    assistants: Provided[Assistants],
    limits: Provided[RequestLimits],
) -> Response:
    row = await assistants.update(caller, assistant_id, body, limits)
    return reply(assistant_json(row, caller))


@router.delete("/assistants/{assistant_id}", status_code=204)
async def delete_assistant(
    caller: CallerWithDelete,
    assistant_id: Name,
    query: Annotated[DeleteOptions, Query()],
    assistants: Provided[Assistants],
    db: Provided[Database],
    eraser: Provided[Eraser],
) -> Response:
    """Deletes an assistant and, with `delete_threads`, the caller's own threads whose last run used it."""
    if query.delete_threads:  # first, so that a thread on hold refuses the whole request
        theirs = ThreadDeletion(metadata={"assistant_id": await assistants.own_id(caller, assistant_id)})
        await eraser.erase_own(caller, await own_thread_ids(db, caller, theirs))
    await assistants.delete(caller, assistant_id)
    return no_content()


@router.post("/assistants/{assistant_id}/versions", response_model=list[AssistantVersion])
async def list_versions(
    caller: CallerWithRead,
    assistant_id: Name,
    body: VersionSearch,
    limits: Provided[RequestLimits],
    assistants: Provided[Assistants],
    watcher: Provided[AccessWatcher],
) -> Response:
    limits.fit_page(body)
    found = await assistants.versions(caller, assistant_id, body)
    if isinstance(found, list):
        return reply([assistant_json(row, caller) for row in found])
    return listing_response(found, lambda row: assistant_json(row, caller), watcher.watch_caller(caller))


@router.post("/assistants/{assistant_id}/latest", response_model=Assistant)
async def choose_version(
    caller: CallerWithRun, assistant_id: Name, body: VersionChoice, assistants: Provided[Assistants]
) -> Response:
    return reply(assistant_json(await assistants.choose_version(caller, assistant_id, body.version), caller))


@router.put("/assistants/{assistant_id}/share", status_code=204)
async def share_assistant(admin: Admin, assistant_id: Name, assistants: Provided[Assistants]) -> Response:
    await assistants.set_shared(admin, assistant_id, True)
    return no_content()


@router.delete("/assistants/{assistant_id}/share", status_code=204)
async def stop_sharing_assistant(admin: Admin, assistant_id: Name, assistants: Provided[Assistants]) -> Response:
    await assistants.set_shared(admin, assistant_id, False)
    return no_content()


@router.get("/assistants/{assistant_id}/graph", response_model=dict[str, Any])
async def get_graph(
    caller: CallerWithRead, assistant_id: Name, query: Annotated[GraphOptions, Query()], graphs: ProvidedGraphs
) -> Response:
    async with graphs.open(caller, assistant_id) as (graph, _):
        return reply(await introspection.drawing(graph, query.xray))


@router.get("/assistants/{assistant_id}/schemas", response_model=dict[str, Any])
async def get_schemas(caller: CallerWithRead, assistant_id: Name, graphs: ProvidedGraphs) -> Response:
    async with graphs.open(caller, assistant_id) as (graph, graph_id):
        return reply(introspection.schemas(graph, graph_id))


@router.get("/assistants/{assistant_id}/subgraphs", response_model=dict[str, Any])
async def get_subgraphs(
    caller: CallerWithRead, assistant_id: Name, query: Annotated[GraphOptions, Query()], graphs: ProvidedGraphs
) -> Response:
    return await get_subgraph(caller, assistant_id, "", query, graphs)


@router.get("/assistants/{assistant_id}/subgraphs/{namespace}", response_model=dict[str, Any])
async def get_subgraph(
    caller: CallerWithRead,
    assistant_id: Name,
    namespace: Name,
    query: Annotated[GraphOptions, Query()],
    graphs: ProvidedGraphs,
) -> Response:
    async with graphs.open(caller, assistant_id) as (graph, graph_id):
        return reply(introspection.subgraph_schemas(graph, graph_id, namespace or None, query.recurse))
