"""What each route asks a project's `@auth.on` handlers. GuardedRoute calls `authorize` for every one of them."""

import copy
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from starlette.datastructures import QueryParams

from threadgate.auth.caller import Caller
from threadgate.auth.handlers import Handlers, as_id, as_json
from threadgate.errors import NotAllowed
from threadgate.http.guards import authenticate
from threadgate.http.requests import JsonRequest


@dataclass
class RouteCall:
    """One request, which handlers may refuse, narrow or rewrite."""

    handlers: Handlers
    caller: Caller
    path: dict[str, str]
    query: QueryParams
    # The body as it was sent, and with its model's defaults. What a handler changes goes into the first.
    body: Any
    valid: dict[str, Any]

    async def ask(self, resource: str, action: str, /, **value: Any) -> dict[str, Any]:
        """Asks about the path's ids and `value`, and returns those as the handler has left them."""
        ids = {name: as_id(one) for name, one in self.path.items() if name in _IDS[resource]}
        value = ids | copy.deepcopy(value)
        self.caller = await self.handlers.ask(self.caller, resource, action, value)
        return value

    async def ask_and_rewrite(self, resource: str, action: str, fields: str, **more: Any) -> None:
        """Shows the handler these fields of the body, and keeps its changes to them."""
        shown = {name: self.valid.get(name) for name in fields.split()}
        shown |= {name: {} for name in shown.keys() & _OBJECTS if shown[name] is None}
        value = await self.ask(resource, action, **shown, **more)
        self.body |= {name: as_json(value.get(name)) for name in shown if value.get(name) != shown[name]}


Operation = Callable[[RouteCall], Awaitable[Any]]
_IDS = {"threads": ("thread_id", "run_id"), "assistants": ("assistant_id",), "crons": ("cron_id",), "store": ()}
_OBJECTS = {"metadata", "config", "context", "values"}


def _plain(resource: str, action: str, **value: Any) -> Operation:
    return lambda call: call.ask(resource, action, **value)


def _rewriting(resource: str, action: str, fields: str, **more: Any) -> Operation:
    return lambda call: call.ask_and_rewrite(resource, action, fields, **more)


def _each(*operations: Operation) -> Operation:
    async def ask_each(call: RouteCall) -> None:
        for operation in operations:
            await operation(call)

    return ask_each


def _creating(resource: str, id_field: str, fields: str) -> Operation:
    async def create(call: RouteCall) -> None:
        call.body[id_field] = call.valid.get(id_field) or str(uuid.uuid4())  # so that the handler is told it
        await call.ask_and_rewrite(resource, "create", fields, **{id_field: as_id(call.body[id_field])})

    return create


async def _thread_for_task(call: RouteCall) -> None:
    value = await call.ask("threads", "create", thread_id=None, metadata=dict(call.path), if_exists="do_nothing")
    call.caller = replace(call.caller, labels=as_json(value.get("metadata") or {}))


async def _copy_thread(call: RouteCall) -> None:
    await call.ask("threads", "read")
    await replace(call).ask("threads", "create", thread_id=None, metadata={})  # its filter is not for the original


async def _create_thread(call: RouteCall) -> None:
    await _creating("threads", "thread_id", "metadata if_exists")(call)
    if call.valid["supersteps"]:
        await replace(call).ask("threads", "update", thread_id=as_id(call.body["thread_id"]))


async def _cancel(call: RouteCall) -> None:
    run_ids = [call.path["run_id"]] if "run_id" in call.path else call.valid["run_ids"]
    await call.ask(
        "threads",
        "update",
        thread_id=as_id(call.path.get("thread_id") or call.valid["thread_id"]),
        action=call.query.get("action", "interrupt"),
        metadata={"run_ids": run_ids and [as_id(one) for one in run_ids], "status": call.valid.get("status")},
    )


async def _prune(call: RouteCall) -> None:
    for thread_id in dict.fromkeys(call.valid["thread_ids"]):
        await call.ask("threads", "delete", thread_id=as_id(thread_id))


async def _create_assistant(call: RouteCall) -> None:
    call.valid["name"] = call.valid["name"] or "Untitled"
    await _creating("assistants", "assistant_id", "graph_id config context metadata name")(call)


async def _save_cron(call: RouteCall) -> None:
    timing = {name: call.valid.get(name) for name in ("schedule", "end_time", "enabled", "on_run_completed")}
    metadata, thread_id = call.valid.get("metadata") or {}, as_id(call.path.get("thread_id"))
    new = {} if "cron_id" in call.path else {"cron_id": None, "thread_id": thread_id, "user_id": call.caller.user_id}
    if new:
        call.body["config"] = {"configurable": {}} | (call.body.get("config") or {})
    value = await call.ask(
        "crons", "create" if new else "update", payload=call.body, metadata=metadata, **timing, **new
    )
    call.body = as_json(value["payload"])
    if value.get("metadata", metadata) != metadata:
        call.body["metadata"] = as_json(value["metadata"])
    if thread_id:
        await call.ask("threads", "read")


def _in_store(action: str, namespace_field: str, fields: str) -> Operation:
    async def ask(call: RouteCall) -> None:
        shown = {name: call.valid[name] for name in fields.split()}
        namespace = call.valid[namespace_field]
        value = await call.ask("store", action, namespace=None if namespace is None else tuple(namespace), **shown)
        call.body |= as_json({name: value.get(name) for name in shown} | {namespace_field: value["namespace"]})

    return ask


