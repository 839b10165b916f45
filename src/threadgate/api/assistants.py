"""Assistants, and what their graphs look like."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import Field, NonNegativeInt

from threadgate.api import shapes
from threadgate.api.responses import no_content, page, reply
from threadgate.api.routing import Key, Services, caller_with, guarded_router
from threadgate.assistants import introspection
from threadgate.assistants.models import (
    AssistantCreate,
    AssistantFilter,
    AssistantPatch,
    AssistantSearch,
    VersionChoice,
    VersionSearch,
)
from threadgate.assistants.records import Assistant, assistant_json
from threadgate.auth.caller import Caller, Permission
from threadgate.db.idempotency import at_most_once
from threadgate.errors import GatewayError, GraphUnavailable
from threadgate.fields import Name, RequestModel, check_size
from threadgate.gateway import Gateway
from threadgate.logs import log
from threadgate.project.graphs import Graph
from threadgate.project.invocation import Invocation, user_of
from threadgate.threads.models import ThreadSearch
from threadgate.threads.search import search_threads

router = guarded_router("assistants")
Reader = Annotated[Caller, caller_with(Permission.READ)]
Runner = Annotated[Caller, caller_with(Permission.RUN)]
Admin = Annotated[Caller, caller_with(Permission.ADMIN)]


class GraphOptions(RequestModel):
    # A depth, or true for every level. "1" is a depth.
    xray: Annotated[NonNegativeInt | bool, Field(union_mode="left_to_right")] = False
    recurse: bool = False


class DeleteOptions(RequestModel):
    delete_threads: bool = False


@router.post("/assistants/search", response_model=list[shapes.SelectedAssistant])
async def search_assistants(caller: Reader, body: AssistantSearch, gateway: Services) -> Response:
    found = [assistant_json(row, caller) for row in await gateway.assistants.search(caller, body)]
    selected = [{name: one.get(name) for name in body.select} for one in found] if body.select else found
    return page(selected, body.limit, body.offset)


@router.post("/assistants/count", response_model=int)
async def count_assistants(caller: Reader, body: AssistantFilter, gateway: Services) -> Response:
    return reply(await gateway.assistants.count(caller, body))


@router.post("/assistants", response_model=shapes.Assistant)
async def create_assistant(caller: Runner, body: AssistantCreate, key: Key, gateway: Services) -> Response:
    check_size("metadata", body.metadata, gateway.settings.max_metadata_bytes)
    assistants = gateway.assistants
    row = await at_most_once(
        gateway.db,
        key,
        lambda: assistants.create(caller, body, key),
        lambda first: assistants.get(caller, first["created_id"]),
    )
    return reply(assistant_json(row, caller))


@router.get("/assistants/{assistant_id}", response_model=shapes.Assistant)
async def get_assistant(caller: Reader, assistant_id: Name, gateway: Services) -> Response:
    return reply(assistant_json(await gateway.assistants.get(caller, assistant_id), caller))


@router.patch("/assistants/{assistant_id}", response_model=shapes.Assistant)
async def update_assistant(caller: Runner, assistant_id: Name, body: AssistantPatch, gateway: Services) -> Response:
    row = await gateway.assistants.update(caller, assistant_id, body, gateway.settings.max_metadata_bytes)
    return reply(assistant_json(row, caller))


@router.delete("/assistants/{assistant_id}", status_code=204)
async def delete_assistant(
    caller: Annotated[Caller, caller_with(Permission.DELETE)],
    assistant_id: Name,
    query: Annotated[DeleteOptions, Query()],
    gateway: Services,
) -> Response:
    """With `delete_threads`, also the caller's own threads whose last run used it."""
    deleted = await gateway.assistants.delete(caller, assistant_id)
    search = ThreadSearch(metadata={"assistant_id": deleted}, select=["thread_id"], limit=100)
    while query.delete_threads and (found := await search_threads(gateway.db, caller, search)):
        for thread in found:
            access = await gateway.access.find(caller, thread["thread_id"])
            if not (access and access.is_owner and await gateway.eraser.erase_own(caller, [access.thread_id])):
                search.offset += 1
    return no_content()


@router.post("/assistants/{assistant_id}/versions", response_model=list[shapes.AssistantVersion])
async def list_versions(caller: Reader, assistant_id: Name, body: VersionSearch, gateway: Services) -> Response:
    return reply([assistant_json(row, caller) for row in await gateway.assistants.versions(caller, assistant_id, body)])


@router.post("/assistants/{assistant_id}/latest", response_model=shapes.Assistant)
async def choose_version(caller: Runner, assistant_id: Name, body: VersionChoice, gateway: Services) -> Response:
    return reply(assistant_json(await gateway.assistants.choose_version(caller, assistant_id, body.version), caller))


@router.put("/assistants/{assistant_id}/share", status_code=204)
async def share_assistant(admin: Admin, assistant_id: Name, gateway: Services) -> Response:
    await gateway.assistants.set_shared(admin, assistant_id, True)
    return no_content()


@router.delete("/assistants/{assistant_id}/share", status_code=204)
async def stop_sharing_assistant(admin: Admin, assistant_id: Name, gateway: Services) -> Response:
    await gateway.assistants.set_shared(admin, assistant_id, False)
    return no_content()


@router.get("/assistants/{assistant_id}/graph", response_model=dict[str, Any])
async def get_graph(
    caller: Reader, assistant_id: Name, query: Annotated[GraphOptions, Query()], gateway: Services
) -> Response:
    async with _open(gateway, caller, await gateway.assistants.resolve(caller, assistant_id)) as graph:
        return reply(await introspection.drawing(graph, query.xray))


@router.get("/assistants/{assistant_id}/schemas", response_model=dict[str, Any])
async def get_schemas(caller: Reader, assistant_id: Name, gateway: Services) -> Response:
    assistant = await gateway.assistants.resolve(caller, assistant_id)
    async with _open(gateway, caller, assistant) as graph:
        return reply(introspection.schemas(graph, assistant.graph_id))


@router.get("/assistants/{assistant_id}/subgraphs", response_model=dict[str, Any])
async def get_subgraphs(
    caller: Reader, assistant_id: Name, query: Annotated[GraphOptions, Query()], gateway: Services
) -> Response:
    return await get_subgraph(caller, assistant_id, "", query, gateway)


@router.get("/assistants/{assistant_id}/subgraphs/{namespace}", response_model=dict[str, Any])
async def get_subgraph(
    caller: Reader, assistant_id: Name, namespace: Name, query: Annotated[GraphOptions, Query()], gateway: Services
) -> Response:
    assistant = await gateway.assistants.resolve(caller, assistant_id)
    async with _open(gateway, caller, assistant) as graph:
        return reply(introspection.subgraph_schemas(graph, assistant.graph_id, namespace or None, query.recurse))


@asynccontextmanager
async def _open(gateway: Gateway, caller: Caller, assistant: Assistant) -> AsyncIterator[Graph]:
    if assistant.graph_id not in gateway.policy.reviewed_by(caller):
        gateway.policy.require_use(caller, assistant.graph_id)
    ids = {"graph_id": assistant.graph_id, "assistant_id": assistant.assistant_id}
    use = Invocation(user_of(caller), ids, assistant.values)
    try:
        async with gateway.graphs.open(assistant.graph_id, use, "assistants.read") as graph:
            yield graph
    except GatewayError:
        raise
    except Exception as error:  # the project's own factory or edges
        log.warning("graph_description_failed", graph_id=assistant.graph_id, exc_info=error)
        raise GraphUnavailable(f"Describing the graph failed with {type(error).__name__}. The log has why.") from error
