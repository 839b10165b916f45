"""Asks a project's `@auth.on` handlers about a run."""

import dataclasses
import uuid
from typing import Any

from pydantic import ValidationError

from threadgate.assistants.records import ResolvedAssistant
from threadgate.auth.handlers import Handlers, as_id, as_json
from threadgate.encoding import json_with_secrets
from threadgate.errors import InvalidRequest, ThreadNotFound
from threadgate.fields import describe
from threadgate.runs.models import RunRequest
from threadgate.threads.access import AccessControl, ThreadAccess

_SHOWN = {"input", "command", "config", "context", "stream_mode", "interrupt_before", "interrupt_after", "webhook"}
_PRIVATE = ("config", "context")
_CHANGEABLE = ("input", *_PRIVATE)


@dataclasses.dataclass(frozen=True, slots=True)
class AuthorizedRun:
    """A run as the handler has left it. The caller of `access` has the handler's filter."""

    access: ThreadAccess
    request: RunRequest
    run_id: str


async def authorize_run(
    handlers: Handlers, control: AccessControl, access: ThreadAccess, assistant: ResolvedAssistant, request: RunRequest
) -> AuthorizedRun:
    run_id, kwargs = uuid.uuid4(), as_json(request.model_dump(include=_SHOWN))
    kwargs["config"] = {key: one for key, one in (kwargs["config"] or {"configurable": {}}).items() if one is not None}
    kwargs["context"] = kwargs["context"] or {}
    value: dict[str, Any] = {
        "thread_id": None if access.temporary else as_id(access.thread_id),
        "assistant_id": as_id(assistant.assistant_id),
        "run_id": run_id,
        "status": "pending",
        "metadata": as_json(request.metadata),
        "prevent_insert_if_inflight": request.multitask_strategy == "reject",
        "multitask_strategy": request.multitask_strategy,
        "if_not_exists": request.if_not_exists,
        "after_seconds": request.after_seconds,
        "kwargs": kwargs | {"temporary": access.temporary, "subgraphs": request.stream_subgraphs},
    }
    caller = await handlers.ask(access.caller, "threads", "create_run", value)
    access = dataclasses.replace(access, caller=caller)
    if access.exists and not await control.passes_filters(caller, access.thread_id):
        raise ThreadNotFound
    changes = {name: value["kwargs"].get(name) for name in _CHANGEABLE} | {"metadata": value.get("metadata")}
    # A handler may hand the graph a credential. Everything else that it changes is shown to clients.
    changes = {name: (json_with_secrets if name in _PRIVATE else as_json)(one) for name, one in changes.items()}
    try:
        changed = RunRequest.model_validate(changes | {"assistant_id": request.assistant_id})
    except ValidationError as error:
        raise InvalidRequest(f"{describe(error.errors())}.") from None
    sent = _values(request)
    keys = frozenset(key for key, one in _values(changed).items() if key not in sent or sent[key] != one)
    keys -= frozenset(caller.headers)  # a header would win over the handler's value
    access = dataclasses.replace(access, caller=dataclasses.replace(caller, handler_keys=keys))
    request = request.model_copy(update={name: getattr(changed, name) for name in changes})
    return AuthorizedRun(access, request, str(run_id))


def _values(request: RunRequest) -> dict[str, Any]:
    return (request.config.configurable if request.config else {}) | (request.context or {})