async def _get_item(call: RouteCall) -> None:
    query = dict(call.query)
    namespace, refresh = tuple(query.get("namespace", "").split(".")), query.get("refresh_ttl")
    value = await call.ask(
        "store", "get", namespace=namespace, key=query.get("key", ""), refresh_ttl=refresh and refresh.lower() == "true"
    )
    if any("." in label for label in value["namespace"]):  # joined, it would name another namespace
        raise NotAllowed("The project's auth handler has put a dot into a label of the namespace.")
    call.query = QueryParams(query | {"namespace": ".".join(value["namespace"]), "key": value["key"]})


async def _search_items(call: RouteCall) -> None:
    await _in_store("search", "namespace_prefix", "filter query limit offset refresh_ttl")(call)
    for wanted in call.caller.filters.get("store", ()):  # an item has no metadata, so this is about its value
        sent = call.body["filter"] or {}
        if clashing := [key for key in wanted if sent.get(key, wanted[key]) != wanted[key]]:
            raise NotAllowed(f"The project's auth handler filters on {clashing[0]}, so you cannot.")
        call.body["filter"] = sent | wanted


READ_THREAD, UPDATE_THREAD, DELETE_THREAD = (_plain("threads", action) for action in ("read", "update", "delete"))
_EVERYTHING: dict[str, Any] = {"metadata": {}, "limit": 0, "offset": 0}
_ANY_THREAD = _plain("threads", "search", values={}, status=None, **_EVERYTHING)
_NOTHING = _each()
# RunSubmitter asks about each run, because crons start runs too. It alone knows the thread and the assistant.
LEFT_TO_SUBMITTER = _NOTHING
_BY_NAMES: dict[str, Operation] = {
    "create_thread": _create_thread,
    "thread_for_task": _thread_for_task,
    "copy_thread": _copy_thread,
    "search": _rewriting("threads", "search", "metadata values status limit offset"),
    "count": _rewriting("threads", "search", "metadata values status", limit=0, offset=0),
    "get_thread get_state get_state_at find_state get_history search_history list_grants get_retention": READ_THREAD,
    "export_thread join_thread_stream get_run join_run join_run_stream": READ_THREAD,
    "update_thread": _rewriting("threads", "update", "metadata"),
    "edit_state share_thread stop_sharing_thread close_thread reopen_thread": UPDATE_THREAD,
    "delete_thread delete_run": DELETE_THREAD,
    "prune_threads": _prune,
    "list_runs": _each(READ_THREAD, _plain("threads", "search", metadata={})),
    "cancel_run cancel_runs": _cancel,
    "list_approvals get_approval": _ANY_THREAD,
    "create_assistant": _create_assistant,
    "search_assistants": _rewriting("assistants", "search", "graph_id metadata limit offset"),
    "count_assistants": _rewriting("assistants", "search", "graph_id metadata", limit=0, offset=0),
    "get_assistant list_versions get_graph get_schemas get_subgraphs get_subgraph": _plain("assistants", "read"),
    "update_assistant": _rewriting("assistants", "update", "graph_id config context metadata name"),
    "choose_version": _rewriting("assistants", "update", "version"),
    "delete_assistant": _plain("assistants", "delete"),
    "create_cron create_thread_cron update_cron": _save_cron,
    "search_crons": _rewriting("crons", "search", "assistant_id thread_id metadata limit offset"),
    "count_crons": _rewriting("crons", "search", "assistant_id thread_id metadata", limit=0, offset=0),
    "get_cron": _plain("crons", "read"),
    "delete_cron": _plain("crons", "delete"),
    "put_item": _in_store("put", "namespace", "key value index ttl"),
    "get_item": _get_item,
    "delete_item": _in_store("delete", "namespace", "key"),
    "search_items": _search_items,
    "list_namespaces": _in_store("list_namespaces", "prefix", "suffix max_depth limit offset"),
    "export_user": _each(
        _ANY_THREAD,
        _plain("assistants", "search", graph_id=None, **_EVERYTHING),
        _plain("crons", "search", assistant_id=None, thread_id=None, **_EVERYTHING),
    ),
    "create_run stream_run wait_for_run create_runs decide_approval": LEFT_TO_SUBMITTER,
    "create_stateless_run stream_stateless_run wait_for_stateless_run": LEFT_TO_SUBMITTER,
    # The request names no thread, so these ask about each one that they find.
    "join_stateless_run_stream delete_threads": _NOTHING,
    "get_identity": _NOTHING,
}
# By the name of the route's function. Routes that are public, or only for administrators, have no entry.
OPERATIONS = {name: operation for names, operation in _BY_NAMES.items() for name in names.split()}


def asks[Endpoint: Callable[..., object]](operation: Operation) -> Callable[[Endpoint], Endpoint]:
    """Enters a wire protocol's route in OPERATIONS. The `..._THREAD` operations need `{thread_id}` in its path."""

    def register(endpoint: Endpoint) -> Endpoint:
        if OPERATIONS.setdefault(endpoint.__name__, operation) is not operation:
            raise TypeError(f"Another route is named {endpoint.__name__}.")
        return endpoint

    return register


async def authorize(handlers: Handlers, route_name: str, request: JsonRequest, valid_body: Any) -> None:
    """Asks the handlers, and gives the rest of the request their filters and their changes."""
    operation = OPERATIONS[route_name]  # a route that has no entry serves nobody
    if operation is _NOTHING:
        return
    sent, valid = request.parsed_body, valid_body.model_dump() if valid_body else {}
    call = RouteCall(
        handlers, await authenticate(request), request.path_params, request.query_params, copy.copy(sent), valid
    )
    await operation(call)
    request.parsed_body, request.query_params = call.body, call.query
    request.scope.update({"threadgate.caller": call.caller, "threadgate.access": {}})
